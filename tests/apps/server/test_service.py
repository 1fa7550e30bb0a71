"""The HTTP routes, on a real server on loopback."""

import gc
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from hfi.apps.server.uploads import UPLOAD_TIMEOUT_SECONDS
from hfi.models.probes import create_probe_images
from tests.support.engines import block_network_calls, get_executor
from tests.support.images import create_image, encode_image
from tests.support.processes import wait_until
from tests.support.server import is_ready, read_metric, start_server

PNG = encode_image(create_image())


@pytest.fixture(scope="module")
def client(make_engine):
    with start_server(make_engine, max_body=100_000) as client:
        wait_until(lambda: is_ready(client))
        yield client


def test_score_route_accepts_raw_and_multipart_bodies(client, engine):
    expected = engine.score(PNG).score[0]
    assert client.post("/v1/score", content=PNG).json()["results"][0]["score"] == expected
    response = client.post("/v1/score", files=[("files", ("a", b"junk")), ("files", ("b", PNG))])
    assert response.status_code == 200
    assert [(r["name"], r["score"]) for r in response.json()["results"]] == [
        ("a", None),
        ("b", expected),
    ]
    assert "multipart/form-data" in client.get("/openapi.json").text


def test_score_route_omits_only_the_thumbnail_of_a_large_image(client, monkeypatch):
    def get_result():
        return client.post("/v1/score?thumbnail=true", content=PNG).json()["results"][0]

    expected = get_result()
    assert expected.pop("thumbnail").startswith("data:image/")
    monkeypatch.setattr("hfi.apps.server.inspection._MAX_THUMBNAIL_SOURCE_PIXELS", 100)
    assert get_result() == expected


def test_score_route_never_opens_a_path_or_url(client, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for text in (str(path), path.as_uri(), str(client.base_url)):
        assert client.post("/v1/score", content=text).status_code == 422
        assert client.post("/v1/score", files={"files": (None, text)}).status_code == 400
        assert client.post("/v1/score", files={"files": (text, b"")}).status_code == 422


def test_score_route_rejects_oversized_and_malformed_bodies(client):
    assert client.post("/v1/score", content=bytes(100_001)).status_code == 413
    assert client.post("/v1/score", content=iter([bytes(60_000)] * 2)).status_code == 413
    assert client.post("/v1/score", files=[("files", ("a", b"x"))] * 65).status_code == 400
    multipart_headers = {"content-type": "multipart/form-data; boundary=b"}
    assert client.post("/v1/score", content=b"junk", headers=multipart_headers).status_code == 400
    assert read_metric(client, "hfi_queue_images") == 0


def test_score_route_batches_concurrent_requests_without_mixing_scores(make_engine):
    engine = make_engine()
    files = [encode_image(image) for image in create_probe_images(64, 16).numpy()]
    expected = make_engine().score(files).score
    with start_server(lambda: engine) as client, ThreadPoolExecutor(16) as pool:
        wait_until(lambda: is_ready(client))
        with block_network_calls(engine):  # all arrive while the first batch is blocked
            futures = [pool.submit(client.post, "/v1/score", content=file) for file in files]
            wait_until(lambda: read_metric(client, "hfi_engine_queue_images") == 16)
            wait_until(lambda: all(t.first_step.done() for t in engine._scheduler._admitted_tasks))
        scores = [future.result().json()["results"][0]["score"] for future in futures]
        assert read_metric(client, "hfi_batch_images_count") <= 2
        assert read_metric(client, 'hfi_batch_images_bucket{le="16.0"}') > 0
        assert read_metric(client, "hfi_batch_images_sum") == 16
        assert read_metric(client, 'hfi_device_seconds_total{device="cpu"}') > 0
    assert scores == pytest.approx(expected, abs=1e-7)


def start_upload(client, content_length, body_prefix, route="/v1/score"):
    """Open a request that declares `content_length` bytes, and send only `body_prefix`."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    header = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {content_length}\r\n\r\n"
    connection.sendall(header.encode() + body_prefix)
    return connection


def test_score_route_rejects_form_without_closing_boundary(client):
    request = client.build_request("POST", "/v1/score", files=[("files", ("a", PNG))] * 2)
    headers = {"content-type": request.headers["content-type"]}
    response = client.post("/v1/score", content=request.read()[:-50], headers=headers)
    assert (response.status_code, "closing boundary" in response.text) == (400, True)


def test_stalled_uploads_use_no_queue_capacity(client):
    with ExitStack() as stack:
        for _ in range(70):
            stack.enter_context(start_upload(client, 1000, b"partial"))
        assert client.post("/v1/score", content=PNG).status_code == 200


def test_disconnect_cancels_queued_images(make_engine):
    engine = make_engine()
    with start_server(lambda: engine) as client, ThreadPoolExecutor(1) as pool:
        wait_until(lambda: is_ready(client))
        with block_network_calls(engine) as has_batch:
            first_future = pool.submit(client.post, "/v1/score", content=PNG)
            assert has_batch.wait(60)
            with start_upload(client, len(PNG), PNG):
                wait_until(lambda: read_metric(client, "hfi_engine_queue_images") == 2)
            wait_until(lambda: read_metric(client, "hfi_engine_queue_images") == 1)
        assert (
            first_future.result().status_code
            == client.post("/v1/score", content=PNG).status_code
            == 200
        )
        assert read_metric(client, "hfi_batch_images_sum") == 2


@pytest.mark.parametrize("route", ["/v1/explain", "/v1/score"])
def test_disconnect_frees_the_upload_while_the_workers_are_busy(make_engine, monkeypatch, route):
    monkeypatch.setattr("hfi.runtime.scheduler.count_usable_cores", lambda: 1)
    monkeypatch.setattr("hfi.runtime.scheduler._MIN_HOST_THREAD_COUNT", 1)
    engine, release, body = make_engine(), threading.Event(), PNG + bytes(2_000_000)
    monkeypatch.setattr(engine, "explain", lambda *_, **__: release.wait(60))
    monkeypatch.setattr(engine._detector, "preprocess_image", lambda *_: release.wait(60))
    with start_server(lambda: engine) as client, ExitStack() as stack:
        stack.callback(release.set)
        wait_until(lambda: is_ready(client))
        gc.disable()  # a full collection is too rare to rely on
        stack.callback(gc.enable)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(10):
            with start_upload(client, len(body), body, route):
                wait_until(lambda: read_metric(client, "hfi_queue_images") == 1)
            wait_until(lambda: read_metric(client, "hfi_queue_images") == 0)
        # The one busy worker holds one body.
        assert tracemalloc.get_traced_memory()[0] < 4 * len(body)


def test_explain_stops_at_the_current_file_after_a_disconnect(make_engine, monkeypatch):
    engine, release, calls = make_engine(), threading.Event(), []
    explain = engine.explain

    def explain_after_release(image, maps):
        calls.append(image)
        release.wait(60)
        return explain(image, maps=maps)

    monkeypatch.setattr(engine, "explain", explain_after_release)
    with start_server(lambda: engine) as client:
        wait_until(lambda: is_ready(client))
        with pytest.raises(httpx.ReadTimeout):
            client.post(
                "/v1/explain", files=[("files", ("a", PNG))] * 4, timeout=httpx.Timeout(60, read=1)
            )
        wait_until(lambda: calls and read_metric(client, "hfi_queue_images") == 0)
        release.set()
        assert client.post("/v1/explain", content=PNG).status_code == 200
    assert len(calls) == 2


def test_readiness_fails_and_recovers_with_the_engine(make_engine, monkeypatch):
    engine = make_engine()
    with start_server(lambda: engine) as client:
        wait_until(lambda: is_ready(client))
        monkeypatch.setattr(get_executor(engine), "get_runner", lambda *_: 1 / 0)
        assert client.post("/v1/score", content=PNG).status_code == 500
        assert not is_ready(client)
        monkeypatch.undo()
        assert is_ready(client)


def test_explain_route_enforces_token_queue_and_body_limits(make_engine):
    engine, auth_headers = make_engine(), {"Authorization": "Bearer sesame"}
    with start_server(lambda: engine, token="sesame", max_queue=1, max_body=50_000) as client:
        wait_until(lambda: is_ready(client))
        assert client.post("/v1/explain", content=PNG).status_code == 401
        assert "wrong" in client.get("/metrics", headers={"Authorization": "Bearer no"}).text
        client.headers.update(auth_headers)
        assert client.post("/v1/explain", content=bytes(50_001)).status_code == 413
        assert client.post("/v1/explain", content=b"junk").status_code == 422
        with ThreadPoolExecutor(1) as pool, block_network_calls(engine):
            report_future = pool.submit(client.post, "/v1/explain?name=<b>.png", content=PNG)
            wait_until(lambda: read_metric(client, "hfi_queue_images") == 1)
            assert client.post("/v1/explain", content=PNG).status_code == 429
        assert "&lt;b&gt;.png" in report_future.result().text


def test_score_route_returns_503_during_warmup_and_429_on_full_queue(make_engine):
    engine, warmup_done = make_engine(), threading.Event()
    with start_server(lambda: warmup_done.wait(60) and engine, max_queue=2) as client:
        responses = [client.get("/healthz"), client.get("/readyz"), client.post("/v1/score")]
        warmup_done.set()
        assert [response.status_code for response in responses] == [200, 503, 503]
        wait_until(lambda: is_ready(client))
        with ThreadPoolExecutor(2) as pool:
            with block_network_calls(engine):
                futures = [pool.submit(client.post, "/v1/score", content=PNG) for _ in range(2)]
                wait_until(lambda: read_metric(client, "hfi_queue_images") == 2)
                rejected_response = client.post("/v1/score", content=PNG)
            assert rejected_response.status_code == 429
            assert rejected_response.headers["retry-after"] == "1"
            assert [future.result().status_code for future in futures] == [200, 200]


@pytest.mark.slow
def test_sigterm_completes_open_requests_and_times_out_stalled_uploads(engine_flags, tmp_path):
    """The engine blocks until a file exists, so the signal always precedes the response."""
    code = """
import asyncio, pathlib, sys
from hfi import Engine
from hfi.apps import cli
gate, score = pathlib.Path(sys.argv.pop(1)), Engine.score_async
async def score_after_gate(*arguments, **options):
    while not gate.exists():
        await asyncio.sleep(0.01)
    return await score(*arguments, **options)
Engine.score_async = score_after_gate
sys.exit(cli.main())
"""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    command = [sys.executable, "-c", code, tmp_path / "gate"]
    command += ["serve", "--port", str(port), *engine_flags]
    with client, ThreadPoolExecutor(1) as pool, subprocess.Popen(command) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_ready(client))
            with start_upload(client, 1000, b"partial") as stalled:
                future = pool.submit(client.post, "/v1/score", files=[("files", ("a", PNG))] * 6)
                wait_until(lambda: read_metric(client, "hfi_queue_images") == 6)
                server.send_signal(signal.SIGTERM)
                stalled.settimeout(UPLOAD_TIMEOUT_SECONDS / 2)
                assert stalled.recv(12) == b"HTTP/1.1 408"
            assert not future.done()
            (tmp_path / "gate").touch()
            assert len(future.result().json()["results"]) == 6
            server.wait(60)
        finally:
            server.kill()
