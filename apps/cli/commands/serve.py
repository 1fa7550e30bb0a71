"""hfi serve"""

import os
from argparse import Namespace

import uvicorn

from hfi import Engine
from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.server.app import create_app
from hfi.common.log import log


def run_command(arguments: Namespace) -> int:
    token = os.environ.get("HFI_TOKEN") if arguments.token is None else arguments.token
    if token is not None and not token.strip():  # an empty token would disable authentication
        raise ValueError("the token is empty: set --token or HFI_TOKEN to a value, or omit both")
    failures: list[BaseException] = []

    def load_engine() -> Engine:
        engine = Engine(**get_engine_options(arguments))
        engine.warm_up()
        log.info("ready: %s", engine)
        return engine

    def stop_server(error: BaseException) -> None:
        failures.append(error)
        server.should_exit = True

    limits = arguments.max_queue, arguments.max_body * 10**6
    app = create_app(load_engine, token, *limits, stop_server, lambda: server.should_exit)
    server: uvicorn.Server = uvicorn.Server(
        uvicorn.Config(app, arguments.host, arguments.port, access_log=False)
    )
    server.run()
    if failures:
        raise failures[0]
    return 0
