"""Procedures: the host's part of a measurement, written as generators.

A procedure yields the requests that it needs next, is sent one array for each, and returns its
result. It runs no network and never blocks on one, so the scheduler can interleave any number.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hfi.runtime.pipeline import Job, Pipeline, PipelineFunction


class Request(NamedTuple):
    """Requests `function` of each uint8 (side, side, 3) crop. There is at least one crop.

    The default response is the distances, as (crops, autoencoders, views).
    """

    job: Job
    crops: Sequence[Tensor | NDArray[np.uint8]]
    function: PipelineFunction = Pipeline.__call__


type Procedure[T] = Generator[Sequence[Request], Sequence[NDArray[Any]], T]


def send_request(request: Request) -> Procedure[NDArray[Any]]:
    (response,) = yield [request]
    return response


def intercept_requests[T](
    procedure: Procedure[T],
    send_requests: Callable[[Sequence[Request]], Procedure[Sequence[NDArray[Any]]]],
) -> Procedure[T]:
    """Run `procedure`, and obtain the responses to each of its steps from `send_requests`."""
    responses: Any = None
    while True:
        try:
            requests = procedure.send(responses)
        except StopIteration as stop:
            result: T = stop.value
            return result
        responses = yield from send_requests(requests)


def run_concurrently(
    procedures: Iterable[Procedure[Any]], should_stop: Callable[[], bool] = lambda: False
) -> Procedure[list[Any]]:
    """Run one image's procedures in lockstep, so that their results do not depend on timing.

    Returns:
        Each procedure's result, or None if it was unfinished when `should_stop` returned True.
    """
    running = dict(enumerate(procedures))
    results: list[Any] = [None] * len(running)
    responses: dict[int, Any] = dict.fromkeys(running)
    while True:
        requests = {}
        for index, response in responses.items():
            try:
                requests[index] = running[index].send(response)
            except StopIteration as stop:
                results[index] = stop.value
        if not requests or should_stop():
            return results
        arrays = iter((yield [request for group in requests.values() for request in group]))
        responses = {index: list(islice(arrays, len(group))) for index, group in requests.items()}
