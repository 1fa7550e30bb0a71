"""Rules for the result files of earlier releases, which lack some columns."""

from collections.abc import Iterable
from pathlib import Path

from hfi.apps.results.records import FIELDS, Record
from hfi.common.text import unescape_text


def is_row_without_directory(record: Record, file_key: str) -> bool:
    """hfi-engine 0.1.0 stored a relative path without its base directory."""
    is_relative = "://" not in file_key and not Path(record["path"]).is_absolute()
    return is_relative and "directory" not in record


def is_stale_row_without_sha256(record: Record, file_key: str, results_modified_ns: int) -> bool:
    """hfi-engine 0.3.0 and earlier stored no digest, so the files' timestamps are compared."""
    if record.get("sha256") or record["error"]:
        return False
    try:
        status = Path(unescape_text(file_key)).stat()
    except OSError:  # a URL, or a deleted file
        return False
    # `mv` and `cp -p` keep mtime.
    return max(status.st_mtime_ns, status.st_ctime_ns) > results_modified_ns


def has_missing_columns(column_names: Iterable[str]) -> bool:
    """Whether a Parquet file needs the columns that later releases added."""
    return not set(FIELDS).issubset(column_names)
