import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hfi import ModelError
from hfi.models.autoencoder import prepare_autoencoder
from hfi.models.networks import Network
from hfi.models.perceptual import load_metric_weights
from hfi.models.registry import resolve_sources
from hfi.models.seeded import save_seeded_autoencoder
from hfi.models.stage import deserialize_stage, serialize_stage
from tests.support.models import TINY_ARCHITECTURE


def prepare_from_path(path):
    return prepare_autoencoder(resolve_sources(path)[0])


def test_stage_serialization_round_trips(tiny_model_paths):
    stage = prepare_from_path(tiny_model_paths[0]).decoder
    assert isinstance(stage, Network)
    assert deserialize_stage(*serialize_stage(stage)).name == stage.name


def convert_to_ldm_name(name):
    """Convert a diffusers weight name of TINY_ARCHITECTURE to the original LDM name."""
    name = re.sub(r"up_blocks\.(\d)", lambda match: f"up.{3 - int(match[1])}", name)
    name = re.sub(r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}", name)
    for new, old in {
        "down_blocks": "down",
        "resnets": "block",
        "downsamplers.0": "downsample",
        "upsamplers.0": "upsample",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "mid_block.attentions.0": "mid.attn_1",
        "group_norm": "norm",
        "to_out.0": "proj_out",
        "to_": "",
    }.items():
        name = name.replace(new, old)
    return name


def convert_to_legacy_attention_name(name):
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        name = name.replace(new, old)
    return name


@pytest.mark.parametrize("naming", ["diffusers", "old attention", "ldm", "whole pipeline"])
def test_single_file_loads_same_weights_as_directory(tiny_model_paths, tmp_path, naming):
    tensors = load_file(f"{tiny_model_paths[0]}/diffusion_pytorch_model.safetensors")
    if naming == "old attention":
        tensors = {convert_to_legacy_attention_name(name): t for name, t in tensors.items()}
    elif naming != "diffusers":
        prefix = "first_stage_model." * (naming == "whole pipeline")
        tensors = {
            prefix + convert_to_ldm_name(name): t[..., None, None] if t.ndim == 2 else t
            for name, t in tensors.items()
        }
        tensors["model.diffusion_model.out.weight"] = torch.zeros(1)
    save_file(tensors, tmp_path / "vae.safetensors")
    from_file, from_directory = (
        prepare_from_path(tmp_path / "vae.safetensors"),
        prepare_from_path(tiny_model_paths[0]),
    )
    assert (from_file.weights_hash, from_file.decoder.name) == (
        from_directory.weights_hash,
        from_directory.decoder.name,
    )


def test_loading_finds_autoencoder_in_pipeline_directory(tiny_model_paths, tmp_path):
    save_seeded_autoencoder(TINY_ARCHITECTURE, tmp_path / "vae")
    assert (
        prepare_from_path(tmp_path).weights_hash
        == prepare_from_path(tiny_model_paths[0]).weights_hash
    )


def test_loading_rejects_missing_weight(tmp_path):
    file = (
        save_seeded_autoencoder(TINY_ARCHITECTURE, tmp_path) / "diffusion_pytorch_model.safetensors"
    )
    tensors = {name: t.clone() for name, t in load_file(file).items()}
    del tensors["decoder.conv_out.bias"]
    save_file(tensors, file)
    for source in (tmp_path, file):
        with pytest.raises(ModelError, match=r"lacks 1 weights, such as decoder\.conv_out\.bias"):
            prepare_from_path(source)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_runs_no_checkpoint_code(tmp_path):
    marker, file = tmp_path / "ran", tmp_path / "diffusion_pytorch_model.bin"
    torch.save({"weight": Payload(marker)}, file)
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    for name in ("AutoencoderKL", "custom.Autoencoder", "DiffusionPipeline"):
        (tmp_path / "config.json").write_text(json.dumps(TINY_ARCHITECTURE | {"_class_name": name}))
        with pytest.raises(ModelError):
            prepare_from_path(tmp_path)
    with pytest.raises(ModelError, match=r"can contain code.*convert it"):
        prepare_from_path(file)
    assert not marker.exists()


def test_load_metric_weights_rejects_modified_file(tmp_path, monkeypatch):
    assert load_metric_weights("lpips")["lin1.model.1.weight"].shape == (1, 128, 1, 1)
    assert load_metric_weights("DISTS-pytorch")["alpha"].shape == (1, 1475, 1, 1)
    marker, file = tmp_path / "ran", tmp_path / "lpips/weights/v0.1/vgg.pth"
    file.parent.mkdir(parents=True)
    torch.save({"weight": Payload(marker)}, file)
    (tmp_path / "lpips-0.1.4.dist-info").mkdir()
    (tmp_path / "lpips-0.1.4.dist-info/METADATA").write_text("Name: lpips")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModelError, match="not the published file"):
        load_metric_weights("lpips")
    assert not marker.exists()


def load_with_ldm_names(directory):
    tensors = load_file(f"{directory}/diffusion_pytorch_model.safetensors")
    return {
        convert_to_ldm_name(name): t[..., None, None] if t.ndim == 2 else t
        for name, t in tensors.items()
    }


def test_loading_rejects_unexpected_tensors(tiny_model_paths, tmp_path):
    tensors, file = load_with_ldm_names(tiny_model_paths[0]), tmp_path / "ae.safetensors"
    nested = {
        re.sub("^quant", "encoder.quant", re.sub("^post_", "decoder.post_", n)): t
        for n, t in tensors.items()
    }
    save_file(nested | {"loss.logvar": torch.zeros(1)}, file)
    assert (
        prepare_from_path(file).weights_hash == prepare_from_path(tiny_model_paths[0]).weights_hash
    )
    for unexpected_key in (
        "encoder.extra.weight",
        "latent_proj.weight",
        "decoder.up.0.attn.0.q.weight",
    ):
        save_file(tensors | {unexpected_key: torch.zeros(4, 4, 1, 1)}, file)
        with pytest.raises(ModelError, match="are not in the architecture"):
            prepare_from_path(file)


@pytest.mark.slow
def test_loading_accepts_blob_symlink_ckpt_and_variant(tiny_model_paths, tmp_path):
    expected = prepare_from_path(tiny_model_paths[0]).weights_hash
    weights = "diffusion_pytorch_model.safetensors"
    blob = shutil.copy(f"{tiny_model_paths[0]}/{weights}", tmp_path / "0a1b2c")
    (tmp_path / "link.safetensors").symlink_to(blob)
    torch.save(
        {"state_dict": load_with_ldm_names(tiny_model_paths[0]), "epoch": 3}, tmp_path / "vae.ckpt"
    )
    variant = shutil.copytree(tiny_model_paths[0], tmp_path / "pipeline/vae")
    (variant / weights).rename(variant / "diffusion_pytorch_model.fp16.safetensors")
    for name in ("0a1b2c", "link.safetensors", "vae.ckpt", "pipeline"):
        assert prepare_from_path(tmp_path / name).weights_hash == expected, name
