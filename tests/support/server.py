"""Starts a uvicorn server on a loopback port."""

import threading
from contextlib import contextmanager

import httpx
import uvicorn

from hfi.apps.server.app import create_app
from tests.support.processes import wait_until


@contextmanager
def start_server(load_engine, **options):
    server = uvicorn.Server(
        uvicorn.Config(create_app(load_engine, **options), port=0, log_level="error")
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False
        ) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def is_ready(client):
    try:
        return client.get("/readyz").status_code == 200
    except httpx.ConnectError:
        return False


def read_metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(name + " ")), 0)
