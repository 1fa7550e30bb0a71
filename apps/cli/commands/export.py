"""hfi-export"""

import shlex
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.cli.output_path import check_output_path
from hfi.apps.cli.terminal import print_table
from hfi.common.files import write_atomically
from hfi.common.log import log
from hfi.config import Config
from hfi.deployment import triton_server
from hfi.deployment.artifact_directory import ExportSummary, export_artifacts


def run_command(arguments: Namespace) -> int:
    options = get_engine_options(arguments) | {"artifacts": arguments.out}
    configs = [Config(**options | {"size": size}) for size in arguments.size]
    if arguments.onnx or arguments.triton:
        if len(configs) > 1:
            raise ValueError(f"--onnx and --triton require a single --size; got {arguments.size}")
        if configs[0].search:
            raise ValueError(
                "--search cannot be used with --onnx or --triton: the graph computes no verdict"
            )
        return _export_score_graph(replace(configs[0], verdict=False), arguments)
    summary = export_artifacts(configs)
    _print_artifacts(summary)
    if exported_labels := [s.label for s in configs[0].sources if s.label not in summary.failures]:
        print(f"\nexported {', '.join(exported_labels)} to {summary.directory}")
        print(f"next: {_format_score_command(exported_labels, configs[0])}")
    if summary.failures:
        log.error("not exported: %s", ", ".join(summary.failures))
    return int(bool(summary.failures))


def _print_artifacts(summary: ExportSummary) -> None:
    rows = [
        [
            ", ".join(labels),
            role,
            f"{path.stat().st_size / 1e6:.1f}",
            path.relative_to(summary.directory),
        ]
        for path, (role, labels) in summary.files.items()
    ]
    print_table("Artifacts", ["for", "role", "MB", "file"], rows)


def _format_score_command(labels: list[str], config: Config) -> str:
    command = ["hfi", "score", "IMAGES"]
    if tuple(labels) != Config.ae:
        command += ["--ae", *labels]
    for name in ("method", "size", "distance", "lowpass", "backend", "artifacts"):
        if getattr(config, name) != getattr(Config, name):
            command += [f"--{name}", str(getattr(config, name))]
    if config.search:
        command.append("--search")
    if not config.verdict:
        command.append("--no-verdict")
    return shlex.join(command)


def _export_score_graph(config: Config, arguments: Namespace) -> int:
    from hfi.deployment.score_graph import write_score_graph

    paths: list[Path] = [arguments.onnx] if arguments.onnx else []
    if arguments.triton:
        paths.append(triton_server.get_model_path(arguments.triton))
    for path in paths:
        if path.parent.exists():
            check_output_path(path, arguments.overwrite)
    signature = write_score_graph(config, paths[0])
    for path in paths[1:]:
        with write_atomically(path) as partial_path:
            shutil.copyfile(paths[0], partial_path)
    for path in paths:
        print(f"wrote {path}: {path.stat().st_size / 1e6:.0f} MB")
    input_side, autoencoder_count, view_count = signature
    print(f"pixels uint8 (batch, {input_side}, {input_side}, 3) -> score (batch), ", end="")
    print(f"distances (batch, {autoencoder_count}, {view_count})")
    if arguments.triton:
        triton_server.finalize_repository(arguments.triton, signature)
        print(f"next: tritonserver --model-repository {shlex.quote(str(arguments.triton))}")
    return 0
