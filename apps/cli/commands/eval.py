"""hfi eval"""

import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any

from rich.table import Column
from rich.text import Text

from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.cli.terminal import create_progress_bar, print_table
from hfi.apps.escaping import escape_unprintable
from hfi.benchmarks.accuracy import evaluation, plots
from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.datasets import Task, find_confounds, find_tasks
from hfi.benchmarks.accuracy.latent_tracer import LatentTracer
from hfi.benchmarks.accuracy.pairs import Pair, list_all_pairs, list_tracing_pairs
from hfi.benchmarks.accuracy.report import create_report, write_results
from hfi.benchmarks.accuracy.sweep import Sweep
from hfi.benchmarks.accuracy.tables import create_tables
from hfi.benchmarks.accuracy.variants import LATENT_TRACER, Variant, list_variants
from hfi.common.log import log
from hfi.config import DETECTION_FPR, Config, validate_fpr


def run_command(arguments: Namespace) -> int:
    options = get_engine_options(arguments)
    options["verdict"] |= arguments.search or arguments.calibration is not None
    if not options["verdict"]:
        options["fpr"] = None
    variants = list_variants(*map(options.pop, ("method", "distance", "lowpass")))
    config, conditions = Config(**options), _get_conditions(arguments)
    labels = [source.label for source in config.sources]
    requires_real = arguments.real is not None or not arguments.trace
    tasks = find_tasks(arguments.real, arguments.generated, arguments.limit, requires_real)
    pairs = list_all_pairs(tasks, labels) if arguments.pairs else []
    tracing_pairs = list_tracing_pairs(arguments.trace, tasks, labels)
    if arguments.fpr is not None:
        validate_fpr(arguments.fpr)
        if requires_real:
            _require_measurable_fpr(arguments.fpr, tasks)
    warnings = list(_find_confounds(tasks, tracing_pairs))
    for warning in warnings:
        log.warning("warning: %s. That alone can separate the classes", warning)

    arguments.out.mkdir(parents=True, exist_ok=True)
    files = evaluation.list_task_files(tasks)
    rows, runtime_settings = _score_files(arguments, config, variants, conditions, files)
    verdict_fpr = runtime_settings.pop("verdict_fpr")
    settings = get_engine_options(arguments, "ae", "size") | runtime_settings
    for name, values in get_engine_options(arguments, "distance", "lowpass").items():
        settings[name] = values if len(values) > 1 else values[0]
    fpr = arguments.fpr or DETECTION_FPR
    report: dict[str, Any] = {"format": 1, "settings": settings, "warnings": warnings}
    report |= create_report(tasks, rows, labels, pairs, tracing_pairs, fpr, verdict_fpr)
    for file, error in report["errors"].items():
        log.error("%s was skipped: %s", file, error)
    plots.remove_plots(arguments.out)
    write_results(arguments.out, report, rows)
    for table in create_tables(report):
        # A plain string in a header would be parsed as markup, and these contain directory names.
        header: list[Any] = [
            Column(Text("\n".join(map(escape_unprintable, h)))) for h in table.header
        ]
        print_table(escape_unprintable(table.title), header, table.rows)
    if report["detection"]:
        plots.Plotter(tasks, rows, arguments.out).draw_plots(report["detection"])
    log.info("wrote %s", arguments.out)
    return int(bool(report["errors"]))


def _score_files(
    arguments: Namespace,
    config: Config,
    variants: Sequence[Variant],
    conditions: Sequence[Condition],
    files: Sequence[str],
) -> tuple[evaluation.Rows, dict[str, Any]]:
    """Return the rows, and the settings that were resolved to compute them."""
    settings: dict[str, Any] = dict.fromkeys(
        ("backend", "precision", "verdict_fpr", "tracer_steps")
    )
    rows: evaluation.Rows = {key: {} for key in product(conditions, variants)}
    scorers: list[Sweep | LatentTracer] = []
    with create_progress_bar() as progress_bar, ExitStack() as stack:
        if engine_variants := [variant for variant in variants if variant != LATENT_TRACER]:
            sweep = Sweep(config, engine_variants, arguments.out / "distances.sqlite")
            scorers.append(sweep)
            engine = stack.enter_context(sweep.engine)
            settings.update(
                backend=engine.backend, precision=engine.precision, verdict_fpr=engine.fpr
            )
        elif config.verdict:
            raise ValueError(f"--verdict requires a --method other than {LATENT_TRACER.method}")
        if LATENT_TRACER in variants:
            tracer = LatentTracer(config, arguments.tracer_steps, arguments.out / "latent-tracer")
            scorers.append(tracer)
            settings["tracer_steps"] = tracer.step_count
        task = progress_bar.add_task("scoring", total=len(scorers) * len(conditions) * len(files))
        for scorer, condition in product(scorers, conditions):
            for file, file_rows in zip(files, scorer.score_files(files, condition), strict=True):
                for variant, row in file_rows.items():
                    rows[condition, variant][file] = row
                progress_bar.advance(task)
    return rows, settings


def _get_conditions(arguments: Namespace) -> list[Condition]:
    conditions = [Condition()]
    for kind in Condition.UNITS:
        levels = getattr(arguments, kind.replace("-", "_"))  # a flag, or a list of levels
        if levels is True:
            conditions.append(Condition(kind))
        elif levels:
            conditions += [Condition(kind, level) for level in dict.fromkeys(levels)]
    return conditions


def _require_measurable_fpr(fpr: float, tasks: Sequence[Task]) -> None:
    if (real_count := min(len(task.real) for task in tasks)) * fpr < 1 - 1e-9:
        raise ValueError(
            f"fpr={fpr:g} requires at least {math.ceil(1 / fpr - 1e-9)} real images; "
            f"got {real_count}"
        )


def _find_confounds(tasks: Sequence[Task], pairs: Sequence[Pair]) -> Iterator[str]:
    for task in tasks:
        if task.real:
            for confound in find_confounds({"real": task.real, "generated": task.generated}):
                yield f"{task.name}: {confound}"
    for a, b in {frozenset((a.name, b.name)): (a, b) for a, b, _ in pairs}.values():
        yield from find_confounds({a.name: a.generated, b.name: b.generated})
