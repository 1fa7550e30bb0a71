"""Tiny architectures, and comparisons with reference implementations."""

import torch

from hfi.models.registry import REGISTRY

TINY_OVERRIDES = {"block_out_channels": [32, 32, 32, 64], "layers_per_block": 1}
TINY_ARCHITECTURE = REGISTRY["sd2"].architecture | TINY_OVERRIDES


def compute_relative_error(actual, expected):
    actual, expected = (torch.as_tensor(x).cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


@torch.no_grad()
def compute_diffusers_distances(model, metric, x):
    """(5, N): every LPIPS layer by diffusers and lpips, for x in [0, 1]."""
    x = 2 * x - 1
    reconstruction = model.decode(model.encode(x).latent_dist.mode()).sample.clamp(-1, 1)
    return torch.stack(metric(x, reconstruction, retPerLayer=True)[1]).flatten(1).numpy()
