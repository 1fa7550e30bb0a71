"""Sizes the pool of engines for a Ray cluster, including the nodes that its autoscaler can add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hfi import HfiError

_MAX_ENGINE_COUNT = 1024  # stands for "unlimited" in an autoscaler's configuration


class NodeGroup(NamedTuple):
    resources: Mapping[str, float]
    node_count: int


@dataclass(frozen=True)
class Placement:
    min_engine_count: int
    max_engine_count: int
    resources: dict[str, Any]  # of one engine, as keywords of `map_batches`


def get_worker_device(device: str) -> str:
    """Return the `device` of each worker's engine. Ray shows a worker its one GPU as `cuda:0`."""
    if device == "cuda:all":
        return "cuda"
    if "," in device or (device.startswith("cuda:") and device != "cuda:0"):
        raise ValueError(
            f"--ray assigns one GPU to each worker, so --device cannot select GPUs; got {device}. "
            "Use cuda:all, and set CUDA_VISIBLE_DEVICES where Ray starts"
        )
    return device


def get_placement(device: str) -> Placement:
    """For the cluster that this process is connected to."""
    import ray
    from ray._private.state import state  # Ray has no public API for the autoscaler's node groups

    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    config = state.get_cluster_config()  # None without an autoscaler
    scalable_groups = [
        NodeGroup(group.resources, _MAX_ENGINE_COUNT if group.max_count < 0 else group.max_count)
        for group in (config.node_group_configs if config else [])
        if group.max_count != 0
    ]
    live_nodes = [NodeGroup(node["Resources"], 1) for node in nodes if node["Alive"]]
    return compute_placement(device, live_nodes, scalable_groups)


def compute_placement(
    device: str, live_nodes: Sequence[NodeGroup], scalable_groups: Sequence[NodeGroup]
) -> Placement:
    """One engine for each GPU; with no GPUs, one for each node, on all its cores."""
    all_resources = [group.resources for group in (*live_nodes, *scalable_groups)]
    uses_gpus = device.startswith("cuda") or (
        device != "cpu" and any(resources.get("GPU") for resources in all_resources)
    )

    def count_engines(resources: Mapping[str, float]) -> int:
        return int(resources.get("GPU", 0)) if uses_gpus else int(bool(resources.get("CPU")))

    cpu_counts = [r.get("CPU", 0) // count_engines(r) for r in all_resources if count_engines(r)]
    if not cpu_counts:
        raise HfiError(
            f"the Ray cluster has no {'GPUs' if uses_gpus else 'CPUs'} for device={device}, "
            "neither on a live node nor in its autoscaler's configuration"
        )
    live_count, scalable_count = (
        sum(count_engines(group.resources) * group.node_count for group in groups)
        for groups in (live_nodes, scalable_groups)
    )
    return Placement(
        min_engine_count=max(live_count, 1),
        max_engine_count=max(live_count, min(scalable_count, _MAX_ENGINE_COUNT)),
        resources={"num_cpus": min(cpu_counts)} | ({"num_gpus": 1} if uses_gpus else {}),
    )
