"""Parquet files: images in binary values of any column, at any depth of nesting.

A member's name is its column, its row from 0, and the list indices and keys that lead to it.
"""

from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, Any

from hfi.common.errors import ImageError
from hfi.common.extras import report_missing_extras
from hfi.inputs import formats
from hfi.inputs.containers.member import (
    Member,
    describe_error,
    get_size_error,
    has_image_signature,
)
from hfi.inputs.discovery import SkippedFiles

# In these columns a value that is not an image is an error. In others it is counted as skipped.
_IMAGE_COLUMNS = ("image", "images", "img", "image_bytes", "jpg", "jpeg", "png", "webp")
_BATCH_ROW_COUNT = 16


def read_parquet(file: IO[bytes], skipped: SkippedFiles) -> Iterator[Member]:
    with report_missing_extras():
        import pyarrow.parquet as pq

    parquet_file = pq.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    metadata = parquet_file.metadata
    row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    if sum(row_counts) != metadata.num_rows:
        raise ValueError(f"its row groups have {sum(row_counts)} of {metadata.num_rows} rows")
    fields = parquet_file.schema_arrow
    for column in dict.fromkeys(field.name for field in fields if _can_hold_images(field.type)):
        first_row = 0
        for group_index, row_count in enumerate(row_counts):
            rows = range(first_row, first_row := first_row + row_count)
            yield from _read_column_chunk(parquet_file, column, group_index, rows, skipped)


def _read_column_chunk(
    parquet_file: Any, column: str, group_index: int, rows: range, skipped: SkippedFiles
) -> Iterator[Member]:
    # Selected by index: as a name, "a.b" would also mean field `b` of column `a`.
    leaf_paths = parquet_file.reader.column_paths
    leaf_indices = [index for index, path in enumerate(leaf_paths) if path[0] == column]
    row, value_count = rows.start, 0
    try:
        for batch in parquet_file.reader.iter_batches(
            _BATCH_ROW_COUNT, [group_index], leaf_indices, use_threads=False
        ):
            value_count += sum(map(_count_leaf_values, batch.columns))
            for cells in zip(*(array.to_pylist() for array in batch.columns), strict=True):
                for cell in cells:
                    yield from _find_images(cell, f"{column}/{row}", column, skipped)
                row += 1
        # A page's checksum does not cover its header, where damage makes pyarrow drop values.
        group = parquet_file.metadata.row_group(group_index)
        expected_count = sum(group.column(index).num_values for index in leaf_indices)
        if (row, value_count) != (rows.stop, expected_count):
            raise ValueError(
                f"read {row - rows.start} of {len(rows)} rows "
                f"and {value_count} of {expected_count} values"
            )
    except Exception as error:  # pyarrow raises OSError, its own types and UnicodeError
        damage = ImageError(f"its row group is damaged: {describe_error(error)}")
        for name in range(row, rows.stop) or [f"row group {group_index}"]:
            yield f"{column}/{name}", damage


def _find_images(value: Any, name: str, column: str, skipped: SkippedFiles) -> Iterator[Member]:
    if isinstance(value, dict):
        children = dict(value)
        if isinstance(value.get("bytes", ...), bytes | None):  # Hugging Face's cell
            path = value["path"] if isinstance(value.get("path"), str) else ""
            yield from _classify_value(children.pop("bytes"), path, name, column, skipped)
        for key, child in children.items():
            if child is not None:
                yield from _find_images(child, f"{name}/{key}", column, skipped)
    elif isinstance(value, list | tuple):  # a map is a list of (key, value) tuples
        for index, child in enumerate(value):
            yield from _find_images(child, f"{name}/{index}", column, skipped)
    elif isinstance(value, bytes | None):
        yield from _classify_value(value, "", name, column, skipped)


def _classify_value(
    content: bytes | None, path: str, name: str, column: str, skipped: SkippedFiles
) -> Iterator[Member]:
    has_suffix = bool(PurePath(path).suffix)
    is_expected = formats.has_image_suffix(path) if has_suffix else column.lower() in _IMAGE_COLUMNS
    if content is not None and (is_expected or has_image_signature(content)):
        yield name, get_size_error(len(content)) or content
    elif is_expected:
        yield name, ImageError("the cell holds no image: it is empty, or only names a file")
    elif content is not None or path:
        skipped[f"in column {column}"] += 1


def _can_hold_images(data_type: Any) -> bool:
    import pyarrow as pa

    if isinstance(data_type, pa.BaseExtensionType):
        return _can_hold_images(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return _can_hold_images(data_type.value_type)
    fields = [data_type.field(index) for index in range(data_type.num_fields)]
    if not fields:
        return "binary" in str(data_type)
    # Hugging Face's cells, if all of them only name a file, have `bytes` of the null type.
    return any(
        _can_hold_images(field.type) or (field.name, field.type) == ("bytes", pa.null())
        for field in fields
    )


def _count_leaf_values(array: Any) -> int:
    """Count as Parquet's `num_values` does: a null or an empty list is one value in each leaf."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.ExtensionArray):
        return _count_leaf_values(array.storage)
    if pa.types.is_struct(array.type):
        return sum(map(_count_leaf_values, array.flatten()))
    if not array.type.num_fields:
        return len(array)
    if pa.types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    empty_count = pc.list_value_length(array).fill_null(0).to_pylist().count(0)
    placeholders = pa.nulls(empty_count, array.type.value_type)
    return _count_leaf_values(array.flatten()) + _count_leaf_values(placeholders)
