"""Scores images with LatentTracer, a baseline that needs gradients and so runs on diffusers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from numpy.typing import NDArray

from hfi.backends.selection import resolve_devices
from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.variants import LATENT_TRACER, Variant
from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import ImageError
from hfi.config import Config
from hfi.detection.scorer import require_size_on_grid
from hfi.inputs.reader import read_image
from hfi.models import storage
from hfi.result import Row


class LatentTracer:
    """Each loss is cached in `cache_directory` as soon as it is known, so a second run resumes."""

    def __init__(self, config: Config, step_count: int | None, cache_directory: Path) -> None:
        # Deferred: diffusers and lpips take seconds to import.
        from hfi.benchmarks.latency.diffusers_baselines import TRACER_STEPS
        from hfi.models.loading import load_diffusers_model

        self.step_count = step_count or TRACER_STEPS
        store, self._max_pixels = ArtifactStore(config.artifacts), config.max_pixels
        device = resolve_devices(config.device)[0]
        fit_latent = joblib.Memory(cache_directory, verbose=0).cache(_fit_latent, ignore=["model"])
        self._sizes = {source.label: config.size or source.size for source in config.sources}
        self._loss_functions: dict[str, Callable[[NDArray[np.uint8]], float]] = {}
        for source in config.sources:
            autoencoder = storage.load_autoencoder(store, source)
            require_size_on_grid(self._sizes[source.label], autoencoder)
            model = load_diffusers_model(source).to(device)
            model_key = f"{autoencoder.weights_hash} {model.config.get('scaling_factor')} {device}"
            self._loss_functions[source.label] = partial(
                fit_latent, model, model_key, self.step_count
            )

    def score_files(
        self, files: Sequence[str], condition: Condition
    ) -> Iterator[dict[Variant, Row]]:
        return ({LATENT_TRACER: self._score_file(file, condition)} for file in files)

    def _score_file(self, file: str, condition: Condition) -> Row:
        try:
            item = condition.transform_image(file)
            image = read_image(item, max(self._sizes.values()), self._max_pixels)
        except ImageError as error:
            return Row.from_error(error.cause)
        losses = {
            label: self._loss_functions[label](image.crop_center(size, size).contiguous().numpy())
            for label, size in self._sizes.items()
        }
        if not all(map(math.isfinite, losses.values())):
            return Row.from_error(f"LatentTracer's loss is not finite: {losses}")
        lowest_label = min(losses, key=losses.__getitem__)
        per_ae = {label: {"score": loss} for label, loss in losses.items()}
        return Row(losses[lowest_label], lowest_label, per_ae=per_ae)


def _fit_latent(model: Any, model_key: str, step_count: int, pixels: NDArray[np.uint8]) -> float:
    """`model_key` replaces `model` in the cache key."""
    from hfi.benchmarks.latency.diffusers_baselines import run_latent_tracer

    x = torch.from_numpy(pixels).to(model.device).permute(2, 0, 1)[None].contiguous() / 255
    return float(run_latent_tracer(model, x, step_count))
