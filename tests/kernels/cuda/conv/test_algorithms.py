"""Each convolution algorithm against FP64. Without a GPU, Triton runs in its interpreter."""

import json
from dataclasses import replace

import pytest
import torch

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.emulation import Fp16Emulation
from hfi.kernels.layers import Activation
from hfi.kernels.winograd import FP16_TILE_SIZES
from tests.support.layers import (
    FP64_OPS,
    create_random_conv,
    create_random_norm,
    move_to_device,
    pack_norm,
)
from tests.support.models import compute_relative_error
from tests.support.processes import COMPILER_ENVIRONMENT, run_python

pytest.importorskip("triton")

from hfi.kernels.cuda.conv.base import Gpu
from hfi.kernels.cuda.conv.selection import ALGORITHMS
from hfi.kernels.cuda.ops import CudaOps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAPABILITY = torch.cuda.get_device_capability() if DEVICE == "cuda" else (9, 0)
TOLERANCES = {0: 1e-3, 4: 2e-3, 6: 5e-3}  # by Winograd tile size
HOPPER_NAMES = [name for name in ALGORITHMS if name.startswith("hopper")]
# The interpreter takes seconds for each Winograd layer.
slow_without_gpu = pytest.mark.slow if DEVICE == "cpu" else pytest.mark.gpu


def create_ops(name):
    if name in HOPPER_NAMES and CAPABILITY[0] != 9:
        pytest.skip("needs a Hopper GPU, or the interpreter")
    return CudaOps(DEVICE, torch.float16, lambda *_: ALGORITHMS[name])


def assert_matches_reference(name, shape, batch_size=2, mean=0.5, deviation=1.0, bias=0.0):
    """Compares the output and, through a following GroupNorm, the moments."""
    torch.manual_seed(0)
    x = torch.randn(batch_size, shape.in_channels, shape.height, shape.width)
    x = (x * deviation + mean).half()
    conv = create_random_conv(*shape[:3], kind=shape.kind, relu=shape.has_relu)
    conv = replace(conv, bias=(conv.bias + bias).half().float())
    norm = create_random_norm(shape.in_channels, 2) if shape.has_norm else None
    residual = torch.randn(batch_size, *shape.output_shape).half() if shape.has_residual else None
    next_norm = create_random_norm(shape.out_channels, 2 if shape.out_channels > 3 else 1)

    def run_layer(ops):
        inputs = (
            Activation(move_to_device(ops, x)),
            ops.pack_weights(conv),
            pack_norm(ops, norm),
            move_to_device(ops, residual),
        )
        return ops.apply_conv(*inputs)

    ops, tolerance = create_ops(name), TOLERANCES[ALGORITHMS[name].winograd_tile_size]
    actual, expected = run_layer(ops), run_layer(FP64_OPS)
    assert compute_relative_error(actual.values, expected.values) < tolerance
    normalized = ops.apply_norm(actual, pack_norm(ops, next_norm))
    expected_normalized = FP64_OPS.apply_norm(Activation(actual.values.cpu().double()), next_norm)
    assert compute_relative_error(normalized, expected_normalized) < 1e-3


@pytest.mark.parametrize(
    "shape",
    [
        ConvShape(64, 128, 3, "same", 9, 17, has_norm=True, has_residual=True),
        ConvShape(128, 128, 3, "same", 16, 16, has_relu=True),
        ConvShape(64, 128, 3, "up", 5, 11),
        ConvShape(64, 128, 3, "down", 18, 6),
        ConvShape(128, 256, 1, "same", 3, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", HOPPER_NAMES)
def test_implicit_gemm_matches_reference(name, shape):
    assert_matches_reference(name, shape)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("narrow-input", ConvShape(3, 128, 3, "same", 11, 14)),
        ("narrow-input", ConvShape(3, 64, 3, "same", 1, 131, has_relu=True)),
        ("narrow-output", ConvShape(128, 3, 3, "same", 11, 14, has_norm=True)),
        ("narrow-output", ConvShape(64, 3, 3, "same", 131, 1, has_norm=True)),
    ],
    ids=str,
)
def test_narrow_convolutions_match_reference(name, shape):
    assert_matches_reference(name, shape)


@slow_without_gpu
@pytest.mark.parametrize(
    "shape",
    [
        ConvShape(128, 64, 3, "same", 7, 5, has_norm=True, has_residual=True),
        ConvShape(64, 192, 3, "same", 1, 1),
        ConvShape(64, 64, 3, "up", 7, 3),  # with F(6x6), two phases of the last tile are empty
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["winograd-4x4", "winograd-6x6"])
def test_winograd_matches_reference(name, shape):
    assert_matches_reference(name, shape)


def test_winograd_splits_a_batch_that_exceeds_the_workspace(monkeypatch):
    monkeypatch.setattr("hfi.kernels.cuda.conv.winograd.WORKSPACE_BYTES", 1)
    monkeypatch.setattr("hfi.kernels.cuda.conv.winograd._MIN_PROGRAM_COUNT", 1)
    shape = ConvShape(64, 64, 3, "same", 5, 3, has_norm=True, has_residual=True)
    assert_matches_reference("winograd-4x4", shape)


@slow_without_gpu
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, ConvShape(64, 128, 3, "up", 4, 4)) for name in [*HOPPER_NAMES, "cudnn"]),
        *(
            (name, shape)
            for name in ("winograd-4x4", "winograd-6x6")
            for shape in (
                ConvShape(64, 64, 3, "up", 4, 4),
                ConvShape(64, 64, 3, "same", 4, 5, has_norm=True),
            )
        ),
        ("narrow-output", ConvShape(64, 3, 3, "same", 4, 5, has_norm=True)),
    ],
    ids=str,
)
def test_algorithms_hold_on_the_range_of_sdxl_streams(name, shape):
    assert_matches_reference(name, shape, batch_size=1, mean=6000, deviation=2000, bias=30)


@pytest.mark.parametrize("name", [HOPPER_NAMES[-1], "narrow-input"])
def test_fused_relu_propagates_nan(name):
    ops, channels = create_ops(name), 3 if name == "narrow-input" else 64
    x, conv = torch.randn(2, channels, 4, 4), create_random_conv(channels, 64, relu=True)
    x[0, 0, 0, 0] = torch.nan
    y = ops.apply_conv(Activation(move_to_device(ops, x)), ops.pack_weights(conv)).values
    assert y[0, :, :2, :2].isnan().all()
    assert y[1].isfinite().all()


def test_is_supported_excludes_layers_that_an_algorithm_cannot_run():
    def list_supported(shape, capability=(8, 0), memory_bytes=40 * 2**30):
        gpu = Gpu(capability, memory_bytes)
        return [name for name, each in ALGORITHMS.items() if each.is_supported(shape, gpu)]

    wide = ConvShape(256, 256, 3, "same", 64, 64, has_norm=True)
    assert list_supported(wide) == ["cudnn", "winograd-4x4", "winograd-6x6"]
    assert list_supported(wide, memory_bytes=5 * 2**30) == ["cudnn"]
    assert list_supported(wide._replace(kind="down"), (9, 0)) == ["cudnn", *HOPPER_NAMES]
    assert list_supported(wide._replace(kind="down", height=7), (9, 0)) == ["cudnn"]
    assert list_supported(wide._replace(in_channels=160), (9, 0)) == ["cudnn"]


@slow_without_gpu
@pytest.mark.parametrize("kind", ["same", "up"])
@pytest.mark.parametrize("tile_size", FP16_TILE_SIZES)
def test_emulation_rounds_like_the_winograd_kernels(tile_size, kind):
    torch.manual_seed(0)
    x, conv = torch.randn(1, 128, 4, 5).half(), create_random_conv(128, 128, kind=kind)
    kernels, emulated, exact = (
        ops.apply_conv(Activation(move_to_device(ops, x)), ops.pack_weights(conv)).values
        for ops in (
            create_ops(f"winograd-{tile_size}x{tile_size}"),
            Fp16Emulation(tile_size),
            FP64_OPS,
        )
    )
    assert compute_relative_error(emulated, kernels) < compute_relative_error(kernels, exact) / 2


@pytest.mark.slow
def test_kernels_compile_for_each_architecture_without_spills():
    code = "from tests.support.triton_targets import compile_kernels; compile_kernels()"
    builds = [json.loads(line) for line in run_python(code, env=COMPILER_ENVIRONMENT).splitlines()]
    assert [build for build in builds if build["stack_bytes"]] == []
    targets = {build["kernel"]: set() for build in builds}
    for build in builds:
        targets[build["kernel"]].add(build["target"])
    assert targets.pop("implicit_gemm_kernel") == {90}
    assert len(targets) == 12
    assert all(found == {80, 89, 90} for found in targets.values())
