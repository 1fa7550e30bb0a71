"""Random weights of any architecture, for tests and for benchmarks without a network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hfi.models.perceptual import VGG_CHANNELS, VGG_CONVS
from hfi.models.traced import get_model_class


@torch.no_grad()
def create_seeded_autoencoder(config: Mapping[str, Any], seed: int = 0) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = get_model_class(config["_class_name"]).from_config(dict(config))
        for module in model.modules():
            if isinstance(module, nn.GroupNorm):  # the default, an identity, would mask bugs
                module.weight.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.2)
            elif "RMS" in type(module).__name__:
                for parameter in module.parameters():
                    parameter.add_(torch.rand_like(parameter) - 0.5)
    return model.eval().requires_grad_(False)


def save_seeded_autoencoder(config: Mapping[str, Any], directory: Path, seed: int = 0) -> Path:
    create_seeded_autoencoder(config, seed).save_pretrained(directory)
    return directory


def create_seeded_vgg() -> dict[str, Tensor]:
    generator, tensors, in_channels = torch.Generator().manual_seed(0), {}, 3
    for indices, out_channels in zip(VGG_CONVS, VGG_CHANNELS[1:], strict=True):
        for i in indices:
            weight = torch.randn(out_channels, in_channels, 3, 3, generator=generator)
            tensors[f"features.{i}.weight"] = weight * (2 / 9 / in_channels) ** 0.5
            tensors[f"features.{i}.bias"] = 0.1 * torch.randn(out_channels, generator=generator)
            in_channels = out_channels
    return tensors
