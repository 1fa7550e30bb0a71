"""Splits a batch into items, and unwraps open files and dataset cells."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from hfi.common.errors import ImageError
from hfi.common.files import reject_url
from hfi.inputs import arrays

ENCODED_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)


def get_batch_items(batch: Any) -> Iterable[Any]:
    if isinstance(batch, np.ndarray) and batch.ndim == 1 and batch.dtype.kind in "OUS":
        return list(batch)  # a column of paths, bytes or images
    if hasattr(batch, "to_pylist"):  # an Arrow column, whose cells `resolve_item` unwraps
        return batch  # type: ignore[no-any-return]
    if arrays.is_array(batch):
        batch = arrays.wrap_array(batch)
        return batch if batch.ndim == 4 or tuple(batch.shape) == (0,) else [batch]
    is_single = isinstance(batch, (*ENCODED_TYPES, Image.Image, Mapping)) or hasattr(batch, "read")
    return [batch] if is_single or not isinstance(batch, Iterable) else batch


def resolve_item(item: Any) -> Any:
    """An open file, an Arrow cell or a Hugging Face image cell -> bytes or a path.

    On failure, an `ImageError` is returned instead of raised, and becomes the item's error row.
    """
    if hasattr(item, "as_py"):
        item = item.as_py()
    if isinstance(item, Mapping) and ("bytes" in item or "path" in item):
        item = item.get("path") if item.get("bytes") is None else item["bytes"]
    if isinstance(item, str | os.PathLike):
        try:
            reject_url(os.fsdecode(item))
        except ImageError as error:
            return error
    if hasattr(item, "read") and not isinstance(item, ENCODED_TYPES):
        try:
            if getattr(item, "seekable", bool)():
                item.seek(0)  # as Pillow does: a buffer that was just written is at its end
            item = item.read()
        except UnicodeDecodeError:
            item = ""
        except (OSError, ValueError) as error:
            return ImageError(f"cannot read the file: {error}")
        if isinstance(item, str):
            return ImageError('the file must be opened in binary mode ("rb"); got text mode')
    return bytes(item) if isinstance(item, bytearray | memoryview) else item


def is_immutable(item: object) -> bool:
    return isinstance(item, str | os.PathLike | bytes)
