"""Downloads, by the real huggingface_hub client from a loopback server that imitates the Hub."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from hfi import ModelError
from hfi.models.autoencoder import prepare_autoencoder
from hfi.models.loading import load_diffusers_model
from hfi.models.perceptual import download_vgg
from hfi.models.registry import resolve_sources
from hfi.models.stage import compute_digest

COMMIT = "c" * 40
WEIGHTS = "diffusion_pytorch_model.safetensors"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        filename = self.path.partition("/resolve/")[2].partition("/")[2]
        path = self.server.repository / filename
        content = path.read_bytes() if path.is_file() else b""
        status = self.server.status_by_filename.get(filename, 200 if path.is_file() else 404)
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model_paths, tmp_path, monkeypatch):
    """Serves `hub.repository`, a pipeline with a `vae` subfolder, under any repository name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repository, server.status_by_filename = tmp_path / "repository", {}
        shutil.copytree(tiny_model_paths[0], server.repository / "vae")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client's retry backoff
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def load_weights_hash(reference):
    return compute_digest("", load_diffusers_model(resolve_sources(reference)[0]).state_dict())


def test_oversized_timeouts_are_bounded(hub, tiny_model_paths, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
    assert load_weights_hash("org/name") == load_weights_hash(tiny_model_paths[0])


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_http_error_names_repository_file_and_status(hub, status):
    hub.status_by_filename = {f"vae/{WEIGHTS}": status, "model.safetensors": status}
    with pytest.raises(ModelError, match=f"vae/{WEIGHTS} from org/name.*HTTP {status}"):
        prepare_autoencoder(resolve_sources("org/name")[0])
    with pytest.raises(ModelError, match=f"from timm/vgg16.*HTTP {status}"):
        download_vgg()


def test_download_error_names_missing_file(hub):
    (hub.repository / "vae" / WEIGHTS).unlink()
    with pytest.raises(ModelError, match=f"org/name.* has no vae/{WEIGHTS}"):
        load_weights_hash("org/name")


@pytest.mark.parametrize(
    "save_options", [{}, {"safe_serialization": False}, {"max_shard_size": "1MB"}], ids=str
)
def test_cached_repository_loads_offline(hub, tiny_model_paths, save_options, monkeypatch):
    shutil.rmtree(hub.repository)
    load_diffusers_model(resolve_sources(tiny_model_paths[0])[0]).save_pretrained(
        hub.repository / "vae", **save_options
    )
    expected = load_weights_hash(tiny_model_paths[0])
    assert load_weights_hash("org/name") == expected
    hub.status_by_filename = {"config.json": 503}
    assert load_weights_hash("org/name") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_weights_hash("org/name") == expected
    with pytest.raises(ModelError, match=r"org/uncached.*OfflineModeIsEnabled"):
        load_weights_hash("org/uncached")


@pytest.mark.parametrize("filename", [WEIGHTS, "diffusion_pytorch_model.bin"])
def test_loading_reports_git_lfs_pointer(tiny_model_paths, tmp_path, filename):
    shutil.copy(Path(tiny_model_paths[0], "config.json"), tmp_path)
    (tmp_path / filename).write_text(LFS_POINTER)
    for path in (tmp_path, tmp_path / filename):
        with pytest.raises(ModelError, match=f"{filename} is a Git LFS pointer"):
            prepare_autoencoder(resolve_sources(path)[0])


def test_unused_git_lfs_pointer_is_ignored(tiny_model_paths, tmp_path):
    directory = shutil.copytree(tiny_model_paths[0], tmp_path / "clone")
    (directory / "diffusion_pytorch_model.bin").write_text(LFS_POINTER)
    assert load_weights_hash(directory) == load_weights_hash(tiny_model_paths[0])
