"""hfi-bench"""

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any

from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.cli.bench_tables import print_estimates, print_timings
from hfi.apps.cli.commands import bench_concurrency
from hfi.benchmarks.inputs import DEFAULT_SIZE
from hfi.benchmarks.latency import implementations, plot
from hfi.benchmarks.latency.case import BenchmarkCase
from hfi.benchmarks.latency.case_builder import build_case
from hfi.benchmarks.latency.machine import detect_machine
from hfi.benchmarks.latency.timing import run_case
from hfi.common.files import write_atomically
from hfi.common.log import log
from hfi.config import Config
from hfi.models.registry import ModelSource

PUBLISHED_LATENCIES = {
    "hardware": "A100",
    "source": "arXiv 2412.20704",
    "HFI": 0.255,
    "LatentTracer": 14.65,
}


def run_command(arguments: Namespace) -> int:
    options = get_engine_options(arguments, "distance", "lowpass")
    for size in arguments.size:
        sources = Config(arguments.ae, size=size, **options).sources
    unregistered_labels = [source.label for source in sources if not source.architecture]
    if arguments.seeded and unregistered_labels:
        raise ValueError(
            f"--seeded requires registered autoencoders; got --ae {' '.join(unregistered_labels)}"
        )
    if arguments.concurrency:
        return bench_concurrency.run_command(arguments)
    arguments.size = [size or DEFAULT_SIZE for size in arguments.size]
    if arguments.estimate:
        return _run_estimate(arguments, sources)
    device, precision, machine = detect_machine(arguments.device, arguments.precision)
    is_gpu = device != "cpu"
    batch_sizes = sorted(set(arguments.batch or ([1, 4, 8] if is_gpu else [1])))
    round_count = arguments.rounds or (20 if is_gpu else 3)
    report: dict[str, Any] = {
        "format": 1,
        "machine": machine,
        "published": PUBLISHED_LATENCIES,
        "cases": [],
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    median_seconds, has_failures = {}, False
    for source, size in product(sources, arguments.size):
        with build_case(source, size, device, precision, **_get_case_options(arguments)) as case:
            case_result = run_case(
                case, _select_implementations(case, arguments), batch_sizes, round_count
            )
        title = _format_title(source, size, arguments)
        print_timings(f"{title}, on {machine}", case_result, batch_sizes)
        timings = case_result["timings"]
        median_seconds[title] = {t.name: t.get_latency() for t in timings if not t.failure}
        has_failures |= any(t.failure for t in timings if t.kind in ("ours", "extra"))
        case_settings = {"ae": source.label, "size": size, "seeded": arguments.seeded, **options}
        report["cases"].append(
            case_settings | case_result | {"timings": list(map(asdict, timings))}
        )
        with write_atomically(arguments.out / "bench.json") as partial_path:
            partial_path.write_text(json.dumps(report, indent=1))
    print(
        "\nPublished for an A100 at 512 px, and not comparable with other hardware: "
        f"HFI {PUBLISHED_LATENCIES['HFI']} s, "
        f"LatentTracer {PUBLISHED_LATENCIES['LatentTracer']} s per sample."
    )
    plot.plot_latency(median_seconds, machine, arguments.out / "bench.png")
    log.info("wrote %s", arguments.out)
    return int(has_failures)


def _format_title(source: ModelSource, size: int, arguments: Namespace) -> str:
    return (
        f"{source.label} (seeded), {size} px" if arguments.seeded else f"{source.label}, {size} px"
    )


def _get_case_options(arguments: Namespace) -> dict[str, Any]:
    names = "distance", "lowpass", "seeded", "artifacts", "files"
    return {name: getattr(arguments, name) for name in names}


def _run_estimate(arguments: Namespace, sources: Sequence[ModelSource]) -> int:
    from hfi.benchmarks.latency.estimate import estimate_latency

    for source, size in product(sources, arguments.size):
        with build_case(source, size, "cpu", "fp16", **_get_case_options(arguments)) as case:
            print_estimates(_format_title(source, size, arguments), estimate_latency(case))
    print("The model assumes the datasheet's peak rates, so each time is a lower bound.")
    return 0


def _select_implementations(
    case: BenchmarkCase, arguments: Namespace
) -> list[implementations.Implementation]:
    candidates = (
        implementations.list_interfaces()
        if arguments.interfaces
        else implementations.list_implementations(case)
    )
    words = [word.lower() for word in arguments.only or [""]]
    selected = [item for item in candidates if any(word in item.name.lower() for word in words)]
    if not selected:
        names = "; ".join(item.name for item in candidates)
        raise ValueError(f"--only must match one of: {names}; got {arguments.only}")
    return selected
