import threading
from itertools import count, islice

import numpy as np
import pytest

from hfi.models.probes import create_probe_images
from tests.support.images import create_image, encode_image


def test_stream_bounds_prefetch_and_copies_reused_buffer(engine):
    images = create_probe_images(64, 3).numpy()
    frame = np.empty((64, 64, 3), np.uint8)
    read_counter = count()

    def generate_frames():
        while True:
            frame[:] = images[next(read_counter) % 3]
            yield frame

    scores = [row.score for row in islice(engine.stream(generate_frames()), 3)]
    assert scores == pytest.approx(engine.score(images).score, abs=1e-7)
    assert next(read_counter) <= engine._scheduler.max_call_tasks + 3


def test_stream_yields_rows_before_source_blocks_or_raises(engine):
    resume_event = threading.Event()

    def generate_items():
        yield from [encode_image(create_image())] * 3
        assert resume_event.wait(60)
        yield create_image()
        raise KeyError("source failed")

    rows = engine.stream(generate_items())
    assert len(list(islice(rows, 3))) == 3
    resume_event.set()
    assert next(rows).error is None
    with pytest.raises(KeyError, match="source failed"):
        next(rows)
