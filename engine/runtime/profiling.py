"""Profiles a job by stage and, on a GPU, by kernel."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from hfi.models.probes import create_probe_images
from hfi.runtime.executor import Executor
from hfi.runtime.pipeline import Job, Pipeline


def measure_best_time(
    device: torch.device, function: Callable[..., Any], *inputs: Any, repeats: int
) -> tuple[float, Any]:
    """Return the minimum duration of `repeats` calls in seconds, and the function's output."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        output = function(*inputs)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), output


@torch.inference_mode()
def measure_stage_seconds(executor: Executor, job: Job, batch_size: int) -> dict[str, float]:
    """Return each stage's seconds per image, with the job's first autoencoder."""
    backend, seconds = executor.backend, {}

    def time_stage(
        name: str, stage: Callable[..., Any], *inputs: Any, call_count: float = 1
    ) -> Any:
        best_seconds, output = measure_best_time(backend.device, stage, *inputs, repeats=2)
        seconds[name] = best_seconds * call_count / batch_size
        return output

    with torch.cuda.stream(backend.stream):
        pipeline = Pipeline(backend, job)
        views = time_stage(
            "views",
            pipeline.compute_views,
            create_probe_images(job.side, batch_size).to(backend.device),
        )
        x = views[: pipeline.max_batch_size]
        calls_per_batch, (encoder, decoder) = len(views) / len(x), pipeline.autoencoders[0]
        latents = time_stage("encoder", encoder, x, call_count=calls_per_batch)
        time_stage("decoder", decoder, *latents, call_count=calls_per_batch)
        features = time_stage(
            "features", pipeline.compute_features, x, call_count=2 * calls_per_batch
        )
        time_stage(
            "distance", pipeline.compare_features, *features, *features, call_count=calls_per_batch
        )
    return seconds


def measure_image_seconds(executor: Executor, job: Job) -> float:
    """The time for one image in a full batch, including the upload and the download."""
    runner = executor.get_runner(job)
    crops = list(create_probe_images(job.side)) * runner.batch_size
    return measure_best_time(executor.backend.device, runner, crops, repeats=5)[0] / len(crops)


def measure_kernel_seconds(executor: Executor, job: Job, batch_size: int) -> dict[str, float]:
    """Return each CUDA kernel's seconds per image, in descending order. Empty on a CPU."""
    if executor.backend.device.type != "cuda":
        return {}
    runner, crops = executor.get_runner(job), list(create_probe_images(job.side, batch_size))
    runner(crops)  # captures the CUDA graph
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        runner(crops)
    seconds = {e.key: e.device_time_total / 1e6 / batch_size for e in profiler.key_averages()}
    return {name: time for name, time in sorted(seconds.items(), key=lambda p: -p[1]) if time}


def profile_job(executor: Executor, job: Job, batch_size: int) -> dict[str, Any]:
    return {
        "batch": batch_size,
        "seconds": measure_stage_seconds(executor, job, batch_size),
        "kernel_seconds": measure_kernel_seconds(executor, job, batch_size),
        "algorithms": list_algorithms(executor, job, batch_size),
    }


def list_algorithms(executor: Executor, job: Job, batch_size: int) -> dict[str, dict[str, str]]:
    """Stage -> layer -> the autotuner's choice, for the job's first autoencoder."""
    by_stage = {
        stage.role: executor.backend.list_algorithms(stage, job.size, batch_size * len(job.views))
        for stage in (*job.autoencoders[0].stages, *job.distance.stages)
    }
    return {role: algorithms for role, algorithms in by_stage.items() if algorithms}
