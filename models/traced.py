"""Autoencoders with unsupported blocks, for which diffusers' code is run and traced."""

import inspect
import json
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from hfi.common.errors import ModelError
from hfi.common.extras import report_missing_extras
from hfi.kernels.ops import Ops
from hfi.models.networks import VaeStage
from hfi.models.stage import register_node
from hfi.models.torch_defaults import use_torch_defaults

_CAUSAL_CONV_CLASSES = ("QwenImageCausalConv3d", "WanCausalConv3d")


def get_model_class(name: str) -> Any:
    """Look up an autoencoder class in diffusers only: a checkpoint cannot supply its own code."""
    import diffusers

    model_class = getattr(diffusers, name, None)
    is_model = isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)
    if not (is_model and hasattr(model_class, "encode") and hasattr(model_class, "decode")):
        raise ModelError(f"{name!r} is not an autoencoder of diffusers {diffusers.__version__}")
    return model_class


def encode_image(model: Any, image: Tensor) -> Tensor:
    """Return the diffusers model's posterior mean, or its unquantized latent."""
    if _has_alpha_channel(model):
        image = nn.functional.pad(image, (0, 0, 0, 0, 0, 1), value=1.0)  # opaque
    output = model.encode(image[:, :, None] if _is_video_model(model) else image)[0]
    latent: Tensor = output if isinstance(output, Tensor) else output.mode()
    return latent.flatten(2, -2)


def decode_latent(model: Any, latent: Tensor) -> Tensor:
    options = {"force_not_quantize": True} if type(model).__name__ == "VQModel" else {}
    if _is_video_model(model):
        latent = latent[:, :, None]
    image: Tensor = model.decode(latent, **options)[0]
    return (image[:, :3] if _has_alpha_channel(model) else image).flatten(2, -2)


def _has_alpha_channel(model: nn.Module) -> bool:
    """By class, not by channel count: another model's fourth channel may be a depth map."""
    return type(model).__name__ == "AutoencoderKLQwenImage21"


def _is_video_model(model: nn.Module) -> bool:
    """Some image autoencoders, such as Qwen-Image's, take an image as a one-frame video."""
    # Qwen-Image 2.1's CausalConv3d takes a video, but derives from nn.Conv2d.
    return any(
        isinstance(module, nn.Conv3d) or type(module).__name__.endswith("Conv3d")
        for module in model.modules()
    )


def _drop_temporal_padding(model: Any) -> None:
    """Keep only the last temporal slice of each causal convolution's kernel.

    On a one-frame video the other two slices multiply zero padding, so this rewrite is exact.
    """
    for conv in model.modules():
        if type(conv).__name__ in _CAUSAL_CONV_CLASSES and conv.weight.numel() and conv._padding[4]:
            conv.weight.data = conv.weight.data[:, :, -1:].contiguous()
            conv._padding = (*conv._padding[:4], 0, 0)


@register_node("Traced")
@dataclass(frozen=True, eq=False)
class Traced(VaeStage):
    config: str
    weights: tuple[tuple[str, Tensor], ...]
    model: ClassVar[Any]  # set by `pack_weights`
    supports_dynamic_size: ClassVar[bool] = False

    @classmethod
    def split_autoencoder(cls, model: Any, latent_channels: int, stride: int) -> tuple[Self, Self]:
        parameters = inspect.signature(type(model)).parameters
        settings = {k: v for k, v in model.config.items() if k in parameters}
        config = json.dumps({"_class_name": type(model).__name__, **settings}, sort_keys=True)

        def copy_weights_except(module_name: str) -> tuple[tuple[str, Tensor], ...]:
            tensors = model.state_dict().items()
            return tuple((k, v.clone()) for k, v in tensors if not k.startswith(f"{module_name}."))

        encoder = cls(3, 1, config, copy_weights_except("decoder"))
        return encoder, cls(latent_channels, stride, config, copy_weights_except("encoder"))

    def pack_weights(self, ops: Ops) -> Self:
        config, weights = json.loads(self.config), dict(self.weights)
        with report_missing_extras(), use_torch_defaults():
            from diffusers.models.modeling_utils import no_init_weights

            with no_init_weights():
                model = get_model_class(config["_class_name"]).from_config(config)
        model.eval().requires_grad_(False).load_state_dict(weights, strict=False, assign=True)
        for name, parameter in model.named_parameters():
            if name not in weights:  # the other half never runs, so it needs no memory
                parameter.data = parameter.new_empty(0)
        _drop_temporal_padding(model)
        nn.Module.to(model, ops.device, ops.dtype)
        packed = type(self)(self.channels, self.stride, self.config, ())
        object.__setattr__(packed, "model", model)
        return packed

    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        return ((encode_image if self.role == "encoder" else decode_latent)(self.model, inputs[0]),)
