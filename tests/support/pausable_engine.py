"""A real engine for another process, controlled through files in its working directory."""

import asyncio
from pathlib import Path

import torch

from hfi import Engine
from hfi.backends.pytorch import CpuBackend
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP32
from tests.support.processes import wait_until


class _PausableBackend(CpuBackend):
    """While the file `pause` exists, a network call creates `paused` and blocks."""

    def _create_stage_function(self, stage, size):
        function = super()._create_stage_function(stage, size)

        def run_stage(*inputs):
            if Path("pause").exists():
                Path("paused").touch()
                wait_until(lambda: not Path("pause").exists())
            return function(*inputs)

        return run_stage


class PausableEngine(Engine):
    """A canceled `score_async` creates the file `canceled`."""

    def __init__(self, ae, artifacts):
        backend = _PausableBackend(ArtifactStore(artifacts), torch.device("cpu"), FP32)
        super().__init__(ae, size=64, verdict=False, artifacts=artifacts, backend=[backend])

    async def score_async(self, *arguments, **options):
        try:
            return await super().score_async(*arguments, **options)
        except asyncio.CancelledError:
            Path("canceled").touch()
            raise
