"""File names that the server and the page must display alike."""

ORDINARY_NAMES = [
    "\u0639\u06a9\u0633\u200c\u0647\u0627\u200f.png",  # Persian, with a non-joiner and a mark
    "\U0001f469\u200d\U0001f680 \u2764\ufe0f\u200d\U0001f525.png",  # emoji with joiners
    "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f.png",  # Scotland's flag
    "Screenshot at 9.41.00\u202fAM.png",  # as macOS names them
]
DISGUISED_NAMES = {
    "a\u202egnp.exe": r"a\u202egnp.exe",
    "a\u200db\u200b.png": r"a\u200db\u200b.png",
    "\u0639\u2067\u2028.png": "\u0639" + r"\u2067\u2028.png",
}
