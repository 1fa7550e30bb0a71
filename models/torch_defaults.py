"""Isolates model construction from the host program's torch settings and random state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Use FP32 on the CPU, and restore the caller's random state on exit.

    diffusers builds its modules in torch's default dtype, which would round a checkpoint.
    """
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(dtype)
