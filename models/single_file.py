"""Reads an autoencoder from a single file, which has no configuration and its own tensor names."""

import pickle
import re
from pathlib import Path

import torch
from diffusers.loaders.single_file_utils import (
    convert_autoencoder_dc_checkpoint_to_diffusers,
    convert_ldm_vae_checkpoint,
    convert_wan_vae_to_diffusers,
)
from safetensors import safe_open
from torch import Tensor

from hfi.common.errors import ModelError
from hfi.models.architectures import SD, Architecture
from hfi.models.registry import REGISTRY, is_safetensors, resolve_sources
from hfi.models.traced import get_model_class

# The weight of the decoder's first convolution, in each naming scheme.
_WAN_KEY, _DC_AE_KEY = "decoder.conv1.weight", "decoder.project_in.conv.weight"
_DECODER_INPUT_KEYS = ("decoder.conv_in.weight", _WAN_KEY, _DC_AE_KEY, "decoder.layers.0.weight")
_LEGACY_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_UNKNOWN_ARCHITECTURE_MESSAGE = (
    "the file's tensors are not the encoder and the decoder of a known architecture. Pass the "
    f"autoencoder's name ({', '.join(REGISTRY)}), its Hub id, or its diffusers directory, with "
    "config.json"
)


def read_autoencoder_tensors(path: Path) -> dict[str, Tensor]:
    """Return the autoencoder's tensors, under diffusers' names if their naming scheme is known."""
    tensors = _read_tensors(path)
    try:
        if "encoder.mid.block_1.conv1.weight" in tensors:
            tensors = _convert_ldm_names(tensors)
        elif _WAN_KEY in tensors:
            tensors = convert_wan_vae_to_diffusers(tensors)
        elif _DC_AE_KEY in tensors:
            tensors = convert_autoencoder_dc_checkpoint_to_diffusers(tensors)
    except KeyError as error:
        raise ModelError(f"{error} is missing, so {_UNKNOWN_ARCHITECTURE_MESSAGE}") from error
    legacy_pattern = re.compile(rf"(?<=attentions\.\d\.)({'|'.join(_LEGACY_ATTENTION_NAMES)})")
    return {
        legacy_pattern.sub(lambda m: _LEGACY_ATTENTION_NAMES[m[0]], name): t
        for name, t in tensors.items()
    }


def infer_config(tensors: dict[str, Tensor]) -> Architecture:
    """Infer a diffusers configuration from the names and shapes of the weights."""
    config = _infer_kl_config(tensors) or _find_registered_architecture(tensors)
    if config is None:
        raise ModelError(_UNKNOWN_ARCHITECTURE_MESSAGE)
    return config


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Read the autoencoder's tensors, which a full pipeline checkpoint stores under a prefix."""

    def strip_prefix(names: list[str]) -> dict[str, str]:
        prefixes = (
            name.removesuffix(key)
            for key in _DECODER_INPUT_KEYS
            for name in sorted(names, key=len)
            if name.endswith(key)
        )
        prefix = next(prefixes, "")
        return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}

    if is_safetensors(path):
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(name) for key, name in strip_prefix(file.keys()).items()}
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise ModelError(
            f"{path.name} is neither safetensors nor a tensor-only checkpoint from torch 1.6 or "
            "later, and other formats can contain code. If you trust it, convert it: "
            'safetensors.torch.save_file(torch.load(FILE, weights_only=False)["state_dict"], '
            '"vae.safetensors")'
        ) from None
    checkpoint = checkpoint.get("state_dict", checkpoint)
    names = [name for name, value in checkpoint.items() if isinstance(value, Tensor)]
    return {key: checkpoint[name] for key, name in strip_prefix(names).items()}


def _convert_ldm_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Map LDM names to diffusers names. Tensors that the converter drops keep their old names."""
    # FLUX.2 nests the quantization convolutions inside the encoder and the decoder.
    nested_prefix = re.compile(r"^(?:encoder|decoder)\.(?=(?:post_)?quant_conv\.)")
    tensors = {nested_prefix.sub("", name): tensor for name, tensor in tensors.items()}
    block_types = [None] * _count_indices(tensors, r"encoder\.down\.(\d+)")
    config = {"down_block_types": block_types, "up_block_types": block_types}
    # The converter only renames and slices, so each output's value is its input's index.
    index_tensors = {
        name: torch.full((1,) * tensor.ndim, i) for i, (name, tensor) in enumerate(tensors.items())
    }
    used_indices = {
        int(index) for index in convert_ldm_vae_checkpoint(index_tensors, config).values()
    }
    dropped = {
        name: tensor for i, (name, tensor) in enumerate(tensors.items()) if i not in used_indices
    }
    return dict(convert_ldm_vae_checkpoint(tensors, config)) | dropped


def _infer_kl_config(tensors: dict[str, Tensor]) -> Architecture | None:
    """Return None if the tensors are not an AutoencoderKL's."""
    level_count = _count_indices(tensors, r"encoder\.down_blocks\.(\d+)")
    level_keys = [f"encoder.down_blocks.{i}.resnets.0.conv1.weight" for i in range(level_count)]
    required_keys = {*level_keys, "encoder.conv_norm_out.weight", "decoder.conv_in.weight"}
    if not level_keys or required_keys - tensors.keys() or "quantize.embedding.weight" in tensors:
        return None
    return SD | {
        "block_out_channels": [len(tensors[key]) for key in level_keys],
        "down_block_types": ["DownEncoderBlock2D"] * level_count,
        "up_block_types": ["UpDecoderBlock2D"] * level_count,
        "layers_per_block": _count_indices(tensors, r"encoder\.down_blocks\.0\.resnets\.(\d+)"),
        "latent_channels": tensors["decoder.conv_in.weight"].shape[1],
        "use_quant_conv": any(name.startswith("quant_conv.") for name in tensors),
        "use_post_quant_conv": any(name.startswith("post_quant_conv.") for name in tensors),
        "mid_block_add_attention": any(".mid_block.attentions." in name for name in tensors),
    }


def _find_registered_architecture(tensors: dict[str, Tensor]) -> Architecture | None:
    """Return the first architecture with exactly these tensor names and shapes.

    Qwen-Image's and Wan 2.1's have the same tensors, and compute the same function of them.
    """
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    for source in resolve_sources("modern"):
        try:
            model_class = get_model_class(source.architecture["_class_name"])
        except ModelError:  # the class is newer than the installed diffusers
            continue
        with torch.device("meta"):
            model = model_class.from_config(source.architecture)
        if shapes == {name: tensor.shape for name, tensor in model.state_dict().items()}:
            return source.architecture
    return None


def _count_indices(tensors: dict[str, Tensor], pattern: str) -> int:
    return len({match[1] for name in tensors if (match := re.match(pattern, name))})
