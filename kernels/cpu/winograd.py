"""3x3 convolution by Winograd's F(8x8, 3x3): 100 products for 64 outputs, instead of 576.

Layers with `needs_high_precision` use F(6x6, 3x3), which needs 14% more products and has an eighth
of the rounding error. Weights are transformed in cache, just before each use. Storing them
transformed would take up to 11 times the memory (3 GB for one autoencoder), all of it streamed from
RAM on every pass.
"""

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.cache import compile_kernel
from hfi.kernels.cpu.conv_io import ConvInput, ConvOutput, read_pixel, write_patch
from hfi.kernels.cpu.gemm import BLOCK_ROWS, PANEL_WIDTH, run_gemm
from hfi.kernels.cpu.simd import LANES, Floats, create_matrix_product, load, prefetch, store
from hfi.kernels.winograd import POINTS, compute_transforms

_UPSAMPLED_ZERO_POINT = POINTS[8].index(-1)  # this row and column are zero for upsampled input
_TRANSFORMS = [compute_transforms(tile_size) for tile_size in (6, 8)]
_transform_input6, _transform_input8 = (
    create_matrix_product(transforms.input) for transforms in _TRANSFORMS
)
_transform_output6, _transform_output8 = (
    create_matrix_product(transforms.output) for transforms in _TRANSFORMS
)
_WEIGHTS6, _WEIGHTS8 = (transforms.weight.astype(np.float32) for transforms in _TRANSFORMS)


@compile_kernel(inline="always")
def _transform_input(
    tile_size: int, x: Floats, i: int, di: int, o: int, do: int, length: int
) -> None:
    """One axis of the transform, from x[i::di] to x[o::do], for `length` channels."""
    for c in range(0, length, LANES):
        if tile_size == 8:
            _transform_input8(x, i + c, di, x, o + c, do)
        else:
            _transform_input6(x, i + c, di, x, o + c, do)


@compile_kernel(inline="always")
def _transform_output(
    tile_size: int, x: Floats, i: int, di: int, o: int, do: int, length: int
) -> None:
    for c in range(0, length, LANES):
        if tile_size == 8:
            _transform_output8(x, i + c, di, x, o + c, do)
        else:
            _transform_output6(x, i + c, di, x, o + c, do)


@compile_kernel
def _transform_weights(
    tile_size: int,
    point: int,
    taps: Floats,
    tap_offset: int,
    length: int,
    out: Floats,
    out_offset: int,
) -> None:
    """One axis of the transform at a point p and at -p: (3, length) -> (2, length)."""
    table = _WEIGHTS8 if tile_size == 8 else _WEIGHTS6
    plus = table[point, 0], table[point, 1], table[point, 2]
    minus = table[point + 1, 0], table[point + 1, 1], table[point + 1, 2]
    for i in range(0, length, LANES):
        t0 = load(taps, tap_offset + i)
        t1 = load(taps, tap_offset + length + i)
        t2 = load(taps, tap_offset + 2 * length + i)
        store(out, out_offset + i, t0 * plus[0] + t1 * plus[1] + t2 * plus[2])
        store(out, out_offset + length + i, t0 * minus[0] + t1 * minus[1] + t2 * minus[2])


@compile_kernel(inline="always")
def _get_transformed_weights(
    tile_size: int,
    point: int,
    taps: Floats,
    tap_offset: int,
    length: int,
    scratch: Floats,
    pair_offset: int,
) -> tuple[Floats, int]:
    """Return the array and offset of the (3, length) taps, transformed for `point`.

    Points must be requested in order. At 0 and at infinity the transform is one unchanged tap.
    """
    if point == 0:
        return taps, tap_offset
    if point == tile_size + 1:
        return taps, tap_offset + 2 * length
    if point % 2:
        _transform_weights(tile_size, point, taps, tap_offset, length, scratch, pair_offset)
        return scratch, pair_offset
    return scratch, pair_offset + length


@compile_kernel
def compute_scratch_layout(
    tile_size: int, tile_count: int, channels: int
) -> tuple[int, int, int, int, int, int]:
    """Return the offsets of `run_conv`'s regions in the scratch array, then the array's length.

    Strides are an odd number of cache lines, so that rows do not compete for the same cache sets.
    """
    span = tile_size + 2
    products = (tile_count + BLOCK_ROWS) * (span * span * channels + LANES)
    weights = products + (tile_count + BLOCK_ROWS) * (span * span * PANEL_WIDTH + LANES)
    strip = weights + 8 * channels * PANEL_WIDTH + 16 * LANES
    patch = strip + span * (span + 1) * (channels + LANES)
    reduction = patch + 2 * span * span * PANEL_WIDTH
    return products, weights, strip, patch, reduction, reduction + 3 * LANES


@compile_kernel
def _read_tiles(
    tile_size: int,
    source: ConvInput,
    tile_rows: int,
    tile_columns: int,
    first_tile: int,
    tile_count: int,
    scratch: Floats,
) -> None:
    """Fill the start of `scratch` with transformed input, (tiles, span, span, channels)."""
    span, channels = tile_size + 2, source.channels
    strip, stride = compute_scratch_layout(tile_size, tile_count, channels)[2], channels + LANES
    column_stride = span * stride
    raw_offset = strip + span * column_stride
    for t in range(tile_count):
        n, index = divmod(first_tile + t, tile_rows * tile_columns)
        top, left = index // tile_columns * tile_size - 1, index % tile_columns * tile_size - 1
        shared_columns = 2 if t > 0 and left > 0 else 0  # columns shared with the tile on the left
        for i in range(0, shared_columns * column_stride, LANES):
            store(scratch, strip + i, load(scratch, strip + tile_size * column_stride + i))
        for x in range(shared_columns, span):
            for y in range(span):
                read_pixel(source, n, top + y, left + x, scratch, raw_offset + y * stride)
            _transform_input(
                tile_size, scratch, raw_offset, stride, strip + x * column_stride, stride, channels
            )
        for y in range(span):
            o = t * (span * span * channels + LANES) + y * span * channels
            _transform_input(
                tile_size, scratch, strip + y * stride, column_stride, o, channels, channels
            )


@compile_kernel
def run_conv(
    tile_size: int,
    source: ConvInput,
    weight: Floats,
    target: ConvOutput,
    first_tile: int,
    tile_count: int,
    first_panel: int,
    last_panel: int,
    scratch: Floats,
    moments: NDArray[np.float64],
) -> None:
    """Compute panels [first_panel, last_panel) of `tile_count` tiles from `first_tile`.

    `weight` is (panels, 3, 3, channels, PANEL_WIDTH).
    """
    span, channels, height, width = tile_size + 2, source.channels, target.height, target.width
    tile_rows, tile_columns = -(-height // tile_size), -(-width // tile_size)
    products, weights, _, patch, reduce_offset, _ = compute_scratch_layout(
        tile_size, tile_count, channels
    )
    reduce_scratch = scratch[reduce_offset:]
    input_stride, product_stride = span * span * channels + LANES, span * span * PANEL_WIDTH + LANES
    tap_length, row_length = channels * PANEL_WIDTH, span * PANEL_WIDTH
    partial_offset = patch + tile_size * tile_size * PANEL_WIDTH
    row_taps_offset = weights + 2 * tap_length + 16 * LANES
    _read_tiles(tile_size, source, tile_rows, tile_columns, first_tile, tile_count, scratch)
    for panel in range(first_panel, last_panel):
        for y in range(span):
            taps, tap_offset = _get_transformed_weights(
                tile_size,
                y,
                weight,
                panel * 9 * tap_length,
                3 * tap_length,
                scratch,
                row_taps_offset,
            )
            for x in range(span):
                b, b_offset = _get_transformed_weights(
                    tile_size, x, taps, tap_offset, tap_length, scratch, weights
                )
                depth = 0 if source.upsample_shift and _UPSAMPLED_ZERO_POINT in (x, y) else channels
                i, o = (y * span + x) * channels, products + (y * span + x) * PANEL_WIDTH
                run_gemm(scratch, i, input_stride, b, b_offset, scratch, o, product_stride,
                         tile_count, depth, np.bool_(False))  # fmt: skip
        for t in range(tile_count):
            n, index = divmod(first_tile + t, tile_rows * tile_columns)
            top, left = index // tile_columns * tile_size, index % tile_columns * tile_size
            pixel_index = (n * height + top) * width + left
            base_offset = pixel_index * target.channels + panel * PANEL_WIDTH
            _transform_output(
                tile_size,
                scratch,
                products + t * product_stride,
                row_length,
                partial_offset,
                row_length,
                row_length,
            )
            for y in range(tile_size):
                o = patch + y * tile_size * PANEL_WIDTH
                _transform_output(
                    tile_size,
                    scratch,
                    partial_offset + y * row_length,
                    PANEL_WIDTH,
                    o,
                    PANEL_WIDTH,
                    PANEL_WIDTH,
                )
                if len(target.residual):
                    for x in range(tile_size, 2 * tile_size):  # the next tile's pixels
                        o = base_offset + (y * width + x) * target.channels
                        for c in range(0, PANEL_WIDTH, LANES):
                            prefetch(target.residual, o + c)
            rows, columns = min(tile_size, height - top), min(tile_size, width - left)
            write_patch(target, n, top * width + left, rows, columns, panel * PANEL_WIDTH,
                        scratch, patch, tile_size * PANEL_WIDTH, moments,
                        reduce_scratch)  # fmt: skip
