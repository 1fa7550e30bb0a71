"""Synthetic images that are identical on every machine, for measurements and self-checks."""

import numpy as np
import torch
from torch import Tensor


def create_probe_images(side: int, count: int = 1) -> Tensor:
    """Return uint8 (count, side, side, 3) with a natural image's spectrum and some sharp edges."""
    rng = np.random.RandomState(0)  # the generator whose stream NumPy has frozen
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 2 / side
    noise = np.fft.rfft2(rng.standard_normal((count, 5, side, side)))
    fields = np.fft.irfft2(noise / frequency**1.2, (side, side))
    fields /= fields.std((2, 3), keepdims=True)
    gray = 0.13 * fields[:, :1] + 0.1 * np.tanh(8 * fields[:, 1:2])
    image = (0.5 + gray + 0.04 * fields[:, 2:]).clip(0, 1)
    return torch.from_numpy((255 * image).round().astype(np.uint8)).permute(0, 2, 3, 1).contiguous()


def create_extreme_images(side: int) -> Tensor:
    """Return uint8 (5, side, side, 3): the probe image, black, white, noise and a checkerboard."""
    noise = np.random.RandomState(0).randint(0, 256, (side, side, 3))
    checkerboard = np.indices((side, side, 3))[:2].sum(0) % 2 * 255
    patterns = np.stack([0 * noise, 0 * noise + 255, noise, checkerboard]).astype(np.uint8)
    return torch.cat([create_probe_images(side), torch.from_numpy(patterns)])
