"""Feature maps have the shape (N, C, H, W) and are (N, H, W, C) in memory."""

import torch
from torch import Tensor


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def allocate_feature_map(like: Tensor, channels: int, height: int, width: int) -> Tensor:
    """Uninitialized, with the batch size, dtype and device of `like`."""
    return like.new_empty((len(like), height, width, channels)).permute(0, 3, 1, 2)
