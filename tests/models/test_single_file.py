"""Single files of the traced architectures, on seeded weights: no published file is read."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from hfi import ModelError
from hfi.models.loading import load_diffusers_model
from hfi.models.registry import REGISTRY, resolve_sources
from hfi.models.seeded import create_seeded_autoencoder
from hfi.models.traced import decode_latent, encode_image
from tests.models.architectures import NARROW_ARCHITECTURES
from tests.models.test_loading import load_with_ldm_names
from tests.support.images import convert_to_unit_tensor, create_image

IMAGE = 2 * convert_to_unit_tensor(create_image(32)) - 1
ERROR_PATTERN = r"Pass the autoencoder's name \(.*wan22.*taesd.*\), its Hub id, or its diffusers"


@pytest.fixture(autouse=True)
def register_narrow_architectures(monkeypatch):
    for name, architecture in NARROW_ARCHITECTURES.items():
        monkeypatch.setitem(REGISTRY, name, replace(REGISTRY[name], architecture=architecture))


@pytest.fixture
def load_tensors(tmp_path):
    def save_and_load(tensors):
        save_file({name: t.contiguous() for name, t in tensors.items()}, tmp_path / "vae.sft")
        return load_diffusers_model(resolve_sources(tmp_path / "vae.sft")[0])

    return save_and_load


def rename_tensors(tensors, replacements):
    for pattern, replacement in replacements.items():
        tensors = {re.sub(pattern, replacement, name): t for name, t in tensors.items()}
    return tensors


def convert_to_wan_names(tensors):
    replacements = {
        r"^quant_conv": "conv1",
        r"^post_quant_conv": "conv2",
        r"down_blocks": "downsamples",
        r"up_blocks\.(\d)\.resnets\.(\d)": lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"upsamples.{4 * int(m[1]) + 3}",
        r"mid_block\.resnets\.(\d)": lambda m: f"middle.{2 * int(m[1])}",
        r"mid_block\.attentions\.0": "middle.1",
        r"\.norm1": ".residual.0",
        r"\.conv1": ".residual.2",
        r"\.norm2": ".residual.3",
        r"\.conv2": ".residual.6",
        r"conv_shortcut": "shortcut",
        r"conv_in": "conv1",
        r"norm_out": "head.0",
        r"conv_out": "head.2",
    }
    return rename_tensors(tensors, replacements)


def convert_to_dc_ae_names(tensors):
    for name in [name for name in tensors if name.endswith("to_q.weight")]:
        prefix = name.removesuffix("to_q.weight")
        qkv = torch.cat([tensors.pop(f"{prefix}to_{letter}.weight") for letter in "qkv"])
        tensors[f"{prefix}qkv.conv.weight"] = qkv[..., None, None]
        tensors[f"{prefix}proj.conv.weight"] = tensors.pop(f"{prefix}to_out.weight")[
            ..., None, None
        ]
    replacements = {
        r"coder\.conv_in": "coder.project_in.conv",
        r"encoder\.conv_out": "encoder.project_out.main.op_list.0.conv",
        r"decoder\.norm_out": "decoder.project_out.op_list.0",
        r"decoder\.conv_out": "decoder.project_out.op_list.2.conv",
        r"(?:down|up)_blocks\.(\d)\.(\d)\.(conv\d?)\.": r"stages.\1.op_list.\2.main.\3.conv.",
        r"(?:down|up)_blocks\.(\d)\.(\d)\.norm": r"stages.\1.op_list.\2.main.conv2.norm",
        r"(?:down|up)_blocks\.(\d)": r"stages.\1.op_list",
        r"attn\.norm_out": "attn.proj.norm",
        r"attn": "context_module.main",
        r"to_qkv_multiscale\.0\.proj_in": "aggreg.0.0",
        r"to_qkv_multiscale\.0\.proj_out": "aggreg.0.1",
        r"conv_out\.conv_(\w+)": r"local_module.main.\1_conv.conv",
        r"conv_out\.norm": "local_module.main.point_conv.norm",
    }
    return rename_tensors(tensors, replacements)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "vae."])
@pytest.mark.parametrize(
    ("name", "convert_names"),
    [
        *((name, dict) for name in NARROW_ARCHITECTURES),
        ("wan", convert_to_wan_names),
        ("sana", convert_to_dc_ae_names),
    ],
)
def test_single_file_reconstructs_like_original_model(load_tensors, name, convert_names, prefix):
    model = create_seeded_autoencoder(NARROW_ARCHITECTURES[name])
    tensors = rename_tensors(convert_names(model.state_dict()), {"^": prefix})
    loaded_model = load_tensors(
        tensors | ({"transformer.weight": torch.zeros(1)} if prefix else {})
    )
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(
        *(decode_latent(each, encode_image(each, IMAGE)) for each in (loaded_model, model))
    )


def test_bfloat16_file_loads_in_float32(load_tensors):
    tensors = create_seeded_autoencoder(NARROW_ARCHITECTURES["qwen"]).state_dict()
    model = load_tensors(convert_to_wan_names({name: t.bfloat16() for name, t in tensors.items()}))
    expected = {name: t.bfloat16().float() for name, t in tensors.items()}
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW_ARCHITECTURES)
def test_incomplete_file_error_says_what_to_pass(load_tensors, name):
    model = create_seeded_autoencoder(NARROW_ARCHITECTURES[name])
    for tensors in (model.decoder.state_dict(), dict(list(model.state_dict().items())[1:])):
        with pytest.raises(ModelError, match=ERROR_PATTERN):
            load_tensors(tensors)


def test_unconvertible_file_error_says_what_to_pass(load_tensors, tiny_model_paths):
    wan22_tensors = create_seeded_autoencoder(NARROW_ARCHITECTURES["wan22"]).state_dict()
    ldm_tensors = load_with_ldm_names(tiny_model_paths[0])
    ldm_encoder = {name: t for name, t in ldm_tensors.items() if name.startswith("encoder.")}
    for tensors in (convert_to_wan_names(wan22_tensors), ldm_encoder):
        with pytest.raises(ModelError, match=ERROR_PATTERN):
            load_tensors(tensors)
