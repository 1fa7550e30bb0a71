"""A real local Ray cluster."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.images import write_images, write_shard
from tests.support.paths import ROOT
from tests.support.processes import create_cli_command, run_python

dataset = pytest.importorskip("pyarrow.dataset")
pytest.importorskip("ray")
pytestmark = pytest.mark.slow


def test_local_cluster_stays_on_loopback_and_survives_a_killed_worker(
    engine, engine_flags, tmp_path
):
    paths = write_images(tmp_path / "local", 300) + write_images(tmp_path / "store", 3)
    (bad := tmp_path / "store/bad.png").write_bytes(b"junk")
    out, store = tmp_path / "out", (tmp_path / "store").as_uri()
    command = create_cli_command(
        "score", tmp_path / "local", store, "--ray", "-o", out, "--no-verdict", *engine_flags
    )
    with subprocess.Popen(command) as run:
        while not any(out.glob("*.parquet")) and run.poll() is None:
            time.sleep(0.02)
        children = psutil.Process(run.pid).children(recursive=True)
        (worker,) = (
            p for p in children if p.is_running() and "ScoreFiles" in " ".join(p.cmdline())
        )
        assert [p for p in children if p.is_running() and "dashboard.py" in str(p.cmdline())] == []
        addresses = {
            connection.laddr.ip.removeprefix("::ffff:")
            for connection in psutil.net_connections("tcp")
            if connection.status == "LISTEN" and connection.pid in {p.pid for p in children}
        }
        assert addresses == {"127.0.0.1"}
        os.kill(worker.pid, signal.SIGKILL)
    assert run.returncode == 1
    rows = dataset.dataset(out).to_table().to_pylist()
    found = {row["path"].removeprefix("file://"): row for row in rows}
    assert len(rows) == len(found) == 304
    for path, row in zip(
        [*paths, bad], engine.score([*paths, bad], on_error="report"), strict=True
    ):
        assert found[str(path)]["error"] == row.error
        assert found[str(path)]["score"] == pytest.approx(row.record()["score"], abs=1e-7)


def test_score_images_in_map_batches_matches_the_engine(
    engine, tiny_model_paths, artifacts, tmp_path
):
    code = """
import sys, ray
from hfi.apps.cluster import ScoreImages
from hfi.apps.cluster.local_cluster import isolate_local_cluster
with isolate_local_cluster():
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
options = dict(ae=sys.argv[2], artifacts=sys.argv[3], size=64, device="cpu", verdict=False)
images = ray.data.read_binary_files(sys.argv[1], include_paths=True)
pool = ray.data.ActorPoolStrategy(size=1)
rows = images.map_batches(ScoreImages, fn_constructor_kwargs=options, compute=pool).take_all()
print(*[row["score"] for row in sorted(rows, key=lambda row: row["path"])])
"""
    paths = write_images(tmp_path, 3)
    scores = run_python(code, tmp_path, tiny_model_paths[0], artifacts).splitlines()[-1].split()
    assert list(map(float, scores)) == pytest.approx(engine.score(paths).score, abs=1e-7)


def test_ray_scores_and_resumes_shards_on_a_cluster_with_a_gpu(engine, engine_flags, tmp_path):
    """Ray is told of a GPU that is not there, which is enough for it to check a task's options."""
    code = """
import functools, sys, ray
from hfi.apps import cli
from hfi.apps.cluster import driver
ray.init = functools.partial(ray.init, num_gpus=1)
get_placement = driver.get_placement
driver.get_placement = lambda device: get_placement("auto")
sys.exit(cli.main())
"""
    paths, out = write_images(tmp_path / "in", 5), tmp_path / "out"
    shard = write_shard(tmp_path / "a.tar", {path.name: path.read_bytes() for path in paths[:2]})
    run_python(code, "score", shard, paths[0], "--ray", "-o", out, "--no-verdict", *engine_flags)
    write_shard(shard, {path.name: path.read_bytes() for path in paths})
    (out / "cut-short.parquet").write_bytes(b"PAR1 and no more")
    run_python(
        code,
        "score",
        shard,
        *paths[:2],
        "--ray",
        "-o",
        out,
        "--resume",
        "--no-verdict",
        *engine_flags,
    )
    rows = sorted(dataset.dataset(out).to_table().to_pylist(), key=lambda row: row["path"])
    members = [f"{shard}::{path.name}" for path in paths]
    assert [row["path"] for row in rows] == [*members, *map(str, paths[:2])]
    assert [row["score"] for row in rows[:5]] == pytest.approx(engine.score(paths).score, abs=1e-7)


def test_ray_logs_a_summary_and_rejects_resuming_with_other_settings(engine_flags, tmp_path):
    (path,) = write_images(tmp_path / "in", 1)
    shard = write_shard(tmp_path / "a.tar", {"a.png": path.read_bytes(), "a.txt": b"a caption"})
    options = "--ray", "-o", tmp_path / "out", "--resume", "--no-verdict", *engine_flags
    first = subprocess.run(
        create_cli_command("score", shard, path, *options), capture_output=True, text=True
    )
    assert first.returncode == 0
    assert "skipped 1 other files: 1 .txt" in first.stderr
    command = create_cli_command("score", path, *options, "--method", "aeroblade")
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1
    assert "error: Ray failed: cannot resume: it was written with other settings" in second.stderr


def test_gpu_workers_scaled_to_zero_are_requested(engine, engine_flags, tmp_path):
    """The script acts as the autoscaler: it publishes a GPU node group, and starts that node once
    an actor asks for a GPU. The engine itself runs on the CPU."""
    code = """
import sys, threading, ray
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import ClusterConfig, GetClusterResourceStateReply
from hfi.apps import cli
from hfi.apps.cluster import driver
from hfi.apps.cluster.local_cluster import isolate_local_cluster
from tests.support.processes import wait_until

node_options = dict(node_ip_address="127.0.0.1", include_dashboard=False)
nodes = Cluster(shutdown_at_exit=False)  # its signal handlers would need the main thread
with isolate_local_cluster():
    nodes.add_node(num_cpus=1, **node_options)
gcs = ray._raylet.GcsClient(address=nodes.address)
config = ClusterConfig(node_group_configs=[dict(resources=dict(CPU=1, GPU=1), max_count=2)])
gcs.report_cluster_config(config.SerializeToString())

def is_gpu_requested():
    reply = GetClusterResourceStateReply.FromString(gcs.get_cluster_resource_state())
    requests = reply.cluster_resource_state.pending_resource_requests
    return any("GPU" in pending.request.resources_bundle for pending in requests)

def scale_up():
    wait_until(is_gpu_requested)
    print("adding a GPU node", flush=True)
    nodes.add_node(num_cpus=1, num_gpus=1, wait=False, **node_options)
    threading.Event().wait()  # a raylet exits with the thread that started it

threading.Thread(target=scale_up, daemon=True).start()
get_placement = driver.get_placement
driver.get_placement = lambda device: get_placement("auto")
try:
    sys.exit(cli.main([*sys.argv[1:], "--ray", nodes.address]))
finally:
    nodes.shutdown()
"""
    paths, output = write_images(tmp_path / "in", 2), tmp_path / "out"
    arguments = "score", *paths, "-o", output, "--no-verdict", *engine_flags
    assert "adding a GPU node" in run_python(code, *arguments, cwd=ROOT, timeout=240)
    scores = dataset.dataset(output).to_table().sort_by("path")["score"].to_pylist()
    assert scores == pytest.approx(engine.score(paths).score, abs=1e-7)
