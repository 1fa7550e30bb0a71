import dataclasses
import inspect
from importlib.metadata import version
from pathlib import Path

import pytest

from hfi import Engine
from hfi.apps import cli
from hfi.apps.cli import arguments
from hfi.config import Config
from tests.support.processes import run_python


@pytest.mark.parametrize(
    ("command_line", "ae", "paths"),
    [
        ("--ae sd2 sdxl a.png b", ["sd2", "sdxl"], ["a.png", "b"]),
        ("a.png --ae sd2 org/vae", ["sd2", "org/vae"], ["a.png"]),
        ("--ae sd2,flux --ae org/vae --size 64 a.png", ["sd2", "flux", "org/vae"], ["a.png"]),
        ("--ray photos", ["sd2", "sdxl"], ["photos"]),
    ],
)
def test_parse_arguments_separates_paths_from_option_values(command_line, ae, paths):
    parsed = arguments.parse_arguments(
        arguments.create_main_parser(), ["score", *command_line.split()]
    )
    assert (parsed.ae, parsed.paths) == (ae, paths)


def test_cli_import_loads_no_large_package():
    code = "import sys, hfi.apps.cli; print(*{'torch', 'numpy', 'rich'} & set(sys.modules))"
    assert run_python(code).strip() == ""


@pytest.mark.parametrize("ambiguous_value", ["./myvae", "org/vae", "vae.safetensors"])
def test_ambiguous_ae_value_error_suggests_a_command(
    ambiguous_value, tiny_model_paths, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("myvae").symlink_to(tiny_model_paths[0])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["score", "--ae", "sd2", ambiguous_value, "photo.png"])
    assert f"hfi score photo.png --ae sd2 {ambiguous_value}" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["0", "1.5"])
def test_parse_positive_int_error_names_option_and_value(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["serve", "--max-queue", value])
    assert f"--max-queue: must be a positive integer; got {value!r}" in capsys.readouterr().err


def test_version_flag_prints_package_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"hfi-engine {version('hfi-engine')}\n"


def test_commands_and_the_api_share_their_defaults():
    parsed = arguments.parse_arguments(arguments.create_main_parser(), ["score", "x"])
    keywords = inspect.signature(Engine).parameters
    assert list(keywords) == [field.name for field in dataclasses.fields(Config)]
    for name, keyword in keywords.items():
        assert getattr(parsed, name) == (list(keyword.default) if name == "ae" else keyword.default)
