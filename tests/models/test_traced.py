"""The traced architectures against diffusers, on seeded weights: no published checkpoint runs."""

import pytest
import torch

from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP32
from hfi.export.graphs import get_or_export_graph
from hfi.kernels.ops import Ops
from hfi.models.footprint import compute_max_tensor_elements
from hfi.models.registry import REGISTRY, resolve_sources
from hfi.models.seeded import create_seeded_autoencoder, save_seeded_autoencoder
from hfi.models.storage import load_autoencoder
from hfi.models.traced import Traced
from tests.models.architectures import NARROW_ARCHITECTURES
from tests.support.images import convert_to_unit_tensor, create_image
from tests.support.models import compute_relative_error

IMAGE = 2 * convert_to_unit_tensor(create_image(64)) - 1
IMAGES = torch.cat([IMAGE, -IMAGE.flip(-1)])
GRIDS = {"qwen": 8, "qwen21": 16, "wan": 8, "wan22": 16, "sana": 32, "taesd": 8, "taef1": 8}


def run_diffusers(name, model, images):
    """Return the latent and the reconstruction, with the calls of the model's own pipeline."""
    if name.startswith(("sana", "tae")):
        latent = model.encode(images, return_dict=False)[0]
        return latent, model.decode(latent).sample
    if name == "qwen21":
        images = torch.cat([images, torch.ones_like(images[:, :1])], 1)
    latent = model.encode(images.unsqueeze(2)).latent_dist.mode()
    return latent[:, :, 0], model.decode(latent).sample[:, :3, 0]


def run_stages(stages, images):
    ops = Ops()
    (latent,) = stages[0].pack_weights(ops)(ops, images)
    return latent, stages[1].pack_weights(ops)(ops, latent)[0]


def assert_outputs_match(outputs, expected_outputs):
    for output, expected in zip(outputs, expected_outputs, strict=True):
        assert compute_relative_error(output, expected) < 1e-5


def store_narrow_autoencoder(name, directory):
    path = save_seeded_autoencoder(NARROW_ARCHITECTURES[name], directory / "model")
    store = ArtifactStore(directory / "artifacts")
    return store, load_autoencoder(store, resolve_sources(path)[0])


@pytest.mark.parametrize(
    "name",
    [n if n == "qwen21" else pytest.param(n, marks=pytest.mark.slow) for n in NARROW_ARCHITECTURES],
)
def test_stored_stages_match_diffusers(name, tmp_path):
    _, autoencoder = store_narrow_autoencoder(name, tmp_path)
    model = create_seeded_autoencoder(NARROW_ARCHITECTURES[name])
    assert_outputs_match(run_stages(autoencoder.stages, IMAGES), run_diffusers(name, model, IMAGES))
    assert autoencoder.grid == GRIDS[name]
    sides = [side for size in REGISTRY[name].generated_sizes for side in size]
    assert all(side % autoencoder.grid == 0 for side in sides)


@pytest.mark.slow
@pytest.mark.parametrize("name", GRIDS)
def test_full_size_architecture_matches_diffusers(name):
    model = create_seeded_autoencoder(REGISTRY[name].architecture)
    image = IMAGE[..., : 2 * GRIDS[name], : 2 * GRIDS[name]]
    latent, reconstruction = run_diffusers(name, model, image)
    assert latent.shape[2:] == (2, 2)
    stages = Traced.split_autoencoder(model, latent.shape[1], GRIDS[name])
    del model
    assert_outputs_match(run_stages(stages, image), (latent, reconstruction))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "wan", "wan22"])
def test_image_is_reconstructed_as_first_frame_of_video(name):
    model = create_seeded_autoencoder(NARROW_ARCHITECTURES[name])
    video = torch.stack([IMAGES.roll(5 * index, -1) for index in range(5)], 2)
    latent = model.encode(video).latent_dist.mode()
    expected_outputs = latent[:, :, 0], model.decode(latent).sample[:, :, 0]
    stages = Traced.split_autoencoder(model, latent.shape[1], GRIDS[name])
    assert_outputs_match(run_stages(stages, IMAGES), expected_outputs)


def test_packed_stage_holds_only_weights_that_run():
    model = create_seeded_autoencoder(NARROW_ARCHITECTURES["wan"])
    _, decoder = Traced.split_autoencoder(model, 16, 8)
    packed_model = decoder.pack_weights(Ops()).model
    assert packed_model.encoder.conv_in.weight.numel() == 0
    assert torch.equal(packed_model.decoder.conv_in.weight, model.decoder.conv_in.weight[:, :, 2:])
    assert dict(decoder.weights)["decoder.conv_in.weight"].shape[2] == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "qwen21", "wan22", "sana"])
def test_exported_graphs_match_diffusers(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    store, autoencoder = store_narrow_autoencoder(name, tmp_path)
    outputs = [IMAGES.numpy()]
    for stage in autoencoder.stages:
        assert compute_max_tensor_elements(stage, 64) >= IMAGE.numel()  # sets a GPU's batch size
        session = onnxruntime.InferenceSession(get_or_export_graph(store, stage, 64, FP32))
        outputs += session.run(None, {session.get_inputs()[0].name: outputs[-1]})
    model = create_seeded_autoencoder(NARROW_ARCHITECTURES[name])
    assert_outputs_match(outputs[1:], run_diffusers(name, model, IMAGES))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_side"), [("taesd", 192), ("wan22", 384), ("sana", 768)])
def test_verdict_needs_documented_image_size(make_engine, tmp_path, name, min_side):
    path = save_seeded_autoencoder(NARROW_ARCHITECTURES[name], tmp_path)
    image = create_image(min_side)
    too_small, large_enough = make_engine(ae=path, verdict=True).score([image[1:], image])
    assert too_small.verdict == "inconclusive"
    assert f"{min_side} px" in too_small.reason
    assert large_enough.verdict == "not_detected"
