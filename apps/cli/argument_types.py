"""Converters for the `type` of a command-line argument."""

import argparse
from contextlib import suppress


def parse_positive_int(text: str) -> int:
    with suppress(ValueError):
        if (value := int(text)) >= 1:
            return value
    raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
