"""Escapes file names that are not valid UTF-8, so that a resumed run can match its rows."""

import re

# Undecodable bytes, and the `+`, `-`, `=` and `@` that CSV files escape after a separator.
_ESCAPE_SEQUENCE = re.compile(r"\\u(dc[89a-f][0-9a-f]|002b|002d|003d|0040)")


def escape_surrogates(text: str) -> str:
    """For a UTF-8 file: only a file name's undecodable bytes become escapes."""
    return text.encode(errors="backslashreplace").decode()


def unescape_text(text: str) -> str:
    """Restore a name from a result file to the form that the file system takes."""
    return _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), text)
