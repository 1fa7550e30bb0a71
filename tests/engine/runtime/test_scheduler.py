"""The scheduler, through `Engine`. The devices are simulated, which proves nothing about CUDA."""

import asyncio
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch

from hfi import BackendError, HfiError, ImageError
from hfi.benchmarks.simulated import SimulatedBackend
from hfi.runtime.runner import Runner
from tests.support.engines import (
    block_network_calls,
    count_computed_crops,
    count_queued_crops,
    get_executor,
)
from tests.support.images import encode_image
from tests.support.processes import run_python, wait_until

IMAGES = list(np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8))


@pytest.fixture
def create_engine(make_engine):
    def create_simulated_engine(device_count=1, batch_size=8, slowdown=0, **options):
        backends = [SimulatedBackend(slowdown, 2 * batch_size) for _ in range(device_count)]
        return make_engine(backend=backends, **options)

    return create_simulated_engine


def wrap_network_calls(engine, before_call, device_index=0):
    """Call `before_call(pixels)` on the worker's thread, inside each network call."""
    for runner in get_executor(engine, device_index)._runners.values():
        runner._function = lambda x, function=runner._function: (before_call(x), function(x))[1]


def test_concurrent_callers_share_a_batch_and_a_lone_caller_does_not_wait(create_engine):
    engine = create_engine()
    expected = create_engine().score(IMAGES[:9]).score
    with ThreadPoolExecutor(9) as pool:
        with block_network_calls(engine) as has_batch:
            futures = [pool.submit(engine.score, IMAGES[0])]
            assert has_batch.wait(60)
            futures += [pool.submit(engine.score, image) for image in IMAGES[1:9]]
            wait_until(lambda: count_queued_crops(engine) == 8)
            assert engine.get_stats().queue_length == 9
        assert [future.result().score[0] for future in futures] == expected.tolist()
    stats = engine.get_stats()
    assert (stats.queue_length, stats.batch_size_counts) == (0, {1: 1, 8: 1})
    assert stats.device_seconds[0] > 0


def test_small_call_overtakes_a_large_one(create_engine):
    engine, batches = create_engine(), []
    wrap_network_calls(engine, lambda pixels: batches.append(pixels.numpy()))
    with ThreadPoolExecutor(2) as pool, block_network_calls(engine) as has_batch:
        pool.submit(engine.score, IMAGES[:1] * 200)
        assert has_batch.wait(60)
        wait_until(lambda: engine.get_stats().queue_length == engine._scheduler.max_call_tasks)
        pool.submit(engine.score, IMAGES[2])
        wait_until(lambda: engine.get_stats().queue_length > engine._scheduler.max_call_tasks)
        wait_until(lambda: all(t.first_step.done() for t in engine._scheduler._admitted_tasks))
    assert (batches[1] == IMAGES[2]).all((1, 2, 3)).sum() == 1


def test_continuous_small_calls_do_not_starve_a_large_one(create_engine):
    engine = create_engine(batch_size=1)

    async def score_until_canceled():
        while True:
            await engine.score_async(IMAGES[0])

    async def score_under_load():
        tasks = [asyncio.create_task(score_until_canceled()) for _ in range(12)]
        result = await asyncio.wait_for(engine.score_async(IMAGES), 60)
        assert all(task.cancel() for task in tasks)
        return result

    assert len(asyncio.run(score_under_load())) == len(IMAGES)


def test_timeout_cancellation_and_stream_close_drop_unstarted_work(create_engine):
    engine = create_engine()

    async def cancel_queued_call():
        task = asyncio.create_task(engine.score_async(IMAGES))
        await asyncio.to_thread(wait_until, lambda: count_queued_crops(engine) > 0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with ThreadPoolExecutor(1) as pool, block_network_calls(engine) as has_batch:
        pool.submit(engine.score, IMAGES[0])
        assert has_batch.wait(60)
        with pytest.raises(TimeoutError, match=r"timeout=0\.01 seconds"):
            engine.score(IMAGES, timeout=0.01)
        asyncio.run(cancel_queued_call())
        with pytest.raises(ImageError, match="item 0"):
            engine.score([b"invalid", *IMAGES])
        for convert in (list, iter):
            with closing(engine.stream(convert([b"invalid", *IMAGES]), on_error="report")) as rows:
                assert next(rows).error
        wait_until(lambda: engine.get_stats().queue_length == 1)
    assert count_computed_crops(engine) == 1


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1"])
def test_score_rejects_invalid_timeout(engine, timeout):
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        engine.score(IMAGES[0], timeout=timeout)


def test_full_queue_delays_decoding_and_cancellation_frees_the_inputs(create_engine):
    engine, references = create_engine(batch_size=1), []
    capacity = 2 * engine._scheduler.max_call_tasks

    async def score_copy():
        references.append(weakref.ref(image := IMAGES[0].copy()))
        await engine.score_async([image])

    async def overfill_queue():
        tasks = [asyncio.create_task(score_copy()) for _ in range(3 * capacity)]
        await asyncio.to_thread(wait_until, lambda: count_queued_crops(engine) == capacity - 1)
        assert engine.get_stats().queue_length == 3 * capacity
        assert len(engine._scheduler._admitted_tasks) == capacity
        assert all(task.cancel() for task in tasks)
        await asyncio.wait(tasks)

    gc.disable()  # a full collection is too rare to rely on
    try:
        with block_network_calls(engine):
            asyncio.run(overfill_queue())
            wait_until(lambda: not any(reference() is not None for reference in references))
    finally:
        gc.enable()


def test_next_batch_is_launched_before_the_previous_one_is_awaited(create_engine, monkeypatch):
    engine, events, launch_batch = create_engine(batch_size=1), [], Runner._launch_batch

    class RunningLaunch:
        def __init__(self, runner, crops):
            events.append("launch")
            self.output = launch_batch(runner, crops).output

        def is_done(self):
            return False

        def wait_for_output(self):
            events.append("wait")
            return self.output

        def get_seconds(self):
            return 0.5

    expected = create_engine().score(IMAGES[:3]).score
    monkeypatch.setattr(Runner, "_launch_batch", lambda *arguments: RunningLaunch(*arguments))
    with ThreadPoolExecutor(1) as pool, block_network_calls(engine) as has_batch:
        future = pool.submit(engine.score, IMAGES[:3])
        wait_until(lambda: has_batch.is_set() and count_queued_crops(engine) == 2)
    assert np.array_equal(future.result().score, expected)
    assert events == ["launch", "launch", "wait", "launch", "wait", "wait"]
    assert engine.get_stats().device_seconds == (1.5,)


def test_all_devices_run_at_once(create_engine):
    engine, barrier = create_engine(device_count=4, batch_size=1), threading.Barrier(4, timeout=60)
    for device_index in range(4):
        wrap_network_calls(engine, lambda _: barrier.wait(), device_index)
    assert np.array_equal(engine.score(IMAGES[:4]).score, create_engine().score(IMAGES[:4]).score)
    assert all(engine.get_stats().device_seconds)


def test_failing_device_fails_only_the_calls_in_its_batches(create_engine):
    engine = create_engine(device_count=2)
    wrap_network_calls(engine, lambda _: 1 / 0, device_index=1)
    with ThreadPoolExecutor(1) as pool, block_network_calls(engine) as has_batch:
        future = pool.submit(engine.score, IMAGES[0])
        assert has_batch.wait(60)
        with pytest.raises(ZeroDivisionError, match="device=cpu"):
            engine.score(IMAGES[1])
    assert future.result().error == [None]


def test_close_fails_waiting_calls(create_engine):
    engine = create_engine()
    with ThreadPoolExecutor(2) as pool, block_network_calls(engine) as has_batch:
        future = pool.submit(engine.score, IMAGES)
        assert has_batch.wait(60)
        pool.submit(engine.close)
        with pytest.raises(HfiError, match="closed"):
            future.result(60)


def test_unclosed_engine_is_garbage_collected(create_engine):
    engine = create_engine()
    engine.score(IMAGES)
    backend = weakref.ref(get_executor(engine).backend)
    del engine
    wait_until(lambda: (gc.collect(), backend() is None)[1])


@pytest.mark.slow
def test_forked_process_gets_an_error_and_an_open_stream_does_not_delay_exit(
    tiny_model_paths, artifacts
):
    code = """
import asyncio, os, sys
from hfi import Engine, HfiError
from tests.support.images import create_image
engine = Engine(sys.argv[1], size=64, device="cpu", artifacts=sys.argv[2], verdict=False)
image = create_image()
streams = [engine.stream([image] * 10**6), engine.stream(iter([image] * 10**6))]
assert all(next(rows) for rows in streams)
if os.fork() == 0:
    calls = [engine.score, engine.explain, lambda x: asyncio.run(engine.score_async(x))]
    for call in [*calls, *(lambda _, rows=rows: next(rows) for rows in streams)]:
        try:
            call(image)
        except HfiError as error:
            print(error, flush=True)
    engine.close()
    os._exit(0)
assert os.wait()[1] == 0 and engine.score(image).error == [None]
"""
    output = run_python(code, tiny_model_paths[0], artifacts)
    assert output.count("cannot be used after a fork") == 5


class InjectedError(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_every_call_gets_its_own_rows_or_an_error(create_engine, tmp_path, seed):
    """Mixes callers, cancellation, invalid items, device errors, out-of-memory and `close`."""
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (64, 200, 256, 300) * 2]
    items = [*arrays, *map(encode_image, arrays[:4]), b"invalid"]
    reference = create_engine(verdict=True)
    expected = [reference.score(item, on_error="report")[0].record() for item in items]
    cache = tmp_path / "cache.sqlite" if seed == 3 else None
    engine = create_engine(1 + (seed + 1) % 3, 4, slowdown=0.2, verdict=True, cache=cache)
    fault_rng, outcomes = random.Random(seed), []

    def inject_fault(pixels):
        if (draw := fault_rng.random()) < 0.02:
            raise InjectedError
        if draw < 0.1 or len(pixels) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def score_randomly(rng, batch):
        timeout, options = rng.choice([None, None, 0.001, 0.01]), {"on_error": "report"}
        match rng.choice(["score", "async", "stream", "live"]):
            case "score":
                return list(engine.score(batch, timeout=timeout, **options)), len(batch)
            case "async":
                call = asyncio.wait_for(engine.score_async(batch, **options), timeout)
                return list(asyncio.run(call)), len(batch)
            case kind:
                source, row_count = iter(batch) if kind == "live" else batch, rng.randint(1, 9)
                with closing(engine.stream(source, **options)) as rows:
                    return list(islice(rows, row_count)), min(row_count, len(batch))

    def run_caller(caller_index):
        rng = random.Random(f"{seed} {caller_index}")
        while True:
            indices = rng.choices(range(len(items)), k=rng.choice([1, 1, 2, 9]))
            try:
                rows, row_count = score_randomly(rng, [items[index] for index in indices])
            except (TimeoutError, InjectedError, BackendError) as error:
                outcomes.append(type(error))
                continue
            except HfiError as error:
                return str(error)
            assert [row.record() for row in rows] == [expected[i] for i in indices[:row_count]]
            outcomes.append("rows")

    for device_index in range(len(engine.devices)):
        wrap_network_calls(engine, inject_fault, device_index)
    scheduler = engine._scheduler
    required_outcomes = {TimeoutError} if cache else {TimeoutError, InjectedError}
    with ThreadPoolExecutor(8) as pool, engine:
        futures = [pool.submit(run_caller, caller_index) for caller_index in range(8)]
        wait_until(
            lambda: (
                any(future.done() for future in futures)
                or (outcomes.count("rows") >= 60 and required_outcomes <= set(outcomes))
            )
        )
    assert all("the engine is closed" in future.result() for future in futures)
    assert scheduler.get_stats().queue_length == 0
