import pytest

from hfi import HfiError
from hfi.apps.cluster.placement import NodeGroup, Placement, compute_placement, get_worker_device

HEAD = NodeGroup({"CPU": 4}, 1)
GPU_NODE = NodeGroup({"CPU": 32, "GPU": 4}, 1)
GPU_GROUP = GPU_NODE._replace(node_count=3)
GPU_RESOURCES = {"num_cpus": 8, "num_gpus": 1}


@pytest.mark.parametrize(
    ("device", "live_nodes", "scalable_groups", "expected"),
    [
        ("auto", [HEAD], [], Placement(1, 1, {"num_cpus": 4})),
        ("auto", [HEAD, GPU_NODE], [], Placement(4, 4, GPU_RESOURCES)),
        ("auto", [HEAD], [HEAD, GPU_GROUP], Placement(1, 12, GPU_RESOURCES)),
        ("cuda", [HEAD, GPU_NODE], [HEAD, GPU_GROUP], Placement(4, 12, GPU_RESOURCES)),
        ("cpu", [HEAD], [HEAD, GPU_GROUP], Placement(1, 4, {"num_cpus": 4})),
        ("auto", [NodeGroup({}, 1)], [NodeGroup({"CPU": 2}, 5)], Placement(1, 5, {"num_cpus": 2})),
    ],
)
def test_placement_counts_live_and_scalable_nodes(device, live_nodes, scalable_groups, expected):
    assert compute_placement(device, live_nodes, scalable_groups) == expected


def test_cuda_on_a_cluster_without_gpus_is_an_error():
    with pytest.raises(HfiError, match="no GPUs for device=cuda"):
        compute_placement("cuda", [HEAD], [HEAD])


def test_each_worker_gets_one_device():
    devices = ["auto", "cpu", "cuda", "cuda:0"]
    assert list(map(get_worker_device, [*devices, "cuda:all"])) == [*devices, "cuda"]


@pytest.mark.parametrize("device", ["cuda:1", "cuda:0,cuda:2"])
def test_gpu_indices_are_rejected_because_ray_assigns_gpus(device):
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        get_worker_device(device)
