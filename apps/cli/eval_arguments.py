"""The arguments of `hfi eval`. This module imports no large package."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from hfi.apps.cli.argument_types import parse_positive_int
from hfi.config import DEFAULT_FPR, DETECTION_FPR, Config

# How the engine's options differ from those of the other commands.
ENGINE_OVERRIDES: dict[str, dict[str, Any]] = {
    "method": {
        "nargs": "+",
        "default": ["hfi", "aeroblade"],
        "help": "hfi, b-hfi, aeroblade, symmetry or latent-tracer (default: hfi aeroblade)",
    },
    "distance": {"nargs": "+", "default": [Config.distance]},
    "lowpass": {"nargs": "+", "default": [Config.lowpass]},
    "verdict": {"default": False},
    "fpr": {
        "help": f"the false positive rate of the verdict (default: {DEFAULT_FPR}), "
        f"and for detection rates (default: {DETECTION_FPR})"
    },
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        f"Each combination of --method, --distance (default: {Config.distance}) and --lowpass "
        f"(default: {Config.lowpass}) is evaluated."
    )
    add = parser.add_argument
    add("--real", type=Path, metavar="DIR", help="real images (GenImage includes its own)")
    add("--generated", type=Path, nargs="+", required=True, metavar="DIR")
    add("--out", type=Path, default=Path("hfi-eval"), metavar="DIR", help="default: hfi-eval")
    add("--limit", type=parse_positive_int, metavar="N", help="at most N images per directory")
    add("--pairs", action="store_true", help="also compare each pair of generators")
    trace_help = "compare GENERATOR with each other one, under its autoencoder AE, one of --ae"
    add("--trace", nargs="+", default=[], metavar="GENERATOR[=AE]", help=trace_help)
    steps_help = "of --method latent-tracer (default: 100)"
    add("--tracer-steps", type=parse_positive_int, metavar="N", help=steps_help)
    sweep_options: dict[str, Any] = {"type": float, "nargs": "+", "default": []}
    add("--jpeg", metavar="QUALITY", help="also after JPEG compression", **sweep_options)
    add(
        "--crop", metavar="FRACTION", help="also after cropping and enlarging back", **sweep_options
    )
    add("--resize", metavar="FACTOR", help="also after resizing", **sweep_options)
    add("--publish", metavar="FACTOR", help="also after resizing and JPEG 85", **sweep_options)
    add("--border", metavar="PIXELS", help="also inside a white border", **sweep_options)
    add("--screenshot", action="store_true", help="also unscaled inside a screenshot")
    add("--turned", action="store_true", help="also stored rotated, with an EXIF orientation")
    aligned_help = "also cropped to multiples of 64, downscaled to 70-90%% and saved as WebP 85"
    add("--aligned-crop", action="store_true", help=aligned_help)
    add("--offset-crop", action="store_true", help="also cropped off the 8 px grid")
    offset_jpeg_help = "also cropped off the grid and saved as JPEG"
    add("--offset-jpeg", metavar="QUALITY", help=offset_jpeg_help, **sweep_options)
    offset_resize_help = "also cropped off the grid and downscaled to 70-90%%"
    add("--offset-resize", action="store_true", help=offset_resize_help)
