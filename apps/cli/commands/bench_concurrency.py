"""hfi-bench --concurrency"""

import json
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from hfi import Engine
from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.cli.bench_tables import print_load_timings
from hfi.benchmarks.concurrency import measure_load
from hfi.benchmarks.inputs import create_arrays, create_seeded_artifacts, list_image_files
from hfi.benchmarks.latency.machine import describe_machine
from hfi.benchmarks.simulated import SimulatedBackend
from hfi.common.files import write_atomically
from hfi.common.log import log
from hfi.config import Config

_IMAGES_PER_CALLER = 8


def run_command(arguments: Namespace) -> int:
    options = get_engine_options(arguments) | {"size": arguments.size[0]}
    config, images = Config(**options), _list_images(arguments)
    backends = [SimulatedBackend(arguments.slowdown) for _ in range(arguments.simulate or 0)]
    arguments.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        overrides: dict[str, Any] = {"backend": backends} if backends else {}
        if arguments.seeded:
            overrides["artifacts"] = stack.enter_context(create_seeded_artifacts(config))
        engine = stack.enter_context(Engine(**options | overrides))

        def get_busy_seconds() -> float:
            if backends:  # the engine's figure would include the host's delays
                return fmean(backend.busy_seconds for backend in backends)
            return fmean(engine.get_stats().device_seconds)

        caller_counts, round_count = sorted(set(arguments.concurrency)), arguments.rounds or 3
        timings = measure_load(
            engine, images, caller_counts, round_count, get_busy_seconds, arguments.cancel
        )
    machine = describe_machine(engine.devices, engine.precision)
    print_load_timings(_format_title(engine, arguments, machine), timings)
    report = {
        "format": 1,
        "machine": machine,
        "engine": options,
        **{name: getattr(arguments, name) for name in ("seeded", "simulate", "slowdown", "cancel")},
        "timings": list(map(asdict, timings)),
    }
    with write_atomically(arguments.out / "concurrency.json") as partial_path:
        partial_path.write_text(json.dumps(report, indent=1))
    log.info("wrote %s", arguments.out)
    return 0


def _list_images(arguments: Namespace) -> list[Any]:
    if arguments.files:
        files = list_image_files(arguments.files)
        return list(islice(cycle(files), arguments.images or len(files)))
    image_count = arguments.images or _IMAGES_PER_CALLER * max(arguments.concurrency)
    return list(islice(cycle(create_arrays(arguments.size[0])), image_count))


def _format_title(engine: Engine, arguments: Namespace, machine: str) -> str:
    job = f"{engine.method} {'with' if arguments.verdict else 'without'} the verdict"
    ensemble = " ".join(engine.ae) + (" (seeded)" if arguments.seeded else "")
    title = f"{job}, {ensemble}, {'files' if arguments.files else 'arrays'}, on "
    if arguments.simulate:
        title += f"{arguments.simulate} SIMULATED H200 (slowdown {arguments.slowdown:g}) and "
    return title + machine
