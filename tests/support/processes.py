"""Subprocesses and polling."""

import os
import subprocess
import sys
import time

_WAIT_TIMEOUT_SECONDS = 120
COMPILER_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
}


def create_cli_command(*arguments, entry="main"):
    code = f"import sys; from hfi.apps import cli; sys.exit(cli.{entry}())"
    return [sys.executable, "-c", code, *map(str, arguments)]


def run_python(code, *arguments, **options):
    process = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def wait_until(condition):
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
