"""The state of one procedure in the scheduler."""

from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hfi.runtime.pipeline import Operation
from hfi.runtime.procedures import Procedure, Request


class Task[T](Future[T]):
    """A procedure, and the future of its result. The scheduler's lock guards its attributes."""

    def __init__(self, procedure: Procedure[T]) -> None:
        super().__init__()
        self.procedure: Procedure[T] | None = procedure  # None once the task has ended
        self.priority = 0, 0  # the lowest runs first
        # Done after the procedure's first step, which has read the caller's input.
        self.first_step: Future[None] = Future()
        self.queued_crops: CropQueues = {}
        self.outputs: list[list[Any]] = []  # of the last step's requests, by crop
        self.missing_output_count = 0

    def __lt__(self, other: "Task[Any]") -> bool:
        return self.priority < other.priority

    def enqueue_crops(self, requests: Sequence[Request], crops: Sequence[list[Tensor]]) -> None:
        """Queue `crops`, which are the crops of `requests` as tensors."""
        queued_crops: CropQueues = defaultdict(deque)
        self.outputs = [[None] * len(tensors) for tensors in crops]
        for request, tensors, outputs in zip(requests, crops, self.outputs, strict=True):
            queued_crops[Operation(request.job, request.function)].extend(
                QueuedCrop(self, pixels, outputs, index) for index, pixels in enumerate(tensors)
            )
        self.queued_crops, self.missing_output_count = dict(queued_crops), sum(map(len, crops))


class QueuedCrop(NamedTuple):
    task: Task[Any]
    pixels: Tensor
    outputs: list[Any]  # of its request
    output_index: int


type CropQueues = dict[Operation, deque[QueuedCrop]]


class Batch(NamedTuple):
    """The crops of one network call."""

    operation: Operation
    crops: list[QueuedCrop]


def convert_crop(crop: Tensor | NDArray[np.uint8]) -> Tensor:
    return crop if isinstance(crop, Tensor) else torch.from_numpy(crop.copy())
