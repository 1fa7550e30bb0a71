"""The arguments of `hfi-bench`. This module imports no large package."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from hfi.apps.cli.argument_types import parse_positive_int

# How the engine's options differ from those of the other commands.
ENGINE_OVERRIDES: dict[str, dict[str, Any]] = {
    "ae": {"help": "each is timed separately; with --concurrency, as one ensemble (default: sd2)"},
    "size": {"nargs": "+", "default": [None]},
}
_COMPARISON_OPTIONS = ("batch", "interfaces", "estimate", "only")
_CONCURRENCY_OPTIONS = ("images", "cancel", "simulate", "slowdown", "method", "backend", "verdict")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": parse_positive_int, "metavar": "N"}
    add("--seeded", action="store_true", help="use random weights; needs no download")
    add("--rounds", **count, help="default: 3, or 20 for the baselines on a GPU")
    add("--files", type=Path, metavar="DIR", help="input files to time (default: synthetic)")
    add("--out", type=Path, default=Path("hfi-bench"), metavar="DIR", help="default: hfi-bench")

    add = parser.add_argument_group("comparison with baselines").add_argument
    add("--batch", nargs="+", **count, help="default: 1, and 4 8 on a GPU")
    add("--interfaces", action="store_true", help="time the API's interfaces, not the baselines")
    add("--estimate", action="store_true", help="a roofline model of an A100; needs no GPU")
    add("--only", nargs="+", metavar="WORD", help="only rows whose name contains one of these")

    add = parser.add_argument_group("concurrent callers").add_argument
    add("--concurrency", nargs="+", **count, help="time N callers of one image, not the baselines")
    add("--images", **count, help="in each round (default: every file, or 8 for each caller)")
    add("--cancel", type=float, default=0, metavar="FRACTION", help="of calls, at a random time")
    add("--simulate", **count, help="use N simulated H200 GPUs, which sleep and compute nothing")
    add("--slowdown", type=float, default=1, metavar="FACTOR", help="of the simulated GPUs")


def validate_arguments(parser: ArgumentParser, arguments: Namespace) -> None:
    """Reject an option that the selected benchmark would ignore."""

    def reject_options(names: tuple[str, ...], predicate: str) -> None:
        for name in names:
            if getattr(arguments, name) != parser.get_default(name):
                parser.error(f"--{name} {predicate}")

    if not arguments.concurrency:
        reject_options(_CONCURRENCY_OPTIONS, "requires --concurrency")
        if "," in arguments.device or arguments.device == "cuda:all":
            parser.error(f"several devices require --concurrency; got {arguments.device}")
        return
    reject_options(_COMPARISON_OPTIONS, "cannot be used with --concurrency")
    if arguments.simulate:
        reject_options(("backend", "device", "precision"), "cannot be used with --simulate")
    else:
        reject_options(("slowdown",), "requires --simulate")
    if len(arguments.size) > 1:
        parser.error(f"--concurrency requires a single --size; got {arguments.size}")
    if not 0 <= arguments.cancel <= 1:
        parser.error(f"--cancel must be in [0, 1]; got {arguments.cancel}")
