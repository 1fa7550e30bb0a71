import re

import pytest

from tests.support.images import create_image, encode_image
from tests.support.processes import run_python


@pytest.mark.slow
def test_base_install_scores_and_other_commands_name_missing_extra(engine, engine_flags, tmp_path):
    code = """
import sys
optional = "diffusers huggingface_hub lpips onnx onnxruntime jinja2 matplotlib pyarrow sklearn"
sys.modules.update(dict.fromkeys([*optional.split(), "scipy", "fastapi", "uvicorn", "ray"]))
from hfi.apps import cli
sys.stderr = sys.stdout
image, *flags = sys.argv[1:]
assert cli.main(["score", image, *flags]) == 0
assert cli.main(["explain", image, *flags]) == cli.main(["serve", *flags]) == 1
"""
    (tmp_path / "a.png").write_bytes(encode_image(create_image(200)))
    output = run_python(code, "a.png", *engine_flags, cwd=tmp_path)
    assert re.findall(r"install hfi-engine's (.*) extra", output) == ["`cpu` or `gpu`", "`serve`"]
