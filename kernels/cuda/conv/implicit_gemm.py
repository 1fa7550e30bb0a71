"""A convolution for Hopper GPUs that applies the epilogue while its output is in registers.

It is an implicit matrix product: for each tap, the tensor memory accelerator (TMA) copies a
shifted tile of the input, with zeros outside the image.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm, ConvInputs, Gpu, PackedWeights
from hfi.kernels.cuda.epilogue import apply_relu
from hfi.kernels.cuda.layout import allocate_feature_map
from hfi.kernels.cuda.moments import allocate_moments, reduce_moments, store_moments
from hfi.kernels.layers import Activation, Conv
from hfi.kernels.ops import Ops

_BLOCK_K = 64  # input channels in one step: 128 bytes, the TMA's widest swizzle


@dataclass(frozen=True)
class ImplicitGemm(Algorithm):
    """One program computes `block_h` x `block_w` pixels of `block_c` output channels."""

    block_h: int
    block_w: int
    block_c: int
    num_warps: int
    num_stages: int

    @property
    def name(self) -> str:
        return f"hopper-{self.block_h}x{self.block_w}x{self.block_c}"

    def is_supported(self, shape: ConvShape, gpu: Gpu) -> bool:
        return (
            gpu.capability[0] == 9
            and shape.in_channels % _BLOCK_K == shape.out_channels % self.block_c == 0
            and (shape.kind != "down" or shape.height % 2 == shape.width % 2 == 0)
            # With masks, a larger block spills registers.
            and (self.block_h * self.block_w <= 128 or not self._has_partial_blocks(shape))
        )

    def _has_partial_blocks(self, shape: ConvShape) -> bool:
        stride = shape.geometry.downsample_factor
        return bool(shape.height // stride % self.block_h or shape.width // stride % self.block_w)

    def pack_weights(self, conv: Conv, device: torch.device, dtype: torch.dtype) -> PackedWeights:
        """(out, taps * in), and the bias."""
        packed = Ops(device, dtype).pack_weights(conv)
        weight = packed.weight.transpose(0, 1) if conv.kind == "up" else packed.weight
        return weight.permute(0, 2, 3, 1).flatten(1).contiguous(), packed.bias

    def run_conv(self, shape: ConvShape, weights: PackedWeights, inputs: ConvInputs) -> Activation:
        (weight, bias), x, residual = weights, inputs.apply_norm(), inputs.residual
        stride, upsample_factor = shape.geometry.downsample_factor, shape.geometry.upsample_factor
        height, width = shape.height // stride, shape.width // stride  # of one output phase
        block_count = triton.cdiv(height, self.block_h) * triton.cdiv(width, self.block_w)
        block_count *= upsample_factor**2
        out = allocate_feature_map(x, *shape.output_shape)
        moments = allocate_moments(out, block_count) if shape.needs_moments else None
        implicit_gemm_kernel[(len(x) * block_count * shape.out_channels // self.block_c,)](
            x=self._describe_phases(x, stride, _BLOCK_K),
            weight=TensorDescriptor.from_tensor(weight, [self.block_c, _BLOCK_K]),
            bias_ptr=bias,
            residual=self._describe_phases(residual, upsample_factor, self.block_c),
            out=self._describe_phases(out, upsample_factor, self.block_c),
            moments_ptr=moments,
            height=height,
            width=width,
            in_channels=shape.in_channels,
            out_channels=shape.out_channels,
            KERNEL_SIZE=shape.geometry.kernel_size,
            STRIDE=stride,
            UPSAMPLE_FACTOR=upsample_factor,
            RELU=shape.has_relu,
            HAS_PARTIAL_BLOCKS=self._has_partial_blocks(shape),
            BLOCK_H=self.block_h,
            BLOCK_W=self.block_w,
            BLOCK_C=self.block_c,
            BLOCK_K=_BLOCK_K,
            num_warps=self.num_warps,
            num_stages=self.num_stages,
            enable_fp_fusion=True,
        )
        return Activation(out, moments)

    def _describe_phases(self, x: Tensor | None, step: int, block_c: int) -> TensorDescriptor:
        """(N, C, H, W) as (N, step, H / step, W / step, step * C), or None for None.

        Pixel (step * i + p, step * j + q) is at [:, p, i, j, q * C :], so a block of one phase
        (p, q) takes every `step`th pixel.
        """
        if x is None:
            return None
        batch_size, c, height, width = x.shape
        shape = [batch_size, step, height // step, width // step, step * c]
        strides = [height * width * c, width * c, step * width * c, step * c, 1]
        return TensorDescriptor(x, shape, strides, [1, 1, self.block_h, self.block_w, block_c])


@triton.jit(do_not_specialize=["height", "width"])
def implicit_gemm_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    residual: tl.tensor_descriptor,  # or None
    out: tl.tensor_descriptor,
    moments_ptr: tl.tensor,  # or None
    height: tl.tensor,
    width: tl.tensor,
    in_channels: tl.constexpr,
    out_channels: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    UPSAMPLE_FACTOR: tl.constexpr,
    RELU: tl.constexpr,
    HAS_PARTIAL_BLOCKS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Programs that read the same pixels are adjacent, so that they share them in the L2 cache.
    first_channel = tl.program_id(0) % (out_channels // BLOCK_C) * BLOCK_C
    block = tl.program_id(0) // (out_channels // BLOCK_C)
    phase_x, phase_y = block % UPSAMPLE_FACTOR, block // UPSAMPLE_FACTOR % UPSAMPLE_FACTOR
    position = block // (UPSAMPLE_FACTOR * UPSAMPLE_FACTOR)
    blocks_x, blocks_y = tl.cdiv(width, BLOCK_W), tl.cdiv(height, BLOCK_H)
    left, top = position % blocks_x * BLOCK_W, position // blocks_x % blocks_y * BLOCK_H
    image = position // blocks_x // blocks_y

    # With the channels as rows, both operands stay in shared memory, and each thread later sums
    # its own pixels for the moments.
    accumulator = tl.zeros((BLOCK_C, BLOCK_H * BLOCK_W), tl.float32)
    TAPS: tl.constexpr = KERNEL_SIZE // UPSAMPLE_FACTOR  # along one axis
    for step in range(TAPS * TAPS * in_channels // BLOCK_K):
        tap, k = step // (in_channels // BLOCK_K), step % (in_channels // BLOCK_K) * BLOCK_K
        i, j = tap // TAPS, tap % TAPS
        if UPSAMPLE_FACTOR == 2:  # each phase of the transposed convolution uses 2x2 of 4x4 taps
            pixels = x.load([image, 0, top + phase_y - i, left + phase_x - j, k])
            tap = (2 * i + 1 - phase_y) * KERNEL_SIZE + 2 * j + 1 - phase_x
        elif STRIDE == 2:
            pixels = x.load([image, i % 2, top + i // 2, left + j // 2, j % 2 * in_channels + k])
        else:
            pixels = x.load([image, 0, top + i - TAPS // 2, left + j - TAPS // 2, k])
        weights = weight.load([first_channel, tap * in_channels + k])
        accumulator = tl.dot(weights, pixels.reshape(BLOCK_H * BLOCK_W, BLOCK_K).T, accumulator)

    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    corner = image, phase_y, top, left, phase_x * out_channels + first_channel
    y = accumulator.T + tl.load(bias_ptr + channel).to(tl.float32)
    if residual is not None:
        y += residual.load(corner).reshape(BLOCK_H * BLOCK_W, BLOCK_C).to(tl.float32)
    if RELU:
        y = apply_relu(y)
    out.store(corner, y.to(tl.float16).reshape(1, 1, BLOCK_H, BLOCK_W, BLOCK_C))
    if moments_ptr is not None:
        mask, count = True, BLOCK_H * BLOCK_W
        if HAS_PARTIAL_BLOCKS:
            pixel = tl.arange(0, BLOCK_H * BLOCK_W)[:, None]
            mask = (top + pixel // BLOCK_W < height) & (left + pixel % BLOCK_W < width)
            count = tl.minimum(BLOCK_H, height - top) * tl.minimum(BLOCK_W, width - left)
        store_moments(moments_ptr, block, channel, out_channels, reduce_moments(y, mask, count))
