"""The tables that `hfi-bench` prints."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from hfi.apps.cli.terminal import print_table
from hfi.benchmarks.concurrency import LoadTiming
from hfi.benchmarks.latency.timing import Timing

if TYPE_CHECKING:  # it imports Triton
    from hfi.benchmarks.latency.estimate import Estimate


def print_timings(title: str, case: dict[str, Any], batch_sizes: list[int]) -> None:
    sample_flops, peak_flops = case["sample_flops"], case["ceiling_flops"]

    def format_throughput(timing: Timing, batch_size: int) -> str:
        if batch_size not in timing.seconds:
            return ""
        split_note = (
            f" (in calls of {timing.split_into[batch_size]})"
            if batch_size in timing.split_into
            else ""
        )
        return f"{1 / median(timing.seconds[batch_size]):.3g}{split_note}"

    def format_cells(timing: Timing) -> list[str]:
        if timing.failure:
            return [timing.name, "failed"]
        flops_cell = ""
        if peak_flops and timing.kind in ("ours", "peer"):
            achieved_flops = sample_flops / timing.get_best_latency()
            flops_cell = f"{achieved_flops / 1e12:.3g} ({achieved_flops / peak_flops:.0%})"
        return [
            timing.name,
            *(f"{timing.get_latency(quantile):.4g}" for quantile in (0.5, 0.95)),
            *(format_throughput(timing, batch_size) for batch_size in batch_sizes),
            f"{(timing.peak_bytes or 0) / 1e9:.2f}",
            f"{timing.cold_start:.1f}",
            flops_cell,
            "" if timing.score_error is None else f"{timing.score_error:.0e}",
        ]

    throughput_columns = [f"samples/s at {batch_size}" for batch_size in batch_sizes]
    header = ["", "p50 s", "p95 s", *throughput_columns]
    header += ["peak GB", "cold s", "TFLOP/s (of peak)", "error"]
    print_table(title, header, map(format_cells, case["timings"]))
    if stages := [
        f"{name} {1000 * seconds:.4g}" for name, seconds in case["stage_seconds"].items()
    ]:
        print(f"Stages, ms per sample: {', '.join(stages)}")
    _print_kernels(case["kernel_seconds"], case["algorithms"], max(batch_sizes))
    if peak_flops:
        print(
            f"A sample is {sample_flops / 1e12:.3g} TFLOP as diffusers computes it. "
            f"The measured peak is {peak_flops / 1e12:.3g} TFLOP/s."
        )
    for tolerance, speedup in case["speed_up_within"].items():
        if speedup:
            ratio = f"{speedup['ratio']:.2f}x"
            print(
                f"{speedup['ours']} is {ratio} the fastest baseline "
                f"within {tolerance}: {speedup['peer']}"
            )


def _print_kernels(
    kernel_seconds: dict[str, float], algorithms: dict[str, dict[str, str]], batch_size: int
) -> None:
    title = f"hfi-engine, torch, at batch {batch_size}"
    if total_seconds := sum(kernel_seconds.values()):
        listed_seconds = {
            name: seconds
            for name, seconds in kernel_seconds.items()
            if seconds >= total_seconds / 200
        }
        listed_seconds |= {
            "others": total_seconds - sum(listed_seconds.values()),
            "total": total_seconds,
        }
        rows = [
            [name[:60], f"{1000 * seconds:.3f}", f"{seconds / total_seconds:.1%}"]
            for name, seconds in listed_seconds.items()
        ]
        print_table(f"{title}: time by kernel", ["kernel", "ms per sample", "share"], rows)
    if rows := [[role, *row] for role, layers in algorithms.items() for row in layers.items()]:
        print_table(f"{title}: algorithms", ["stage", "layer", "algorithm"], rows)


def print_load_timings(title: str, timings: Sequence[LoadTiming]) -> None:
    one_call = next((timing for timing in timings if timing.caller_count is None), None)
    header = ["callers", "images", "errors", "canceled", "p50 ms", "p99 ms", "images/s"]
    header += ["of one call", "device busy", "mean batch", "RSS MB: first, median, last"]

    def format_cells(timing: LoadTiming) -> list[object]:
        rss_bytes = timing.rss_bytes[0], median(timing.rss_bytes), timing.rss_bytes[-1]
        return [
            timing.caller_count or "one call",
            timing.image_count,
            timing.error_count,
            timing.canceled_count,
            *(f"{1000 * timing.get_latency(quantile):.1f}" for quantile in (0.5, 0.99)),
            f"{timing.get_throughput():.4g}",
            f"{timing.get_throughput() / one_call.get_throughput():.1%}" if one_call else "",
            f"{timing.busy_seconds / timing.seconds:.1%}",
            f"{timing.get_mean_batch_size():.1f}",
            ", ".join(f"{byte_count / 1e6:.0f}" for byte_count in rss_bytes),
        ]

    print_table(title, header, map(format_cells, timings))


def print_estimates(title: str, estimates: Iterable["Estimate"]) -> None:
    header = ["", "GPU", "modeled ms", "TFLOP", "kernels", "activation GB", "batch size"]
    rows = [
        [
            row.name,
            row.gpu,
            f"{1000 * row.seconds:.1f}",
            f"{row.flops / 1e12:.2f}",
            row.kernel_count,
            "" if row.activation_bytes is None else f"{row.activation_bytes / 1e9:.1f}",
            row.batch_size,
        ]
        for row in estimates
    ]
    print_table(f"{title}: a MODEL of one sample in FP16, not a measurement", header, rows)
