"""Lists a stage's convolutions by running it on torch's meta device, which computes nothing."""

import torch
from torch import Tensor

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.layers import Activation, Conv, Norm
from hfi.kernels.ops import Ops
from hfi.models.stage import Stage
from hfi.models.traced import Traced


def list_conv_shapes(stage: Stage, size: int) -> list[ConvShape]:
    """Return one shape for each call, in order. Empty for a traced stage (diffusers' code)."""
    if isinstance(stage, Traced):
        return []
    recorder = ShapeRecorder()
    recorder.record_stage(stage, size)
    return recorder.shapes


class ShapeRecorder(Ops):
    def __init__(self) -> None:
        super().__init__("meta")
        self.shapes: list[ConvShape] = []

    def record_stage(self, stage: Stage, size: int) -> None:
        """Run the stage on one image."""
        inputs = (
            torch.empty(1, *shape, device="meta") for shape in stage.get_input_shapes(size).values()
        )
        stage.pack_weights(self)(self, *inputs)

    def pack_weights(self, conv: Conv) -> Conv:
        return conv

    def apply_conv(
        self,
        x: Activation,
        conv: Conv,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> Activation:
        if norm is not None and not norm.is_fusable:
            self.apply_norm(x, norm, latent)
        has_norm, (height, width) = norm is not None and norm.is_fusable, x.values.shape[2:]
        self.shapes.append(ConvShape.from_conv(conv, height, width, has_norm, residual is not None))
        return Activation(x.values.new_empty((1, *self.shapes[-1].output_shape)))
