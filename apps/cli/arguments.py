"""Argument parsers. This module imports no large package, so that `--help` is fast."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hfi
from hfi.apps.cli import bench_arguments, eval_arguments
from hfi.apps.cli.argument_types import parse_positive_int
from hfi.config import DEFAULT_FPR, Config
from hfi.models.registry import DEFAULT_ENSEMBLE, NAMED_ENSEMBLES, REGISTRY, could_be_autoencoder

Parser = argparse.ArgumentParser
# `Engine`'s keywords. Their defaults are `Config`'s.
_ENGINE_OPTIONS: dict[str, dict[str, Any]] = {
    "ae": {
        "nargs": "+",
        "action": "extend",
        "default": None,  # argparse would extend it
        "metavar": "NAME",
        "help": f"{', '.join([*REGISTRY, *NAMED_ENSEMBLES])}, Hub id or path "
        f"(default: {' '.join(DEFAULT_ENSEMBLE)})",
    },
    "method": {"help": "hfi, b-hfi, aeroblade or symmetry"},
    "size": {"type": int, "help": "a multiple of 8 from 64 to 1024 (default: 512; symmetry 128)"},
    "distance": {"help": "lpips1 to lpips5, lpips, dists or discriminant"},
    "lowpass": {"help": "gaussian, box, median, bilateral or dct, as in gaussian:k=5,sigma=1.1"},
    "backend": {"help": "auto, tensorrt, onnxruntime or torch"},
    "device": {"help": "auto, cpu, cuda, cuda:N, cuda:all, or a list such as cuda:0,cuda:2"},
    "precision": {"help": "auto, fp32 or fp16"},
    "verdict": {"action": argparse.BooleanOptionalAction, "help": "compute verdicts"},
    "fpr": {"type": float, "help": f"the verdict's false positive rate (default: {DEFAULT_FPR})"},
    "search": {"action": "store_true", "help": "also test more sizes, crops, flips, rotations"},
    "calibration": {"metavar": "FILE", "help": "a file from `hfi calibrate`"},
    "artifacts": {"metavar": "DIR", "help": "artifact directory (default: the user's cache)"},
    "cache": {"metavar": "FILE", "help": "cache every distance in this SQLite file"},
    "max_pixels": {"type": int, "metavar": "N", "help": "reject larger images"},
}
_VERDICT_OPTIONS = ("verdict", "fpr", "search", "calibration")
_SCORING_OPTIONS = ("cache", "max_pixels")


def get_engine_options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the `Engine` keywords in `arguments`: those in `names`, or by default all."""
    return {
        name: getattr(arguments, name) for name in names or _ENGINE_OPTIONS if name in arguments
    }


def _add_engine_arguments(
    parser: Parser, excluded: Sequence[str] = (), **overrides: dict[str, Any]
) -> None:
    group = parser.add_argument_group("engine")
    for name, options in _ENGINE_OPTIONS.items():
        if name in excluded:
            continue
        options = {"default": getattr(Config, name)} | options | overrides.get(name, {})
        if type(options["default"]) in (str, int):
            options["help"] += " (default: %(default)s)"
        group.add_argument(f"--{name.replace('_', '-')}", **options)


class _VersionAction(argparse.Action):
    def __call__(self, parser: Parser, *_: Any, **__: Any) -> None:
        print(f"hfi-engine {hfi.__version__}")
        parser.exit()


def _create_parser(prog: str, description: str) -> Parser:
    parser = Parser(prog=prog, description=description)
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    return parser


def _add_output_arguments(parser: Parser, help_text: str, default: str | None = None) -> None:
    help_text += f" (default: {default})" if default else ""
    parser.add_argument("-o", "--output", metavar="FILE", default=default, help=help_text)
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def _add_score_arguments(parser: Parser) -> None:
    """Score image files, directories, tar shards, zip files and Parquet files."""
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="a file, a directory, or - for a list on stdin")
    formats = ["table", "csv", "jsonl", "parquet", "print0"]
    add("--format", choices=formats, help="default: by FILE's suffix, or table")
    kinds = ["generated", "not_detected", "inconclusive", "declared", "edited", "error"]
    add("--only", choices=kinds, action="append", help="write only such rows; may be repeated")
    _add_output_arguments(parser, "the result file; with --ray, a directory of Parquet files")
    add("--resume", action="store_true", help="score only new, changed and failed inputs")
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="run on a Ray cluster")
    _add_engine_arguments(parser)


def _add_explain_arguments(parser: Parser) -> None:
    """Write an HTML report that shows the evidence."""
    parser.add_argument("paths", nargs="*", metavar="IMAGE")
    _add_output_arguments(parser, "the report", "report.html")
    maps_help = "add a heatmap, whose cost grows with the area (default: yes)"
    parser.add_argument(
        "--maps", action=argparse.BooleanOptionalAction, default=True, help=maps_help
    )
    _add_engine_arguments(parser, ["verdict"])


def _add_calibrate_arguments(parser: Parser) -> None:
    """Calibrate the false positive rate on real images of your domain."""
    parser.add_argument("paths", nargs="*", metavar="REAL_DIR")
    _add_output_arguments(parser, "the calibration", "calibration.json")
    _add_engine_arguments(parser, ["verdict", "calibration"], fpr={"default": DEFAULT_FPR})


def _add_eval_arguments(parser: Parser) -> None:
    """Measure accuracy on labeled directories."""
    eval_arguments.add_arguments(parser)
    _add_engine_arguments(parser, ["cache"], **eval_arguments.ENGINE_OVERRIDES)


def _add_serve_arguments(parser: Parser) -> None:
    """Serve scores over HTTP."""
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=int, default=8000, help="default: 8000")
    add("--token", help="require this bearer token (or set HFI_TOKEN)")
    add("--max-queue", type=parse_positive_int, default=64, metavar="IMAGES", help="default: 64")
    add("--max-body", type=parse_positive_int, default=64, metavar="MB", help="default: 64")
    _add_engine_arguments(parser)


def _add_doctor_arguments(parser: Parser) -> None:
    """Show the installed packages and the selected backend, and run the self-check."""
    _add_engine_arguments(parser, [*_VERDICT_OPTIONS, *_SCORING_OPTIONS])


_SUBCOMMANDS = {
    "score": _add_score_arguments,
    "explain": _add_explain_arguments,
    "calibrate": _add_calibrate_arguments,
    "eval": _add_eval_arguments,
    "serve": _add_serve_arguments,
    "doctor": _add_doctor_arguments,
}


def create_main_parser() -> Parser:
    parser = _create_parser("hfi", "Did a latent diffusion model make this image?")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_arguments in _SUBCOMMANDS.items():
        description = add_arguments.__doc__
        add_arguments(commands.add_parser(name, help=description, description=description))
    return parser


def create_export_parser() -> Parser:
    parser = _create_parser("hfi-export", "Write ONNX graphs and TensorRT engines.")
    parser.set_defaults(command="export")
    parser.add_argument("--out", "--artifacts", metavar="DIR", help="default: the user's cache")
    add = parser.add_argument
    add("--onnx", type=Path, metavar="FILE", help="write only the whole-score graph")
    add("--triton", type=Path, metavar="DIR", help="that graph as a Triton model repository")
    add("--overwrite", action="store_true", help="replace that graph if it exists")
    excluded = ["artifacts", "calibration", "fpr", *_SCORING_OPTIONS]
    _add_engine_arguments(parser, excluded, size={"nargs": "+", "default": [None]})
    return parser


def create_bench_parser() -> Parser:
    parser = _create_parser("hfi-bench", "Benchmark hfi-engine against baselines, or under load.")
    parser.set_defaults(command="bench")
    bench_arguments.add_arguments(parser)
    excluded = ["fpr", "search", "calibration", *_SCORING_OPTIONS]
    _add_engine_arguments(parser, excluded, **bench_arguments.ENGINE_OVERRIDES)
    return parser


def parse_arguments(parser: Parser, argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = parser.parse_args(argv)
    if arguments.command == "bench":
        bench_arguments.validate_arguments(parser, arguments)
    names = arguments.ae or (["sd2"] if arguments.command == "bench" else list(DEFAULT_ENSEMBLE))
    if "paths" in arguments and not arguments.paths:
        # In `--ae sd2 photo.jpg` and `--ray photos`, argparse assigns the paths to the option.
        registered_names = [*REGISTRY, *NAMED_ENSEMBLES]
        name_count = next(
            (i for i in range(1, len(names)) if names[i] not in registered_names), len(names)
        )
        names, arguments.paths = names[:name_count], names[name_count:]
        if ambiguous_paths := [path for path in arguments.paths if could_be_autoencoder(path)]:
            images = [path for path in arguments.paths if path not in ambiguous_paths] or ["IMAGES"]
            suggested_command = shlex.join(
                ["hfi", arguments.command, *images, "--ae", *names, *ambiguous_paths]
            )
            parser.error(
                f"{ambiguous_paths[0]} may be an autoencoder or an input. "
                f"Put inputs first: {suggested_command}"
            )
        if not arguments.paths and getattr(arguments, "ray", None) not in (None, "local"):
            arguments.paths, arguments.ray = [arguments.ray], "local"
        if not arguments.paths:
            parser.error("expected at least one file or directory")
    arguments.ae = [
        n for name in names for n in ([name] if Path(name).exists() else name.split(","))
    ]
    return arguments
