"""Load-tests `hfi serve` on loopback, with 10% invalid requests, and checks every response.

usage: python -m hfi.benchmarks.load SECONDS SIZE
"""

import json
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from http.client import HTTPConnection
from io import BytesIO
from itertools import count, takewhile
from pathlib import Path
from statistics import median

from PIL import Image
from torch import Tensor

from hfi import Engine
from hfi.benchmarks.callers import run_callers
from hfi.common.precision import PRECISIONS
from hfi.models.probes import create_probe_images

CLIENT_COUNT, MAX_QUEUE_SIZE, ROUND_COUNT = 16, 32, 6


def _encode_png(pixels: Tensor) -> bytes:
    Image.fromarray(pixels.numpy()).save(file := BytesIO(), "PNG")
    return file.getvalue()


def _send_request(port: int, path: str, body: bytes | None = None) -> tuple[int, str]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def _get_server_rss_megabytes(port: int) -> int:
    lines = _send_request(port, "/metrics")[1].splitlines()
    return next(
        round(float(line.split()[1]) / 1e6) for line in lines if line.startswith("process_resident")
    )


def main(seconds: float, size: int) -> None:
    files = [
        _encode_png(pixels) if i % 10 else b"bad"
        for i, pixels in enumerate(create_probe_images(size, 160))
    ]
    engine = Engine("sd2", size=size, verdict=False)
    engine.warm_up()

    def score_directly() -> tuple[list[float], float]:
        start_time = time.perf_counter()
        scores = engine.score(files, on_error="report").score.tolist()
        return scores, len(files) / (time.perf_counter() - start_time)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def check_response(request_index: int) -> str:
        i = request_index % len(files)
        status, text = _send_request(port, "/v1/score", files[i])
        score = json.loads(text)["results"][0]["score"]
        tolerance = PRECISIONS[engine.precision].tolerance
        is_match = status == 200 and abs(score - expected[i]) <= tolerance
        is_expected_error = status == 422 and i % 10 == 0
        return "correct" if is_match or is_expected_error else "INCORRECT"

    def run_clients() -> tuple[list[str], float]:
        start_time = time.perf_counter()
        deadline = start_time + seconds / ROUND_COUNT
        indices = takewhile(lambda _: time.perf_counter() < deadline, count())
        outcomes = [outcome for outcome, _ in run_callers(check_response, indices, CLIENT_COUNT)]
        return outcomes, len(outcomes) / (time.perf_counter() - start_time)

    options = (
        f"--ae sd2 --size {size} --no-verdict --port {port} --max-queue {MAX_QUEUE_SIZE}".split()
    )
    server = subprocess.Popen([Path(sys.executable).with_name("hfi"), "serve", *options])
    try:
        while server.poll() is None:
            with suppress(ConnectionError):
                if _send_request(port, "/readyz")[0] == 200:
                    break
            time.sleep(0.2)
        outcomes, rss_megabytes, rates = Counter[str](), [], []
        for _ in range(ROUND_COUNT):  # interleaved, so that speed drift affects both equally
            expected, direct_rate = score_directly()
            round_outcomes, server_rate = run_clients()
            rates.append((server_rate, direct_rate))
            outcomes.update(round_outcomes)
            rss_megabytes.append(_get_server_rss_megabytes(port))
        burst_size = 4 * MAX_QUEUE_SIZE
        burst = run_callers(
            lambda _: _send_request(port, "/v1/score", files[1])[0], range(burst_size), burst_size
        )
    finally:
        server.terminate()
        server.wait()
    rejection_seconds = [latency for status, latency in burst if status == 429]
    print(f"responses: {dict(outcomes)}; server RSS by round, in MB: {rss_megabytes}")
    for server_rate, direct_rate in rates:
        print(f"requests/s: {server_rate:.2f}; Engine.score: {direct_rate:.2f}")
    median_ratio = median(server_rate / direct_rate for server_rate, direct_rate in rates)
    print(f"median ratio: {median_ratio:.2f}")
    print(
        f"burst of {len(burst)} requests: {len(rejection_seconds)} rejected, "
        f"median latency {median(rejection_seconds):.3f} s"
    )


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
