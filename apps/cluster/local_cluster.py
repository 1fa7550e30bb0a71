"""Keeps a Ray cluster that this process starts off the network."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from ray._private import node, ray_constants

LOOPBACK_ADDRESS = "127.0.0.1"


@contextmanager
def isolate_local_cluster() -> Iterator[None]:
    """Start the nodes inside this context, with `LOOPBACK_ADDRESS` as their address.

    Ray has no option for either change. It would replace the loopback address with the host's.
    Its API server, which does nothing but report usage when the dashboard is off, would query
    the cloud providers' metadata addresses even with usage statistics disabled.
    """
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    with patch.object(node.Node, "start_api_server"):
        yield
