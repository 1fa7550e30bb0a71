"""Checks each candidate algorithm against cuDNN on one layer, then times those that pass."""

import statistics
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hfi.common.errors import ArtifactError, is_out_of_memory
from hfi.common.log import log
from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm, ConvInputs, PackedConv
from hfi.kernels.cuda.conv.cudnn import Cudnn
from hfi.kernels.cuda.moments import compute_affine
from hfi.kernels.layers import Activation, Norm

# By Winograd tile size, relative to the output's RMS. On white noise, FP16 rounding gives an RMS
# error of 3.6e-4, which the transforms amplify by up to 5.3 and 25. Each limit is about twice that.
RMS_TOLERANCES = {0: 1e-3, 4: 4e-3, 6: 1.8e-2}
_PEAK_TO_RMS_TOLERANCE = 30  # one wrong pixel would vanish in the RMS of a large image
_ROUND_COUNT = 5
_FLUSH_BYTES = 2**27  # more than any L2 cache
_FLUSH_COUNT = 12

Launchers = Mapping[str, Callable[[], object]]


def time_on_device(launchers: Launchers) -> dict[str, float]:
    """Each launcher's median seconds by CUDA events. They alternate, so clock drift is shared."""
    flush_buffer = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in launchers}
    for _ in range(_ROUND_COUNT):
        for name, launch in launchers.items():
            # This evicts the weights, as other layers would. It also keeps the device busy while
            # the host enqueues the kernels, so that the time excludes launches, as in a CUDA graph.
            for _ in range(_FLUSH_COUNT):
                flush_buffer.zero_()
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            launch()
            end.record()
            events[name].append((start, end))
    torch.cuda.current_stream().synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) / 1000
        for name, pairs in events.items()
    }


def tune_layer(
    shape: ConvShape,
    batch_size: int,
    candidates: Sequence[Algorithm],
    device: torch.device,
    time_launchers: Callable[[Launchers], dict[str, float]] = time_on_device,
) -> dict[str, float]:
    """The seconds for one image, by the name of each candidate that compiles and is correct."""
    while True:
        try:
            launchers = _create_checked_launchers(shape, batch_size, candidates, device)
            return {name: time / batch_size for name, time in time_launchers(launchers).items()}
        except RuntimeError as error:
            if not is_out_of_memory(error) or batch_size == 1:
                raise
        launchers, batch_size = {}, batch_size // 2
        log.warning("out of memory: tuning %s with batch_size=%d", shape, batch_size)


def create_random_layer(
    shape: ConvShape, batch_size: int, device: torch.device
) -> tuple[PackedConv, ConvInputs]:
    """Weights and FP16 inputs for which the output has a scale of about 1."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{shape} {batch_size}".encode()))
    sample = partial(torch.randn, generator=generator, device=device)

    def create_feature_map(channels: int, height: int, width: int) -> Tensor:
        return sample(batch_size, height, width, channels, dtype=torch.float16).permute(0, 3, 1, 2)

    weight = sample(shape.out_channels, shape.in_channels, shape.kernel_size, shape.kernel_size)
    weight /= weight[0].numel() ** 0.5
    inputs = ConvInputs(
        create_feature_map(shape.in_channels, shape.height, shape.width),
        0.75 + sample(batch_size, 2, shape.in_channels) / 4 if shape.has_norm else None,
        create_feature_map(*shape.output_shape) if shape.has_residual else None,
    )
    return PackedConv(weight, sample(shape.out_channels) / 4, shape.kind, shape.has_relu), inputs


def _create_checked_launchers(
    shape: ConvShape, batch_size: int, candidates: Sequence[Algorithm], device: torch.device
) -> Launchers:
    conv, inputs = create_random_layer(shape, batch_size, device)
    expected, launchers = conv.run_conv(Cudnn(), shape, inputs), {}
    for algorithm in candidates:
        launch = partial(conv.run_conv, algorithm, shape, inputs)
        try:
            if algorithm != Cudnn():
                _check_output(launch(), expected, RMS_TOLERANCES[algorithm.winograd_tile_size])
        except Exception as error:  # Triton's compiler errors have no common base class
            if is_out_of_memory(error) or isinstance(error, ArtifactError):
                raise
            log.warning(
                "rejected %s for %s, batch_size=%d: %s", algorithm.name, shape, batch_size, error
            )
        else:
            launchers[algorithm.name] = launch
    return launchers


def _check_output(actual: Activation, expected: Activation, tolerance: float) -> None:
    pairs = {"outputs": (actual.values, expected.values)}
    if actual.moments is not None and expected.moments is not None:
        ones = expected.moments.new_ones(expected.values.shape[1])
        norm = Norm(weight=ones, bias=ones, groups=1 if len(ones) % 32 else 32, eps=1e-6)
        pairs["moments"] = (
            compute_affine(actual.moments, norm),
            compute_affine(expected.moments, norm),
        )
    for name, (values, reference) in pairs.items():
        rms_error, peak_error = _measure_errors(values, reference)
        # The allocator hands this memory to the next candidate, which must not pass by reusing it.
        values.fill_(torch.nan)
        if not (rms_error <= tolerance and peak_error <= _PEAK_TO_RMS_TOLERANCE * tolerance):
            raise ValueError(
                f"{name} differ from cuDNN's (RMS error {rms_error:.1e}, peak error "
                f"{peak_error:.1e}, RMS tolerance {tolerance:.0e})"
            )


def _measure_errors(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The RMS and the peak error, relative to the RMS of `expected`. Overwrites `actual`."""
    difference, compute_norm = actual.sub_(expected), torch.linalg.vector_norm
    scale = compute_norm(expected, dtype=torch.float32)
    peak_error = compute_norm(difference, torch.inf) / scale * expected.numel() ** 0.5
    return float(compute_norm(difference, dtype=torch.float32) / scale), float(peak_error)
