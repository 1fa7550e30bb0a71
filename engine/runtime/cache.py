"""A disk cache of distances, so that a long run resumes and shared passes are computed once."""

import hashlib
import os
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hfi.backends.base import Backend
from hfi.common import versions
from hfi.common.errors import HfiError
from hfi.kernels.filters import View
from hfi.runtime.pipeline import Job, Operation
from hfi.runtime.procedures import (
    Procedure,
    Request,
    intercept_requests,
    run_concurrently,
    send_request,
)
from hfi.runtime.task import convert_crop

Floats = NDArray[np.float32]
_SCHEMA = """CREATE TABLE IF NOT EXISTS distances (
    pixels TEXT, view TEXT, autoencoder TEXT, distance TEXT, precision TEXT, value REAL NOT NULL,
    PRIMARY KEY (pixels, view, autoencoder, distance, precision)) WITHOUT ROWID"""
_SELECT_DISTANCE = """SELECT value FROM distances
    WHERE (pixels, view, autoencoder, distance, precision) = (?, ?, ?, ?, ?)"""


class DistanceCache:
    """Keys contain every input of a distance, so entries never go stale. Thread-safe."""

    def __init__(self, path: str | os.PathLike[str], backend: Backend) -> None:
        self._runtime = (
            f"{backend.precision.name} {backend.name} {backend.device.type} v{versions.SCORE}"
        )
        self._path, self._lock = path, threading.Lock()
        with self._lock_database("open", ValueError):
            self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
            self._database.execute(_SCHEMA)

    def wrap_procedure[T](self, procedure: Procedure[T]) -> Procedure[T]:
        """Return a procedure with the same result, which requests no stored distance."""
        return intercept_requests(
            procedure, lambda requests: run_concurrently(map(self._get_response, requests))
        )

    def _get_response(self, request: Request) -> Procedure[NDArray[Any]]:
        if not Operation(request.job, request.function).computes_distances:
            return send_request(request)
        return self._get_distances(request.job, [convert_crop(crop) for crop in request.crops])

    def _get_distances(self, job: Job, crops: list[Tensor]) -> Procedure[Floats]:
        """Return (crops, autoencoders, distances * views), requesting only the misses."""
        shape = len(crops), len(job.autoencoders), len(job.distances), len(job.views)
        values = np.full(shape, np.nan, np.float32)
        pixel_hashes = [
            [_hash_pixels(crop, view, job.size) for view in job.views] for crop in crops
        ]

        def get_key(i: int, a: int, d: int, v: int) -> tuple[str, ...]:
            weights = job.autoencoders[a].weights_hash[:16], job.distances[d].weights_hash[:16]
            return pixel_hashes[i][v], str(job.views[v]), *weights, self._runtime

        with self._lock_database("read"):
            for index in np.ndindex(values.shape):
                if row := self._database.execute(_SELECT_DISTANCE, get_key(*index)).fetchone():
                    values[index] = row[0]

        # The indices of (autoencoders, distances, views) -> the crops that miss exactly those.
        misses = defaultdict(list)
        for i, is_missing in enumerate(np.isnan(values)):
            if is_missing.any():
                misses[tuple(tuple(np.unique(axis)) for axis in is_missing.nonzero())].append(i)
        for (autoencoders, distances, views), crop_indices in misses.items():
            subjob = job._replace(
                autoencoders=tuple(job.autoencoders[a] for a in autoencoders),
                distance=job.distances[distances[0]],
                extra_distances=tuple(job.distances[d] for d in distances[1:]),
                views=tuple(job.views[v] for v in views),
            )
            response = yield from send_request(
                Request(subjob, [crops[i][: subjob.side, : subjob.side] for i in crop_indices])
            )
            rows, indices = [], product(crop_indices, autoencoders, distances, views)
            for index, value in zip(indices, response.flat, strict=True):
                values[index] = value
                if np.isfinite(value):
                    rows.append((*get_key(*index), float(value)))
            with self._lock_database("write"), self._database:
                self._database.executemany("REPLACE INTO distances VALUES (?,?,?,?,?,?)", rows)
        return values.reshape(*shape[:2], -1)

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _lock_database(
        self, operation: str, error_type: type[Exception] = HfiError
    ) -> Iterator[None]:
        """Hold the lock, and translate SQLite's errors."""
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            message = f"cannot {operation} {self._path} as a cache: {error}"
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise HfiError(f"{message}; check the disk's free space and quota") from None
            raise error_type(message) from None


def _hash_pixels(crop: Tensor, view: View, size: int) -> str:
    region = crop[view.shift : view.shift + size, view.shift : view.shift + size]
    return hashlib.sha256(region.cpu().numpy().tobytes()).hexdigest()[:32]
