"""TensorRT-RTX builds of the full-size architectures for an A100. TensorRT's may differ."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch

from hfi.backends.batch_policy import compute_max_batch_size, list_profile_batch_sizes
from hfi.benchmarks.latency.diffusers_baselines import DiffusersDistance
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16, FP32
from hfi.export.build_log import inspect_build
from hfi.export.graphs import get_or_export_graph
from hfi.models.convert import convert_autoencoder
from hfi.models.footprint import FootprintTracker, compute_max_tensor_elements
from hfi.models.perceptual import build_distance
from hfi.models.registry import NAMED_ENSEMBLES, REGISTRY
from hfi.models.seeded import create_seeded_autoencoder, create_seeded_vgg

pytestmark = pytest.mark.slow
MAX_ACTIVATION_BYTES = 10 * 2**30
# One name for each architecture.
ARCHITECTURE_NAMES = {
    str(REGISTRY[name].architecture): name for name in reversed(NAMED_ENSEMBLES["all"])
}.values()


def create_autoencoder_stages(name):
    config = REGISTRY[name].architecture
    return convert_autoencoder(create_seeded_autoencoder(config), config["latent_channels"], 8)


@pytest.fixture(scope="module")
def sd_decoder():
    return create_autoencoder_stages("sd2")[1]


@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_max_batch_size_limits_tensors_to_2_pow_30_elements(name):
    encoder, decoder = create_autoencoder_stages(name)
    stages = [encoder, decoder, *build_distance("lpips", create_seeded_vgg())]
    for stage, size in product(stages, (64, 128, 520, 1024)):
        assert (
            compute_max_batch_size(stage, size, FP16) * compute_max_tensor_elements(stage, size)
            <= 2**30
        )
    assert (
        compute_max_batch_size(decoder, 512, FP16)
        == 2 * compute_max_batch_size(decoder, 512, FP32)
        == 16
    )
    assert list_profile_batch_sizes(16) == [2, 16]


# The FLUX architectures differ from SD's only in their latent's channels.
@pytest.mark.parametrize("name", ["sd2", "kandinsky"])
def test_fp16_build_is_fused_and_within_memory_budget(name, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    for stage in create_autoencoder_stages(name):
        path = get_or_export_graph(ArtifactStore(tmp_path), stage, 512, FP16)
        build = inspect_build(
            path, stage.get_input_shapes(512), compute_max_batch_size(stage, 512, FP16)
        )
        layers = [layer for layer in build.layers if layer.inputs]
        conv_indices = [i for i, layer in enumerate(layers) if layer.is_convolution]
        assert len(conv_indices) > 20
        for i in conv_indices:
            assert {t.dtype for t in (*layers[i].inputs, *layers[i].outputs)} == {"Half"}
        assert max(t.element_count for layer in layers for t in layer.outputs) < 2**31
        assert build.activation_bytes < MAX_ACTIVATION_BYTES

        attention_count = sum("Exp" in layer.name for layer in layers)
        inner_layers = layers[conv_indices[0] : conv_indices[-1]]
        # An attention has one kernel that casts its input, and one that adds its residual. MoVQ's
        # modulation adds a copy before it, and comes between each norm and its SiLU.
        is_modulated = (name, stage.role) == ("kandinsky", "decoder")
        transpose_count = sum("Tran" in layer.name for layer in inner_layers)
        assert transpose_count <= (3 if is_modulated else 2) * attention_count
        if not is_modulated:
            norms = [layer.name for layer in layers if "Gnor" in layer.name]
            assert len(norms) > 20
            assert sum("Silu" not in norm for norm in norms) == attention_count


def test_fp16_build_of_discriminant_outputs_fp32(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    for stage in build_distance("discriminant", create_seeded_vgg()):
        path = get_or_export_graph(ArtifactStore(tmp_path), stage, 128, FP16)
        batch_size = compute_max_batch_size(stage, 128, FP16)
        build = inspect_build(path, stage.get_input_shapes(128), batch_size)
        assert build.activation_bytes < MAX_ACTIVATION_BYTES
    assert [tensor.dtype for tensor in build.layers[-1].outputs] == ["Float"]


def test_diffusers_baseline_fits_half_of_a100_memory():
    model = create_seeded_autoencoder(REGISTRY["sd2"].architecture)
    module = DiffusersDistance(model, create_seeded_vgg(), "lpips2", runs_all_levels=True).to(
        "meta"
    )
    with torch.no_grad(), FootprintTracker() as footprint:
        module(torch.empty(8, 3, 512, 512, device="meta"))
    assert 2e9 < footprint.peak_bytes < 20e9


@pytest.mark.parametrize(
    ("memory_mib", "expected"), [(4864, 4), (9856, 8), (15360, 8), (19968, 16), (81920, 16)]
)
def test_batch_size_follows_device_memory(memory_mib, expected, sd_decoder, monkeypatch):
    """The device's properties are a double."""
    properties = SimpleNamespace(total_memory=memory_mib * 2**20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert compute_max_batch_size(sd_decoder, 512, FP16, torch.device("cuda")) == expected


def test_decoder_for_the_smallest_mig_slice_fits_half_of_its_memory(
    sd_decoder, tmp_path, monkeypatch
):
    pytest.importorskip("tensorrt_rtx")
    path = get_or_export_graph(ArtifactStore(tmp_path), sd_decoder, 512, FP16)
    properties = SimpleNamespace(total_memory=4864 * 2**20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    batch_size = compute_max_batch_size(sd_decoder, 512, FP16, torch.device("cuda"))
    activation_bytes = inspect_build(
        path, sd_decoder.get_input_shapes(512), batch_size
    ).activation_bytes
    assert activation_bytes < properties.total_memory / 2
