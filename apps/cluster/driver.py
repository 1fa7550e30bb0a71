"""Runs `hfi score --ray`: connects to the cluster, submits the tasks and collects the rows."""

import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import ray

from hfi import HfiError
from hfi.apps.cluster.actors import ScoreFiles, TaskReports
from hfi.apps.cluster.local_cluster import LOOPBACK_ADDRESS, isolate_local_cluster
from hfi.apps.cluster.object_store import Location
from hfi.apps.cluster.placement import get_placement, get_worker_device
from hfi.apps.cluster.result_directory import ResultDirectory
from hfi.apps.cluster.tasks import InputSource, create_task_blocks, list_sources
from hfi.apps.results.records import (
    Summary,
    get_working_directory,
)
from hfi.apps.results.resume import ExportedRow, ResumeIndex
from hfi.common.log import log
from hfi.common.text import escape_surrogates
from hfi.config import Config


def score_on_ray(paths: Iterable[str], arguments: Namespace, options: dict[str, Any]) -> int:
    """`arguments` are those of `hfi score`, and `options` are `Engine`'s keywords."""
    if not arguments.output or arguments.format not in (None, "parquet") or arguments.overwrite:
        raise ValueError(
            "--ray writes Parquet to a directory: give -o, and no --format or --overwrite"
        )
    working_directory, summary = get_working_directory(), Summary()
    output = ResultDirectory(Location.parse_uri(arguments.output))
    output_name = output.location.uri if "://" in arguments.output else arguments.output
    if escape_surrogates(output.location.key) != output.location.key:
        raise ValueError(f"--ray needs an output path in UTF-8; got {output.location.uri}")
    if not arguments.resume and not output.is_unused():
        raise ValueError(f"{output_name} is not empty: give --resume, or another directory")
    options = options | {"device": get_worker_device(options["device"])}
    Config(**options)  # usage errors show here, not as a worker's traceback

    with closing(ResumeIndex(working_directory, arguments.only)) as index:
        output.load_index(index)
        sources: dict[tuple[str, str], InputSource] = {}
        for source in list_sources(paths, index, summary.skipped):
            sources.setdefault((source.location.root_uri, source.key), source)
        if not sources:
            raise ValueError("no image files were found")
        for skipped, stored_rows in _run_tasks(
            arguments, options, list(sources.values()), index, output
        ):
            summary.skipped.update(skipped)
            index.import_rows(stored_rows)
        output.remove_obsolete_rows(index)
    for record in output.read_records():
        summary.add_record(record)
    log.info("wrote %s", output_name)
    summary.log_counts()
    return int(summary.error_count > 0)


def _run_tasks(
    arguments: Namespace,
    options: dict[str, Any],
    sources: list[InputSource],
    index: ResumeIndex,
    output: ResultDirectory,
) -> list[tuple[Counter[str], list[ExportedRow]]]:
    """Write the new rows, and return the tasks' reports."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if arguments.ray == "local":
        with isolate_local_cluster():
            ray.init("local", include_dashboard=False, _node_ip_address=LOOPBACK_ADDRESS)
    else:
        ray.init(arguments.ray)
    try:
        placement = get_placement(options["device"])
        blocks = create_task_blocks(sources, index, placement.max_engine_count)
        reports: Any = ray.remote(num_cpus=0)(TaskReports).remote()
        scored = ray.data.from_arrow(blocks).map_batches(
            ScoreFiles,
            fn_constructor_kwargs={
                "options": options,
                "working_directory": index.working_directory,
                "only": arguments.only,
                "checks": index.checks,
                "output": output,
                "reports": reports,
            },
            compute=ray.data.ActorPoolStrategy(
                min_size=min(placement.min_engine_count, len(blocks)),
                max_size=min(placement.max_engine_count, len(blocks)),
            ),
            batch_size=1,  # one task. Ray refuses a GPU to a function with no batch size
            batch_format="pyarrow",
            **placement.resources,
        )
        # The engines hold every core, so the writers must ask for none.
        scored.write_parquet(
            output.location.path,
            filesystem=output.location.file_system,
            ray_remote_args={"num_cpus": 0},
        )
        return list(ray.get(reports.get_reports.remote()))
    except ray.exceptions.RayError as error:
        # The message is a worker's traceback, with Ray's own advice after it.
        causes = re.findall(r"^[\w.]+Error: (.+)", str(error), re.MULTILINE)
        raise HfiError(f"Ray failed: {causes[-1] if causes else error}") from error
    finally:
        ray.shutdown()
