"""The composition of the stages, shared by every backend and method."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hfi.backends.base import Backend, StageFunction
from hfi.kernels.filters import View, get_view_margin
from hfi.models.model import Model
from hfi.models.stage import Stage


class Job(NamedTuple):
    """The specification of a measurement: the crop size, the views and the networks."""

    size: int
    views: tuple[View, ...]
    autoencoders: tuple[Model, ...]
    distance: Model
    # Measured on the same reconstructions. Each appends its own views to the results' last axis.
    extra_distances: tuple[Model, ...] = ()

    @property
    def distances(self) -> tuple[Model, ...]:
        return self.distance, *self.extra_distances

    @property
    def side(self) -> int:
        """The side of the input crops: a shifted view reads beyond `size`."""
        return self.size + get_view_margin(self.views)

    def __str__(self) -> str:
        return f"{', '.join(ae.label for ae in self.autoencoders)} at {self.size} px"

    def list_stages(self) -> list[Stage]:
        return [stage for model in (*self.autoencoders, *self.distances) for stage in model.stages]


class Pipeline:
    """pixels -> views -> encoder -> decoder -> features -> distance."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self.job, self._ops = job, backend.ops
        for distance in job.distances:
            backend.prepare_models(job.autoencoders, distance, job.size)
        self.max_batch_size = min(
            backend.get_max_batch_size(stage, job.size) for stage in job.list_stages()
        )
        self._distances, self.autoencoders = (
            [[backend.load_stage(stage, job.size) for stage in model.stages] for model in models]
            for models in (job.distances, job.autoencoders)
        )
        self.compute_features, self.compare_features = self._distances[0]

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 (N, side, side, 3) -> FP32 (N, autoencoders, distances * views).

        NaN marks an overflow.
        """
        distances = torch.cat(
            [
                self.compute_distances(x)
                for x in self.compute_views(pixels).split(self.max_batch_size)
            ]
        )
        return self.group_by_image(distances)

    def compute_views(self, pixels: Tensor) -> Tensor:
        """(views * N, 3, size, size) in [-1, 1], view by view."""
        return self._ops.compute_views(pixels, self.job.views)

    def reconstruct_images(self, x: Tensor) -> Iterator[Tensor]:
        """Each autoencoder's reconstruction of `x`, not clamped. A shared encoder runs once."""
        latents: dict[StageFunction, tuple[Tensor, ...]] = {}
        for encoder, decoder in self.autoencoders:
            if encoder not in latents:
                latents[encoder] = encoder(x)
            yield decoder(*latents[encoder])[0]

    def compute_distances(self, x: Tensor) -> Tensor:
        """(N, 3, size, size) -> (N, autoencoders, distances). Each autoencoder runs once."""
        reconstructions = list(self.reconstruct_images(x))

        def compare_reconstructions(features: StageFunction, compare: StageFunction) -> Tensor:
            originals = features(x)
            return torch.stack([compare(*originals, *features(y))[0] for y in reconstructions], 1)

        distances = torch.stack([compare_reconstructions(*pair) for pair in self._distances], 2)
        # The clamp before VGG can hide a NaN or an infinity, so check the unclamped values.
        pixel_sums = torch.stack([y.float().sum((1, 2, 3)) for y in reconstructions], 1)
        return distances.masked_fill(~pixel_sums.isfinite()[:, :, None], torch.nan)

    def reconstruct_first_view(self, pixels: Tensor) -> Tensor:
        """uint8 (N, side, side, 3) -> uint8 (N, size, size, 3), by the first autoencoder."""
        images = next(self.reconstruct_images(self.compute_views(pixels)[: len(pixels)])).float()
        return (127.5 * (images.clamp(-1, 1) + 1)).round().to(torch.uint8).permute(0, 2, 3, 1)

    def group_by_image(self, distances: Tensor) -> Tensor:
        """(views * N, autoencoders, distances) -> (N, autoencoders, distances * views)."""
        by_view = torch.unflatten(distances, 0, (len(self.job.views), -1))
        return by_view.permute(1, 2, 3, 0).flatten(2)


PipelineFunction = Callable[[Pipeline, Tensor], Tensor]  # from crops, to one row for each crop


class Operation(NamedTuple):
    """What a network call computes. Crops with the same operation can share a batch."""

    job: Job
    function: PipelineFunction

    @property
    def computes_distances(self) -> bool:
        return self.function is Pipeline.__call__
