"""Splits each operation into tasks for the Numba kernels."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hfi.common.cores import count_usable_cores
from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cpu import attention, direct, pointwise, winograd
from hfi.kernels.cpu.conv_io import ConvInput, ConvOutput
from hfi.kernels.cpu.gemm import BLOCK_ROWS, PANEL_WIDTH, pack_panels
from hfi.kernels.cpu.resources import BufferPool, WorkerPool, allocate_aligned, split_range
from hfi.kernels.cpu.simd import LANES, Floats
from hfi.kernels.layers import Activation, Conv, Norm
from hfi.kernels.ops import Ops

_EMPTY_ARRAY = np.empty(0, np.float32)


class CpuOps(Ops):
    """FP32 on `threads` cores. An instance serves one caller at a time."""

    def __init__(self, threads: int | None = None) -> None:
        super().__init__()
        self._workers = WorkerPool(threads or count_usable_cores())
        self._buffers = BufferPool()

    def interrupt(self) -> None:
        """Make every later operation raise. Another thread may call it."""
        self._workers.is_interrupted = True

    def pack_weights(self, conv: Conv) -> Conv:
        weight = _pad_channels(conv.weight.permute(2, 3, 0, 1).numpy())  # (k, k, out, in)
        k, _, out_channels, in_channels = weight.shape
        if padding := -out_channels % PANEL_WIDTH:
            weight = np.pad(weight, ((0, 0), (0, 0), (0, padding), (0, 0)))
        by_panel = weight.reshape(k, k, -1, PANEL_WIDTH, in_channels).transpose(2, 0, 1, 4, 3)
        packed = allocate_aligned(by_panel.size).reshape(by_panel.shape)
        torch.from_numpy(packed).copy_(torch.from_numpy(by_panel))
        return replace(conv, weight=torch.from_numpy(packed), bias=conv.bias.clone())

    def apply_conv(
        self,
        x: Activation,
        conv: Conv,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> Activation:
        if norm is not None and norm.modulation is not None:
            x, norm = Activation(self.apply_norm(x, norm, latent)), None
        source = _create_conv_input(x, norm)._replace(upsample_shift=int(conv.kind == "up"))
        n, (panel_count, k) = len(x.values), conv.weight.shape[:2]
        shape = ConvShape(
            x.values.shape[1], len(conv.bias), k, conv.kind, source.height, source.width
        )
        _, height, width = shape.output_shape
        bias = _pad_channels(conv.bias.numpy())
        residual_array = _EMPTY_ARRAY if residual is None else _to_channels_last(residual)
        out = self._buffers.allocate_array(n, height, width, len(bias))
        target = ConvOutput(
            out.ravel(), height, width, len(bias), bias, residual_array.ravel(), conv.relu
        )
        thread_count = self._workers.thread_count
        if k == 3 and conv.kind != "down":
            tile_size = 6 if conv.needs_high_precision else 8
            conv_kernel = partial(winograd.run_conv, tile_size)
            tile_count = n * math.ceil(height / tile_size) * math.ceil(width / tile_size)
            task_count = math.ceil(tile_count / _get_tiles_per_task(source.channels))
            if task_count > thread_count:
                task_count += -task_count % thread_count
            ranges = split_range(
                tile_count, max(task_count, thread_count // panel_count), BLOCK_ROWS
            )
            scratch_length = winograd.compute_scratch_layout(
                tile_size, ranges[0][1], source.channels
            )[-1]
        else:
            conv_kernel = partial(direct.run_conv, k, shape.geometry.stride)
            ranges = split_range(
                n * math.ceil(height * width / direct.PIXEL_BLOCK_SIZE), 4 * thread_count
            )
            scratch_length = direct.compute_scratch_length(source.channels, panel_count)
        # With fewer ranges than threads, threads share a range and split its output channels.
        panel_ranges = split_range(panel_count, math.ceil(thread_count / len(ranges)))
        tasks = [(*span, first, first + count) for span in ranges for first, count in panel_ranges]
        moments = np.zeros((min(thread_count, len(tasks)), n, 2, len(bias)))
        weight = conv.weight.numpy().ravel()
        self._workers.run_tasks(
            lambda task, worker, scratch: conv_kernel(
                source, weight, target, *task, scratch, moments[worker]
            ),
            tasks,
            scratch_length,
        )
        return Activation(_to_tensor(out, len(conv.bias)), torch.from_numpy(moments.sum(0)))

    def apply_norm(self, x: Activation, norm: Norm, latent: Tensor | None = None) -> Tensor:
        source = _create_conv_input(x, norm)._replace(silu=False)
        modulation = _EMPTY_ARRAY
        upsample_factor = 1
        n, channels, height, width = x.values.shape
        if (maps := self.compute_modulation(norm, latent)) is not None:
            gain_and_offset = maps.permute(0, 2, 3, 1).unflatten(-1, (2, channels)).numpy()
            modulation = _pad_channels(gain_and_offset).ravel()
            upsample_factor = height // maps.shape[2]
        out = self._buffers.allocate_array(n, height, width, source.channels)
        self._workers.run_tasks(
            lambda rows, *_: pointwise.apply_norm(
                source, modulation, upsample_factor, norm.silu, out.ravel(), *rows
            ),
            split_range(n * height, self._workers.thread_count),
        )
        return _to_tensor(out, channels)

    def compute_attention(self, queries: Tensor, x: Tensor) -> Tensor:
        q, kv = _to_channels_last(queries), _to_channels_last(x)
        n, height, width, channels = kv.shape
        token_count = height * width
        out = self._buffers.allocate_array(*kv.shape)
        padded = np.pad(
            kv.reshape(n, token_count, channels), ((0, 0), (0, -token_count % PANEL_WIDTH), (0, 0))
        )
        keys = [self._copy_to_pool(pack_panels(image.T)) for image in padded]
        values = [self._copy_to_pool(pack_panels(image)) for image in padded]

        def compute_query_block(task: tuple[int, int], _: int, scratch: Floats) -> None:
            i, first = task
            arrays = (array[i].ravel() for array in (q, keys, values, out))
            attention.compute_attention(*arrays, token_count, channels, first, scratch)

        tasks = [
            (i, first)
            for i in range(n)
            for first in range(0, token_count, attention.QUERY_BLOCK_SIZE)
        ]
        self._workers.run_tasks(
            compute_query_block, tasks, attention.compute_scratch_length(token_count, channels)
        )
        return _to_tensor(out, x.shape[1])

    def apply_max_pool(self, x: Tensor) -> Tensor:
        source = _create_conv_input(Activation(x))
        out = self._buffers.allocate_array(
            len(x), source.height // 2, source.width // 2, source.channels
        )
        self._workers.run_tasks(
            lambda rows, *_: pointwise.apply_max_pool(source, out.ravel(), *rows),
            split_range(len(x) * (source.height // 2), self._workers.thread_count),
        )
        return _to_tensor(out, x.shape[1])

    def compute_lpips(self, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        out = np.empty((len(a), *a.shape[2:]), np.float32)
        inputs = _to_channels_last(a), _to_channels_last(b), _pad_channels(weight.numpy())
        arrays = [array.ravel() for array in (*inputs, out)]
        self._workers.run_tasks(
            lambda pixels, *_: pointwise.compute_lpips(*arrays, *pixels),
            split_range(out.size, self._workers.thread_count),
        )
        return torch.from_numpy(out)

    def release_memory(self) -> None:
        self._buffers.release_memory()
        self._workers.release_memory()

    def _copy_to_pool(self, array: Floats) -> Floats:
        copy = self._buffers.allocate_array(*array.shape)
        copy[...] = array
        return copy


def _get_tiles_per_task(channels: int) -> int:
    """More tiles amortize the weight transform, costliest in wide layers; fewer fit in cache."""
    return 72 if channels <= 128 else 132


def _pad_channels(array: Floats) -> Floats:
    """Zero-pad the last axis to a multiple of LANES."""
    if padding := -array.shape[-1] % LANES:
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)])
    return array


def _to_channels_last(x: Tensor) -> Floats:
    """(N, C, H, W) -> contiguous (N, H, W, padded C). The kernels' own output is not copied."""
    return np.ascontiguousarray(_pad_channels(x.permute(0, 2, 3, 1).numpy()))


def _to_tensor(pixels: Floats, channels: int) -> Tensor:
    return torch.from_numpy(pixels)[..., :channels].permute(0, 3, 1, 2)


def _create_conv_input(x: Activation, norm: Norm | None = None) -> ConvInput:
    pixels = _to_channels_last(x.values)
    n, height, width, padded_channels = pixels.shape
    if norm is None:
        return ConvInput(pixels.ravel(), height, width, padded_channels, _EMPTY_ARRAY, False, 0)
    assert x.moments is not None, "a norm follows a convolution"
    grouped = x.moments.numpy()[..., : len(norm.weight)].reshape(n, 2, norm.groups, -1)
    means = grouped.mean(-1).repeat(grouped.shape[-1], -1) / (height * width)  # float64 (N, 2, C)
    variance = np.maximum(means[:, 1] - means[:, 0] ** 2, 0)
    gain = norm.weight.numpy() / np.sqrt(variance + norm.eps)
    affine = np.stack([gain, norm.bias.numpy() - means[:, 0] * gain], 1).astype(np.float32)
    return ConvInput(
        pixels.ravel(), height, width, padded_channels, _pad_channels(affine).ravel(), norm.silu, 0
    )
