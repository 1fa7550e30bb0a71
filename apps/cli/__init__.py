"""The console entry points. Exit status: 0 success, 1 failure, 2 usage error, 130 interrupt."""

import argparse
import logging
import os
import sqlite3
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from hfi.apps.cli import arguments
from hfi.apps.escaping import escape_unprintable
from hfi.common.errors import HfiError
from hfi.common.extras import report_missing_extras
from hfi.common.log import log


def main(argv: Sequence[str] | None = None) -> int:
    return _dispatch_command(arguments.parse_arguments(arguments.create_main_parser(), argv))


def export(argv: Sequence[str] | None = None) -> int:
    return _dispatch_command(arguments.parse_arguments(arguments.create_export_parser(), argv))


def bench(argv: Sequence[str] | None = None) -> int:
    return _dispatch_command(arguments.parse_arguments(arguments.create_bench_parser(), argv))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up on each call, because a progress bar replaces it.
        print(f"hfi: {escape_unprintable(record.getMessage())}", file=sys.stderr)


def _dispatch_command(namespace: argparse.Namespace) -> int:
    handler = _StderrHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="huggingface_hub")  # triggered by diffusers
    try:
        with report_missing_extras():
            module = import_module(f"hfi.apps.cli.commands.{namespace.command}")
            return int(module.run_command(namespace))
    except KeyboardInterrupt:
        log.error("interrupted")
        return 130
    except BrokenPipeError:  # as with `| head`; the redirect suppresses an error in the exit flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except sqlite3.OperationalError as error:
        log.error("error: cannot write a temporary index: %s; free disk space or set TMPDIR", error)
        return 1
    except (HfiError, OSError, ValueError) as error:
        log.error("error: %s", " ".join(str(error).splitlines()))
        return 1 if isinstance(error, HfiError | OSError) else 2
    finally:
        log.removeHandler(handler)
