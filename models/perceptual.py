"""The distances between an image and its reconstruction, all on VGG16's activations."""

import hashlib
import io
import math
from dataclasses import dataclass, replace
from importlib.metadata import distribution

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from hfi.common.errors import ModelError
from hfi.kernels.layers import Activation, Conv
from hfi.kernels.ops import Ops, compute_normalized_difference
from hfi.models.stage import Shape, Stage, register_node

VERDICT_DISTANCE = "discriminant"
# Each distance's VGG levels, counted from 1. Level 0 is the image itself.
DISTANCES = {f"lpips{k}": (k,) for k in range(1, 6)} | {
    "lpips": (1, 2, 3, 4, 5),
    "dists": (0, 1, 2, 3, 4, 5),
    VERDICT_DISTANCE: (1,),
}
# Channel of relu1_2 -> its exponent, as `benchmarks/accuracy/fit_distance.py` prints them.
DISCRIMINANT_WEIGHTS = {
    1: 0.0356, 2: 0.1514, 4: 0.1284, 5: 0.0094, 7: -0.0311, 8: 0.0911, 10: 0.0415, 11: 0.0691,
    14: -0.0219, 16: 0.0902, 18: 0.0455, 22: 0.0678, 24: 0.0215, 32: -0.0161, 34: 0.2158,
    35: 0.0185, 36: -0.0002, 39: -0.0807, 42: 0.0877, 44: 0.006, 45: 0.1453, 47: 0.0877,
    48: 0.2158, 49: 0.1097, 50: 0.1305, 53: -0.0542, 54: 0.0708, 57: 0.106, 59: -0.0345,
    60: -0.0083, 62: 0.0005, 63: -0.0152,
}  # fmt: skip
_CHANNEL_ERROR_EPSILON = 1e-4  # an inactive channel has no error. A typical one has 0.05
VGG_CONVS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # torchvision's indices
VGG_CHANNELS = (3, 64, 128, 256, 512, 512)
_VGG_REPO, _VGG_REVISION = "timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
_METRIC_WEIGHT_FILES = {  # package -> (file name, SHA-256)
    "lpips": (
        "lpips/weights/v0.1/vgg.pth",
        "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
    ),
    "DISTS-pytorch": (
        "DISTS_pytorch/weights.pt",
        "f5e65c96230b7f6ca995691647d482237e4cab8a50c5c4a5784f219ef0748218",
    ),
}


@register_node("Features")
@dataclass(frozen=True, eq=False)
class Features(Stage):
    """An image -> VGG's activations at the `kept` levels. The image is clamped to [-1, 1]."""

    mean: Tensor  # (3, 1, 1), on the scale of [-1, 1]
    deviation: Tensor
    levels: tuple[tuple[Conv, ...], ...]
    kept: tuple[int, ...]
    l2_pooling: bool  # DISTS uses it instead of max pooling

    @property
    def role(self) -> str:
        return "features"

    def get_input_shapes(self, size: int) -> dict[str, Shape]:
        return {"image": (3, size, size)}

    def get_output_names(self) -> list[str]:
        return [f"features{level}" for level in self.kept]

    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        image = inputs[0].float().clamp(-1, 1)
        outputs = [((image + 1) / 2).to(ops.dtype)] if 0 in self.kept else []
        x = ((image - self.mean) / self.deviation).to(ops.dtype)
        for level, convs in enumerate(self.levels, 1):
            if level > 1:
                x = _apply_l2_pool(x) if self.l2_pooling else ops.apply_max_pool(x)
            for conv in convs:
                x = ops.apply_conv(Activation(x), conv).values
            if level in self.kept:
                outputs.append(x)
        return tuple(outputs)


def _apply_l2_pool(x: Tensor) -> Tensor:
    squares = F.pad(x.float() * x.float(), (1, 1, 1, 1))  # in FP32: they overflow FP16
    rows = squares[:, :, :-2:2] + 2 * squares[:, :, 1:-1:2] + squares[:, :, 2::2]
    window_sums = rows[..., :-2:2] + 2 * rows[..., 1:-1:2] + rows[..., 2::2]
    return (window_sums / 16 + 1e-12).sqrt().to(x.dtype)


@dataclass(frozen=True, eq=False)
class Distance(Stage):
    """The features of the originals, then those of the reconstructions -> FP32 (N,)."""

    levels: tuple[int, ...]
    weights: tuple[Tensor, ...]  # for each level, (..., C)

    @property
    def role(self) -> str:
        return "distance"

    def get_feature_size(self, size: int, level: int) -> int:
        return size >> max(level - 1, 0)

    def get_input_shapes(self, size: int) -> dict[str, Shape]:
        return {
            f"{image}{level}": (
                VGG_CHANNELS[level],
                self.get_feature_size(size, level),
                self.get_feature_size(size, level),
            )
            for image in ("original", "rebuilt")
            for level in self.levels
        }

    def get_output_names(self) -> list[str]:
        return ["distance"]

    def pair_features(self, inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor, Tensor]]:
        level_count = len(self.levels)
        return list(zip(inputs[:level_count], inputs[level_count:], self.weights, strict=True))


@register_node("Lpips")
@dataclass(frozen=True, eq=False)
class Lpips(Distance):
    def compute_maps(self, ops: Ops, *inputs: Tensor) -> list[Tensor]:
        """Return each level's per-pixel distance, (N, h, w)."""
        return [ops.compute_lpips(*pair) for pair in self.pair_features(inputs)]

    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (torch.stack([m.mean((1, 2)) for m in self.compute_maps(ops, *inputs)]).sum(0),)


@register_node("Dists")
@dataclass(frozen=True, eq=False)
class Dists(Distance):
    def get_feature_size(self, size: int, level: int) -> int:
        return math.ceil(size / (1 << max(level - 1, 0)))  # its pooling rounds up

    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        # 1 - (2ab + c) / (a^2 + b^2 + c) is written as (a - b)^2 / (...), which does not cancel.
        terms = []
        for a, b, (texture_weight, structure_weight) in self.pair_features(inputs):
            a, b = a.float(), b.float()
            a_mean, b_mean = _compute_spatial_mean(a), _compute_spatial_mean(b)
            a, b = a - a_mean, b - b_mean
            texture = (a_mean - b_mean) ** 2 / (a_mean**2 + b_mean**2 + 1e-6)
            structure = _compute_spatial_mean((a - b) ** 2) / (
                _compute_spatial_mean(a * a) + _compute_spatial_mean(b * b) + 1e-6
            )
            weighted_terms = (
                texture.flatten(1) * texture_weight + structure.flatten(1) * structure_weight
            )
            terms.append(weighted_terms.sum(1))
        return (torch.stack(terms).sum(0),)


@register_node("Discriminant")
@dataclass(frozen=True, eq=False)
class Discriminant(Distance):
    """The product of the channels' mean absolute errors, each to the power of its weight.

    The log of a ratio of two such distances is a linear discriminant of the channels' log ratios.
    """

    def compute_log_errors(self, *inputs: Tensor) -> Tensor:
        """Return FP32 (N, C): the log of each channel's mean absolute error."""
        errors = compute_normalized_difference(*inputs).abs().mean((2, 3))
        return (errors + _CHANNEL_ERROR_EPSILON).log()

    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        return ((self.compute_log_errors(*inputs) * self.weights[0]).sum(1).exp(),)


def _compute_spatial_mean(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def download_vgg() -> dict[str, Tensor]:
    """Download the convolutions of torchvision's ImageNet VGG16, which all distances use."""
    from hfi.models.hub import download_file  # huggingface_hub is not in the base install

    _, path = download_file(_VGG_REPO, ["model.safetensors"], _VGG_REVISION)
    with safe_open(path, "pt") as file:
        names = [
            f"features.{i}.{p}"
            for indices in VGG_CONVS
            for i in indices
            for p in ("weight", "bias")
        ]
        return {name: file.get_tensor(name) for name in names}


def build_distance(name: str, vgg: dict[str, Tensor]) -> tuple[Features, Distance]:
    output_levels = DISTANCES[name]
    levels = tuple(
        tuple(
            Conv(vgg[f"features.{i}.weight"], vgg[f"features.{i}.bias"], relu=True) for i in indices
        )
        for indices in VGG_CONVS[: max(output_levels)]
    )
    mean, std = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]])
    features = Features(
        mean.view(3, 1, 1).clone(),
        std.view(3, 1, 1).clone(),
        levels,
        output_levels,
        name == "dists",
    )
    if name == VERDICT_DISTANCE:
        return build_discriminant(features)
    if name == "dists":
        metric_weights = load_metric_weights("DISTS-pytorch")
        alpha_beta = torch.stack(
            [metric_weights["alpha"].data.flatten(), metric_weights["beta"].data.flatten()]
        )
        weights = (alpha_beta / alpha_beta.sum()).split(list(VGG_CHANNELS), 1)
        return features, Dists(output_levels, tuple(w.clone() for w in weights))
    metric_weights = load_metric_weights("lpips")
    return features, Lpips(
        output_levels,
        tuple(metric_weights[f"lin{k - 1}.model.1.weight"].flatten() for k in output_levels),
    )


def build_discriminant(features: Features) -> tuple[Features, Discriminant]:
    """Build the verdict's distance from the first VGG level of an LPIPS distance's `features`."""
    weights = [DISCRIMINANT_WEIGHTS.get(channel, 0) for channel in range(VGG_CHANNELS[1])]
    return (
        replace(features, levels=features.levels[:1], kept=(1,)),
        Discriminant((1,), (torch.tensor(weights, dtype=torch.float32, device="cpu"),)),
    )


def load_metric_weights(package: str) -> dict[str, Tensor]:
    """Read a distance's learned weights from `package`, without its import, which takes seconds."""
    file_name, expected_sha256 = _METRIC_WEIGHT_FILES[package]
    content = distribution(package).locate_file(file_name).read_bytes()
    if (actual_sha256 := hashlib.sha256(content).hexdigest()) != expected_sha256:
        raise ModelError(
            f"{file_name} is not the published file: expected SHA-256 {expected_sha256}, "
            f"got {actual_sha256}. Reinstall {package}"
        )
    # torch reads a format from before 1.6 only as a full pickle, which could run code. These
    # exact bytes contain none.
    return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False))
