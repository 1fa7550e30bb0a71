"""Runs the code blocks of docs/services.md with the real servers, on loopback."""

import os
import re
import runpy
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from tests.support.images import create_image, encode_image, write_images
from tests.support.paths import ROOT
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 10
IMAGE = encode_image(create_image())


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def start_recipe(tiny_model_paths, artifacts, tmp_path, port):
    """Write a section's files, with another engine and lower limits, and run its command."""
    replacements = {
        "from hfi import": "from tests.support.pausable_engine import PausableEngine\n"
        "from hfi import",
        "Engine()": f"PausableEngine({tiny_model_paths[0]!r}, {str(artifacts)!r})",
        "TIMEOUT_SECONDS = 60": f"TIMEOUT_SECONDS = {TIMEOUT_SECONDS}",
        "MAX_REQUESTS = 64": "MAX_REQUESTS = 1",
    }

    def start_process(title):
        page = (ROOT / "docs/services.md").read_text("utf-8")
        section = page.split(f"\n## {title}\n")[1].split("\n## ")[0]
        for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", section, re.DOTALL):
            for original, replacement in replacements.items():
                code = code.replace(original, replacement)
            (tmp_path / name).write_text(code)
        (command,) = re.findall(r"```sh\n(.*)\n```", section)
        arguments = [sys.executable, "-m", *command.replace("8000", str(port)).split()]
        # gunicorn creates its control socket in XDG_RUNTIME_DIR.
        environment = os.environ | {"PYTHONPATH": str(ROOT), "XDG_RUNTIME_DIR": str(tmp_path)}
        process = subprocess.Popen(arguments, cwd=tmp_path, env=environment)
        stack.callback(stop_process, process)
        return process

    def stop_process(process):
        (tmp_path / "pause").unlink(missing_ok=True)
        process.terminate()
        try:
            process.wait(25)  # less than gunicorn's 30 s, after which it kills a hung worker
        finally:
            process.kill()

    with ExitStack() as stack:
        yield start_process


def post_image(port, content):
    url = f"http://127.0.0.1:{port}/score"
    return httpx.post(url, content=content, timeout=120, trust_env=False)


def wait_until_listening(process, port):
    def is_listening():
        assert process.poll() is None
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    wait_until(is_listening)


@pytest.mark.parametrize("title", ["FastAPI", "gunicorn"])
def test_http_recipe_scores_and_recovers_from_a_timeout(
    title, start_recipe, port, engine, tmp_path
):
    wait_until_listening(start_recipe(title), port)
    assert post_image(port, b"not an image").status_code == 422
    (tmp_path / "pause").touch()
    assert post_image(port, IMAGE).status_code == 504
    (tmp_path / "pause").unlink()
    expected = engine.score(IMAGE).score[0]
    assert post_image(port, IMAGE).json()["score"] == pytest.approx(expected, abs=1e-6)


def test_fastapi_recipe_rejects_excess_requests_and_cancels_on_disconnect(
    start_recipe, port, tmp_path
):
    wait_until_listening(start_recipe("FastAPI"), port)
    (tmp_path / "pause").touch()
    start_time = time.monotonic()
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/score", IMAGE)
        wait_until((tmp_path / "paused").exists)
        assert post_image(port, IMAGE).status_code == 429
    wait_until((tmp_path / "canceled").exists)
    assert time.monotonic() - start_time < TIMEOUT_SECONDS  # the timeout did not cancel it
    (tmp_path / "pause").unlink()
    assert post_image(port, IMAGE).status_code == 200


def test_celery_recipe_scores_in_a_forked_worker(start_recipe, engine, tmp_path, monkeypatch):
    from celery.exceptions import TaskRevokedError

    (broker_directory := tmp_path / "broker").mkdir()
    (tmp_path / "results").mkdir()
    directories = dict.fromkeys(("data_folder_in", "data_folder_out"), str(broker_directory))
    directories["control_folder"] = str(tmp_path / "control")
    (tmp_path / "celeryconfig.py").write_text(
        f"broker_url = 'filesystem://'\nbroker_transport_options = {directories}\n"
        f"result_backend = {(tmp_path / 'results').as_uri()!r}\n"
    )
    for name in ("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"):  # they override that file
        monkeypatch.delenv(name, raising=False)
    worker = start_recipe("Celery")
    monkeypatch.syspath_prepend(tmp_path)
    score_files = runpy.run_path(tmp_path / "service.py", run_name="service")["score_files"]
    paths = [*map(str, write_images(tmp_path / "images", 2)), str(tmp_path / "missing.png")]

    records = score_files.delay(paths).get(120)
    assert psutil.Process(worker.pid).children()
    expected = engine.score(paths[:2]).score
    assert [record["score"] for record in records[:2]] == pytest.approx(expected, abs=1e-6)
    assert records[2]["error"]
    (tmp_path / "pause").touch()
    timed_out, expired = score_files.delay(paths), score_files.apply_async([paths], expires=-1)
    timed_out.get(120, propagate=False)
    assert isinstance(timed_out.result, TimeoutError)
    with pytest.raises(TaskRevokedError):
        expired.get(120)
