"""Escapes user-supplied text for terminals, HTML pages and spreadsheets."""

import re
import unicodedata

# server/page/escaping.js applies the same rules in the browser.
_UNPRINTABLE_CATEGORIES = ("Cc", "Cf", "Co", "Cs", "Zl", "Zp")
_NON_ASCII = r"[^\x00-\x7f\u200c-\u200f]"
# Format characters that are part of the spelling: the tags of a flag emoji, and a joiner or
# directional mark next to a non-ASCII character, as in Persian words and emoji sequences.
_SPELLING_PATTERN = re.compile(
    r"(\U0001f3f4[\U000e0061-\U000e007a]{1,6}\U000e007f"
    rf"|(?<={_NON_ASCII})[\u200c-\u200f]|[\u200c-\u200f](?={_NON_ASCII}))|.",
    re.DOTALL,
)


def escape_unprintable(text: str) -> str:
    """Escape undecodable bytes, and the invisible characters that could disguise a name."""

    def escape_match(match: re.Match[str]) -> str:
        if match[1] or unicodedata.category(match[0]) not in _UNPRINTABLE_CATEGORIES:
            return match[0]
        return match[0].encode("unicode_escape").decode()

    return text if text.isprintable() else _SPELLING_PATTERN.sub(escape_match, text)


def escape_leading_operator(text: str, prefix: str = "'") -> str:
    """Prepend `prefix` if a spreadsheet could parse `text` as a formula."""
    return (
        prefix + text
        if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1].isspace()
        else text
    )


def escape_embedded_formulas(text: str, delimiters: str) -> str:
    """Escape an operator that would start a cell if `text` were split at lines or `delimiters`."""
    pattern = rf'([{delimiters}\r\n][\s"]*)([=+\-@])'
    return re.sub(pattern, lambda match: f"{match[1]}\\u{ord(match[2]):04x}", text)
