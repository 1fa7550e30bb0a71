"""Winograd convolution in FP16: an input transform, batched matrix products, an output transform.

The norm is fused into the first step, and the epilogue into the last. In both, a thread holds one
tile of a few channels in registers, so the transforms need no shared memory and no barrier.
"""

# Triton kernels build their register arrays by extending tuples, which mypy cannot type.
# mypy: disable-error-code="assignment"

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl

from hfi.kernels import winograd
from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm, ConvInputs, Gpu, PackedWeights
from hfi.kernels.cuda.layout import allocate_feature_map
from hfi.kernels.cuda.moments import allocate_moments, merge_moments, store_moments
from hfi.kernels.cuda.norm import apply_silu, load_affine
from hfi.kernels.layers import Activation, Conv

WORKSPACE_BYTES = 2**31  # a larger batch is transformed in parts
_WEIGHT_BYTES = 3 * 2**30  # the transformed weights of two autoencoders
_MIN_GPU_BYTES = 12 * 2**30
_MAX_BLOCK_C = 256
_CHANNELS_PER_WARP = 64  # two for each thread: F(6x6) then just fits in the registers
# The output kernel merges the moments of several tiles, as long as enough programs remain.
_MAX_TILES_PER_BLOCK = 8
_MIN_PROGRAM_COUNT = 8192

FlatMatrix = tuple[float, ...]


def get_reserved_bytes(gpu_memory_bytes: int) -> int:
    """The device memory that Winograd takes besides the activations. A small GPU does without."""
    return WORKSPACE_BYTES + _WEIGHT_BYTES if gpu_memory_bytes >= _MIN_GPU_BYTES else 0


@dataclass(frozen=True)
class Winograd(Algorithm):
    tile_size: int

    @property
    def name(self) -> str:
        return f"winograd-{self.tile_size}x{self.tile_size}"

    @property
    def winograd_tile_size(self) -> int:
        return self.tile_size

    def is_supported(self, shape: ConvShape, gpu: Gpu) -> bool:
        return winograd.supports_fp16(shape) and gpu.memory_bytes >= _MIN_GPU_BYTES

    def pack_weights(self, conv: Conv, device: torch.device, dtype: torch.dtype) -> PackedWeights:
        # In FP64, the transform cannot be affected by the host program's TF32 setting.
        on_device = replace(conv, weight=conv.weight.to(device).double())
        weight, scale = winograd.transform_fp16_weights(on_device, self.tile_size)
        return weight, scale, conv.bias.to(device, torch.float32)

    def run_conv(self, shape: ConvShape, weights: PackedWeights, inputs: ConvInputs) -> Activation:
        (weight, weight_scale, bias), (x, affine, residual) = weights, inputs
        is_upsampling, side = shape.kind == "up", self.tile_size + 2
        input_matrix, output_matrix = _factor_transforms(self.tile_size, is_upsampling)
        tiles_y, tiles_x = winograd.count_tiles(shape, self.tile_size)
        tile_count, (point_count, product_channels, _) = tiles_y * tiles_x, weight.shape
        geometry = {"tiles_x": tiles_x, "tile_count": tile_count, "SIDE": side}
        geometry["STEP"] = len(output_matrix) // side

        bytes_per_image = 2 * tile_count * point_count * (shape.in_channels + product_channels)
        part_count = triton.cdiv(len(x), max(WORKSPACE_BYTES // bytes_per_image, 1))
        part_size = triton.cdiv(len(x), part_count)
        input_block_c, output_block_c = (math.gcd(c, _MAX_BLOCK_C) for c in shape[:2])
        channel_block_count = product_channels // output_block_c
        tiles_per_block = part_size * tile_count * channel_block_count // _MIN_PROGRAM_COUNT
        tiles_per_block = min(max(tiles_per_block, 1), _MAX_TILES_PER_BLOCK)
        block_count = triton.cdiv(tile_count, tiles_per_block)

        out = allocate_feature_map(x, *shape.output_shape)
        moments = allocate_moments(out, block_count * product_channels // shape.out_channels)
        transformed = x.new_empty((part_size * tile_count, point_count, shape.in_channels))
        products = x.new_empty((part_size * tile_count, point_count, product_channels))
        for start in range(0, len(x), part_size):
            part, image_count = slice(start, start + part_size), min(part_size, len(x) - start)
            winograd_input_kernel[tile_count * shape.in_channels // input_block_c, image_count](
                x[part], None if affine is None else affine[part], transformed,
                height=shape.height, width=shape.width, **geometry,
                CHANNELS=shape.in_channels, MATRIX=input_matrix, BLOCK_C=input_block_c,
                num_warps=input_block_c // _CHANNELS_PER_WARP, enable_fp_fusion=True,
            )  # fmt: skip
            rows = slice(image_count * tile_count)
            torch.bmm(
                transformed[rows].transpose(0, 1), weight.mT, out=products[rows].transpose(0, 1)
            )
            winograd_output_kernel[block_count * channel_block_count, image_count](
                products, weight_scale, bias, None if residual is None else residual[part],
                out[part], moments[part], height=out.shape[2], width=out.shape[3],
                tiles_per_block=tiles_per_block, **geometry,
                UPSAMPLE_FACTOR=shape.geometry.upsample_factor,
                CHANNELS=shape.out_channels, MATRIX=output_matrix, BLOCK_C=output_block_c,
                num_warps=output_block_c // _CHANNELS_PER_WARP, enable_fp_fusion=True,
            )  # fmt: skip
        return Activation(out, moments)


@cache
def _factor_transforms(tile_size: int, is_upsampling: bool) -> tuple[FlatMatrix, FlatMatrix]:
    """The input and output transforms without `_apply_butterfly`, which halves their terms."""
    transforms = winograd.compute_fp16_transforms(tile_size, is_upsampling)
    inverse = np.eye(tile_size + 2)
    inverse[1:-1, 1:-1] = np.kron(np.eye(tile_size // 2), [[0.5, 0.5], [0.5, -0.5]])
    first, second = inverse @ transforms.input, transforms.output @ inverse
    return tuple(first.round(9).ravel().tolist()), tuple(second.round(9).ravel().tolist())


@triton.jit
def _apply_butterfly(values: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    """Replace the values at each pair of points p and -p by their sum and difference."""
    results = (values[0],)
    for i in tl.static_range(1, SIDE - 1, 2):
        results += (values[i] + values[i + 1], values[i] - values[i + 1])
    results += (values[SIDE - 1],)
    return results


@triton.jit
def _multiply_sparse(
    MATRIX: tl.constexpr, values: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    results = ()
    for i in tl.static_range(ROWS):
        accumulator = tl.zeros_like(values[0])
        for j in tl.static_range(COLUMNS):
            if MATRIX[i * COLUMNS + j] != 0:
                accumulator += values[j] * MATRIX[i * COLUMNS + j]
        results += (accumulator,)
    return results


@triton.jit
def _get_tile_corner(tile: tl.tensor, tiles_x: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """The input tile's top and left, with shape (1,): the interpreter rejects a scalar mask."""
    tile += tl.arange(0, 1)
    return tile // tiles_x * STEP - 1, tile % tiles_x * STEP - 1


@triton.jit
def _get_column(rows: tl.tuple, COLUMN: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    values = ()
    for i in tl.static_range(SIDE):
        values += (rows[i][COLUMN],)
    return values


@triton.jit(do_not_specialize=["height", "width", "tiles_x", "tile_count"])
def winograd_input_kernel(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,  # or None
    out_ptr: tl.tensor,  # (N, tiles, SIDE * SIDE, CHANNELS)
    height: tl.tensor,
    width: tl.tensor,
    tiles_x: tl.tensor,
    tile_count: tl.tensor,
    CHANNELS: tl.constexpr,
    MATRIX: tl.constexpr,
    SIDE: tl.constexpr,  # of an input tile
    STEP: tl.constexpr,  # between tiles
    BLOCK_C: tl.constexpr,
) -> None:
    image, tile = tl.program_id(1).to(tl.int64), tl.program_id(0) // (CHANNELS // BLOCK_C)
    channel = tl.program_id(0) % (CHANNELS // BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    top, left = _get_tile_corner(tile, tiles_x, STEP)
    if affine_ptr is not None:
        scale, shift = load_affine(affine_ptr, image, channel, CHANNELS)
    rows = ()
    for i in tl.static_range(SIDE):
        pointers = x_ptr + ((image * height + top + i) * width + left) * CHANNELS + channel
        has_row = (top + i >= 0) & (top + i < height)
        row = ()
        for j in tl.static_range(SIDE):
            mask = has_row & ((left + j >= 0) & (left + j < width))
            value = tl.load(pointers + j * CHANNELS, mask=mask, other=0).to(tl.float32)
            if affine_ptr is not None:
                value = tl.where(mask, apply_silu(value * scale + shift), 0)
            row += (value,)
        rows += (_apply_butterfly(_multiply_sparse(MATRIX, row, SIDE, SIDE), SIDE),)
    pointers = out_ptr + (image * tile_count + tile) * (SIDE * SIDE * CHANNELS) + channel
    for j in tl.static_range(SIDE):
        column = _multiply_sparse(MATRIX, _get_column(rows, j, SIDE), SIDE, SIDE)
        column = _apply_butterfly(column, SIDE)
        for i in tl.static_range(SIDE):
            tl.store(pointers + (i * SIDE + j) * CHANNELS, column[i].to(tl.float16))


@triton.jit(do_not_specialize=["height", "width", "tiles_x", "tile_count", "tiles_per_block"])
def winograd_output_kernel(
    products_ptr: tl.tensor,  # (N, tiles, SIDE * SIDE, phases * CHANNELS)
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,  # or None
    out_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    height: tl.tensor,  # of the output
    width: tl.tensor,
    tiles_x: tl.tensor,
    tile_count: tl.tensor,
    tiles_per_block: tl.tensor,
    CHANNELS: tl.constexpr,
    MATRIX: tl.constexpr,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    UPSAMPLE_FACTOR: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    PHASES: tl.constexpr = UPSAMPLE_FACTOR * UPSAMPLE_FACTOR
    image, block = tl.program_id(1).to(tl.int64), tl.program_id(0) // (CHANNELS // BLOCK_C)
    channel = tl.program_id(0) % (CHANNELS // BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    phase, tile = block % PHASES, block // PHASES * tiles_per_block
    end_tile = tl.minimum(tile + tiles_per_block, tile_count)
    scale = tl.load(weight_scale_ptr + phase * CHANNELS + channel)
    bias, zeros = tl.load(bias_ptr + channel), tl.zeros((BLOCK_C,), tl.float32)
    block_count, block_mean, block_m2 = tl.zeros((1,), tl.float32), zeros, zeros
    while tile < end_tile:
        source = products_ptr + phase * CHANNELS + channel
        source += (image * tile_count + tile) * (SIDE * SIDE * PHASES * CHANNELS)
        columns = ()
        for j in tl.static_range(SIDE):
            column = ()
            for i in tl.static_range(SIDE):
                column += (tl.load(source + (i * SIDE + j) * PHASES * CHANNELS).to(tl.float32),)
            columns += (_multiply_sparse(MATRIX, _apply_butterfly(column, SIDE), STEP, SIDE),)

        top, left = _get_tile_corner(tile, tiles_x, STEP)
        top = top * UPSAMPLE_FACTOR + 1 + phase // UPSAMPLE_FACTOR
        left = left * UPSAMPLE_FACTOR + 1 + phase % UPSAMPLE_FACTOR
        # All loads precede the first store, since the compiler cannot move a load past a store.
        masks = ()
        offsets = ()
        residuals = ()
        for i in tl.static_range(STEP):
            y = top + i * UPSAMPLE_FACTOR
            offsets += (((image * height + y) * width + left) * CHANNELS + channel,)
            for j in tl.static_range(STEP):
                x = left + j * UPSAMPLE_FACTOR
                mask = ((y >= 0) & (y < height)) & ((x >= 0) & (x < width))
                masks += (mask,)
                if residual_ptr is not None:
                    pointers = residual_ptr + offsets[i] + j * UPSAMPLE_FACTOR * CHANNELS
                    residuals += (tl.load(pointers, mask=mask, other=0),)

        # The sums are taken about the tile's first value, so that they do not cancel.
        count, pivot, total, squares = 0.0, zeros, zeros, zeros
        for i in tl.static_range(STEP):
            row = _apply_butterfly(_get_column(columns, i, SIDE), SIDE)
            row = _multiply_sparse(MATRIX, row, STEP, SIDE)
            for j in tl.static_range(STEP):
                value, mask = row[j] * scale + bias, masks[i * STEP + j]
                if residual_ptr is not None:
                    value += residuals[i * STEP + j].to(tl.float32)
                pointers = out_ptr + offsets[i] + j * UPSAMPLE_FACTOR * CHANNELS
                tl.store(pointers, value.to(tl.float16), mask=mask)
                if i + j == 0:
                    pivot = value
                deviation = tl.where(mask, value - pivot, 0)
                count += mask.to(tl.float32)
                total += deviation
                squares += deviation * deviation
        mean = total / tl.maximum(count, 1.0)
        block_count, block_mean, block_m2 = merge_moments(
            (block_count, block_mean, block_m2), (count, pivot + mean, squares - total * mean)
        )
        tile += 1
    block += image * (tl.num_programs(0) // (CHANNELS // BLOCK_C))
    store_moments(moments_ptr, block, channel, CHANNELS, (block_count, block_mean, block_m2))
