"""The package as users get it: built from a git URL, installed and run outside the checkout."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import httpx
import pytest

from hfi.apps.cli.arguments import create_main_parser
from tests.support.images import write_images
from tests.support.paths import EXAMPLES, ROOT
from tests.support.processes import wait_until
from tests.support.server import is_ready

pytestmark = pytest.mark.slow

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# For each command: its cheapest arguments after the engine's, and text that it must print.
CASES = {
    "hfi score": ("--format csv -- real/000.png", "real/000.png"),
    "hfi explain": ("--no-maps -- real/000.png", "wrote report.html"),
    "hfi calibrate": ("--fpr 0.1 -- real", "wrote calibration.json"),
    "hfi eval": ("--real real --generated generated --limit 4 --fpr 0.25", "Detection"),
    "hfi doctor": ("", "passed: "),
    "hfi-export": ("--precision fp32 --no-verdict", "decoder, ONNX fp32"),
    "hfi-bench": ("--rounds 1 --only torch", "hfi-engine, torch"),
}


def list_commands():
    (subparsers,) = (
        a for a in create_main_parser()._actions if isinstance(a, argparse._SubParsersAction)
    )
    scripts = [script for script in PYPROJECT["project"]["scripts"] if script != "hfi"]
    return [*(f"hfi {name}" for name in subparsers.choices), *scripts]


def run_command(*arguments, **options):
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=900, **options)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def tracked_files():
    """Including those that are not committed yet."""
    output = run_command("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    return [Path(name) for name in output.split("\0") if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(tracked_files, tmp_path_factory):
    repository, output_directory = map(tmp_path_factory.mktemp, ["repository", "wheel"])
    for path in tracked_files:
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, repository / path)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in ("init", "add --force .", "commit --no-gpg-sign -m snapshot"):
        run_command(*git, *arguments.split(), cwd=repository)
    url = f"git+{repository.as_uri()}"
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", output_directory, url)
    (path,) = output_directory.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def process_options(wheel, tmp_path_factory):
    """`subprocess` keywords for a new virtual environment that has the wheel.

    It imports the dependencies from this environment. A directory that a `.pth` file names is not
    searched for further `.pth` files, so an editable install there stays invisible.
    """
    directory = tmp_path_factory.mktemp("installed")
    venv.create(prefix := directory / "venv", symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", prefix / "bin/python"
    run_command(*pip, "install", "--no-deps", wheel)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    dependencies = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (site_packages / "dependencies.pth").write_text("\n".join(dependencies))
    write_images(directory / "real", 11, side=200)
    write_images(directory / "generated", 2, seed=11)
    environment = os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    options = {"cwd": directory, "env": environment | {"HF_HUB_OFFLINE": "1"}}
    imported = run_command("python", "-c", "import hfi; print(hfi.__file__)", **options)
    assert Path(imported.strip()).is_relative_to(site_packages)
    return options


@pytest.fixture(scope="module")
def source_directories(tracked_files):
    packages = {path.parts[0] for path in tracked_files if path.parts[1:] == ("__init__.py",)}
    return packages - {"tests"}


def test_wheel_holds_exactly_the_source_and_data_files(wheel, tracked_files, source_directories):
    package_directories = PYPROJECT["tool"]["setuptools"]["package-dir"]
    prefixes = {path: name.replace(".", "/") for name, path in package_directories.items()}
    assert prefixes.keys() == source_directories
    expected = {
        "/".join([prefixes[path.parts[0]], *path.parts[1:]])
        for path in tracked_files
        if path.parts[0] in prefixes
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_docker_context_holds_every_source_directory(source_directories):
    rules = (ROOT / ".dockerignore").read_text().split()
    assert source_directories <= {rule[1:] for rule in rules if rule.startswith("!")}


@pytest.mark.parametrize("command", [name for name in list_commands() if name != "hfi serve"])
def test_installed_command_runs(command, engine_flags, process_options):
    assert command in CASES, f"add {command!r} to CASES"
    arguments, expected = CASES[command]
    assert expected in run_command(
        *command.split(), *engine_flags, *arguments.split(), **process_options
    )


def test_installed_server_scores_and_serves_its_page(engine_flags, process_options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = ["hfi", "serve", *engine_flags, "--no-verdict", "--port", str(port)]
    with (
        subprocess.Popen(arguments, **process_options) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            wait_until(lambda: server.poll() is not None or is_ready(client))
            response = client.post("/v1/score", content=(EXAMPLES / "coffee.png").read_bytes())
            assert isinstance(response.json()["results"][0]["score"], float)
            assert "<html" in client.get("/").text
        finally:
            server.terminate()
