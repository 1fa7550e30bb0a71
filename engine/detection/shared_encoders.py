"""Merges the requests of autoencoders that have the same encoder, as `sd1` and `sd2` do.

Their tests are separate procedures, but they advance in lockstep and mostly request the same crops.
A merged request encodes each crop once, and computes its VGG features once.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hfi.runtime.pipeline import Job, Pipeline
from hfi.runtime.procedures import Procedure, Request, intercept_requests


class EncoderGroups:
    """Groups `jobs`, which have one autoencoder each and its tile size, by encoder.

    Requests are merged only if every job of a group has one. Each subset would need its own job,
    and each job has its own CUDA graphs.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        groups = defaultdict(list)
        for job in jobs:
            groups[job.autoencoders[0].stages[0].name].append(job)
        self._merged_jobs = {
            job: job._replace(autoencoders=tuple(member.autoencoders[0] for member in group))
            for group in groups.values()
            for job in group
            if len(group) > 1
        }

    def list_merged_jobs(self) -> list[Job]:
        return list(dict.fromkeys(self._merged_jobs.values()))

    def wrap_procedure[T](self, procedure: Procedure[T]) -> Procedure[T]:
        """Run `procedure` with merged requests. It is sent the same responses as without them."""
        if not self._merged_jobs:
            return procedure
        return intercept_requests(procedure, self._send_requests)

    def _send_requests(self, requests: Sequence[Request]) -> Procedure[Sequence[NDArray[Any]]]:
        indices_by_crops = defaultdict[tuple[Job, bytes], dict[Job, int]](dict)
        for index, (job, crops, function) in enumerate(requests):
            if job in self._merged_jobs and function is Pipeline.__call__:
                indices_by_crops[self._merged_jobs[job], np.stack(crops).tobytes()][job] = index
        merged_requests, columns = dict(enumerate(requests)), {}
        for (merged_job, _), indices in indices_by_crops.items():
            if len(indices) == len(merged_job.autoencoders):
                first_index = min(indices.values())
                for job, index in indices.items():
                    columns[index] = first_index, merged_job.autoencoders.index(job.autoencoders[0])
                    del merged_requests[index]
                merged_requests[first_index] = Request(merged_job, requests[first_index].crops)
        responses = dict(zip(merged_requests, (yield [*merged_requests.values()]), strict=True))
        responses |= {
            index: responses[first_index][:, column : column + 1]
            for index, (first_index, column) in columns.items()
        }
        return [responses[index] for index in range(len(requests))]
