"""Scores the center crops of images by one method. A low score means generated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from hfi.config import Config
from hfi.inputs.decoded_image import DecodedImage
from hfi.kernels.filters import Lowpass
from hfi.methods import METHODS
from hfi.models.model import Model
from hfi.runtime.pipeline import Job
from hfi.runtime.procedures import Procedure, Request

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Scores:
    values: Floats  # (autoencoders,)
    distances: Floats  # (autoencoders, views)


class Scorer:
    """Applies a `MethodDefinition` to the center crop, with one ensemble and one distance."""

    def __init__(self, config: Config, autoencoders: Sequence[Model], distance: Model) -> None:
        definition, self.lowpass = METHODS[config.method], Lowpass.parse_spec(config.lowpass)
        self.name, self.autoencoders, self.distance = config.method, autoencoders, distance
        self.views = definition.create_views(self.lowpass)
        self.combine_distances = definition.combine_distances
        self.sizes = [
            int(config.size or definition.size or source.size) for source in config.sources
        ]
        self.jobs = [
            self.create_job(
                size, [index for index, other_size in enumerate(self.sizes) if other_size == size]
            )
            for size in sorted(set(self.sizes), reverse=True)
        ]

    def create_job(self, size: int, autoencoder_indices: Sequence[int]) -> Job:
        autoencoders = tuple(self.autoencoders[index] for index in autoencoder_indices)
        for ae in autoencoders:
            require_size_on_grid(size, ae)
        return Job(size, tuple(self.views.values()), autoencoders, self.distance)

    def score_image(self, image: DecodedImage) -> Procedure[Scores]:
        responses = yield [
            Request(job, [image.crop_center(job.size, job.side)]) for job in self.jobs
        ]
        distances = np.empty((len(self.autoencoders), len(self.views)), np.float32)
        for job, response in zip(self.jobs, responses, strict=True):
            distances[np.equal(self.sizes, job.size)] = response[0]
        return Scores(self.combine_distances(torch.from_numpy(distances)).numpy(), distances)


def require_size_on_grid(size: int, ae: Model) -> None:
    if size % ae.grid:
        raise ValueError(f"size must be a multiple of {ae.grid} for {ae.label}; got {size}")
