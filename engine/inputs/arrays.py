"""Arrays and tensors -> 8-bit RGB, on their original device."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from hfi.common.errors import ImageError

_CHANNEL_COUNTS = (1, 2, 3, 4)  # gray, gray and alpha, RGB, RGBA


def is_array(item: object) -> bool:
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return any(
        hasattr(type(item), name) or name in getattr(item, "__dict__", ()) for name in protocols
    )


def wrap_array(array: Any) -> Any:
    """A NumPy array or a tensor that shares `array`'s memory. NumPy input is not converted."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if isinstance(array, Tensor):
        return array.detach()
    if hasattr(array, "__dlpack__"):
        return from_dlpack(array)
    return torch.as_tensor(array, device="cuda")


def publish_device_array(item: Any) -> Any:
    """Order a GPU array's pending writes before the default stream, on which other threads read.

    Any other item is returned unchanged. So is an invalid array, whose error comes when it is read.
    """
    if is_array(item):
        with suppress(BufferError, RuntimeError, TypeError):
            if isinstance(array := wrap_array(item), Tensor) and array.is_cuda:
                producer = torch.cuda.current_stream(array.device)
                torch.cuda.default_stream(array.device).wait_stream(producer)
                return array
    return item


def get_channels_last_view(item: Any) -> Any:
    """A validated (H, W, C) view of one image."""
    try:
        array = wrap_array(item)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ImageError(f"cannot convert {type(item).__name__} to a tensor: {error}") from error
    shape = tuple(array.shape)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim != 3 or not (shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS):
        raise ImageError(
            f"image shape must be (H, W), (H, W, C) or (C, H, W) with C <= 4; got {shape}"
        )
    elif shape[0] in _CHANNEL_COUNTS and (
        shape[2] not in _CHANNEL_COUNTS or isinstance(item, Tensor)
    ):
        # An ambiguous shape is channels first only for a torch tensor.
        array = array.swapaxes(0, 1).swapaxes(1, 2)
    if 0 in shape:
        raise ImageError(f"the image has no pixels: got shape {shape}")
    check_values(array)
    return array


def check_values(array: Any) -> None:
    dtype = array.dtype.name if isinstance(array, np.ndarray) else str(array.dtype)[len("torch.") :]
    if dtype in ("float16", "bfloat16", "float32", "float64"):
        min_value, max_value = float(array.min()), float(array.max())
        if np.isnan(min_value):
            raise ImageError("float image values must be in [0, 1]; got NaN")
        if min_value < 0 or max_value > 1:
            raise ImageError(
                "float image values must be in [0, 1]; "
                f"got min={min_value:.7g}, max={max_value:.7g}"
            )
    elif dtype not in ("uint8", "uint16"):
        raise ImageError(f"image dtype must be uint8, uint16 or a float type; got {dtype}")


def convert_to_rgb(array: Any) -> Tensor:
    """A validated (H, W, C) array -> uint8 (H, W, 3) over white, which may share its memory."""
    pixels: Tensor = array
    if isinstance(array, np.ndarray):
        # torch supports no negative strides, foreign byte order or read-only memory.
        pixels = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if pixels.dtype != torch.uint8:
        scale = 255 if pixels.is_floating_point() else 1 / 257
        pixels = (pixels.float() * scale).round().to(torch.uint8)
    if pixels.shape[2] in (2, 4):
        inverted, alpha = 255 - pixels[..., :-1].int(), pixels[..., -1:].int()
        pixels = (255 - (inverted * alpha + 127) // 255).to(torch.uint8)
    return pixels if pixels.shape[2] == 3 else pixels.expand(-1, -1, 3)
