// The same rules as `escape_unprintable` in apps/escaping.py. The capture group matches the format
// characters that are part of the spelling, as in Persian words and emoji sequences.
const NON_ASCII = String.raw`[^\x00-\x7f\u200c-\u200f]`;
const UNPRINTABLE_PATTERN = new RegExp(
  String.raw`(\u{1f3f4}[\u{e0061}-\u{e007a}]{1,6}\u{e007f}` +
    String.raw`|(?<=${NON_ASCII})[\u200c-\u200f]|[\u200c-\u200f](?=${NON_ASCII}))` +
    String.raw`|[\p{Cc}\p{Cf}\p{Co}\p{Cs}\p{Zl}\p{Zp}]`,
  "gu",
);

export const escapeUnprintable = (text) =>
  text.replace(
    UNPRINTABLE_PATTERN,
    (match, spelling) => spelling ?? `\\u${match.codePointAt(0).toString(16).padStart(4, "0")}`,
  );

// A spreadsheet evaluates a cell that starts with an operator, and may also split cells at
// semicolons, tabs and line breaks. It then honors only the first cell's quotes.
export const escapeFormulas = (text) => text.replace(/(?<=^|[;\t\r\n])(?=[\s"]*[=+\-@])/g, "'");
