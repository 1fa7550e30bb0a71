"""cuDNN's convolution, between a norm kernel and an epilogue kernel. It supports every layer."""

from dataclasses import dataclass

import torch

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm, ConvInputs, Gpu, PackedWeights
from hfi.kernels.cuda.epilogue import apply_epilogue
from hfi.kernels.cuda.layout import to_channels_last
from hfi.kernels.layers import Activation, Conv
from hfi.kernels.ops import Ops, pad_conv_input


@dataclass(frozen=True)
class Cudnn(Algorithm):
    @property
    def name(self) -> str:
        return "cudnn"

    def is_supported(self, shape: ConvShape, gpu: Gpu) -> bool:
        return True

    def pack_weights(self, conv: Conv, device: torch.device, dtype: torch.dtype) -> PackedWeights:
        packed = Ops(device, dtype).pack_weights(conv)
        return to_channels_last(packed.weight), packed.bias

    def run_conv(self, shape: ConvShape, weights: PackedWeights, inputs: ConvInputs) -> Activation:
        (weight, bias), x = weights, inputs.apply_norm()
        geometry = shape.geometry
        # Only this function takes `benchmark` and `allow_tf32` as arguments, and not from globals.
        y = torch._convolution(
            pad_conv_input(x, geometry),
            weight,
            bias=None,
            stride=(geometry.stride, geometry.stride),
            padding=(geometry.padding, geometry.padding),
            dilation=(1, 1),
            transposed=geometry.is_transposed,
            output_padding=(0, 0),
            groups=1,
            benchmark=True,
            deterministic=False,
            cudnn_enabled=True,
            allow_tf32=False,
        )
        y = to_channels_last(y)
        moments = apply_epilogue(y, bias, inputs.residual, shape.has_relu, shape.needs_moments)
        return Activation(y, moments)
