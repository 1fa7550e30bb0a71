"""Each optimized operation against its reference. Without a GPU, Triton uses its interpreter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hfi.kernels.cpu.ops import CpuOps
from hfi.kernels.filters import Lowpass, View
from hfi.kernels.layers import Activation
from hfi.kernels.ops import Ops
from hfi.models.probes import create_extreme_images
from tests.support.layers import (
    FP64_OPS,
    GAUSSIAN,
    create_activation,
    create_random_conv,
    create_random_norm,
    move_to_device,
    pack_norm,
    run_conv_layer,
)
from tests.support.models import compute_relative_error
from tests.support.processes import COMPILER_ENVIRONMENT, run_python


def create_ops(name):
    if name == "numba":
        return CpuOps(3)
    pytest.importorskip("triton")
    from hfi.kernels.cuda.ops import CudaOps

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return CudaOps(device, torch.float16 if name == "triton-fp16" else torch.float32)


@pytest.fixture(params=["numba", "triton-fp32", "triton-fp16"])
def ops(request):
    torch.manual_seed(0)
    return create_ops(request.param)


def get_tolerance(ops):
    return 2e-3 if ops.dtype == torch.float16 else 5e-5


@pytest.mark.parametrize(
    ("shape", "out_channels", "options"),
    [
        ((2, 3, 9, 17), 70, {"relu": True}),
        ((1, 48, 17, 5), 3, {"needs_high_precision": True}),
        ((2, 16, 5, 7), 80, {"kind": "up"}),
        ((1, 16, 7, 4), 16, {"kind": "up", "needs_high_precision": True}),
        ((3, 20, 10, 22), 24, {"kind": "down"}),
        ((2, 4, 11, 9), 130, {"k": 1}),
        ((1, 16, 1, 1), 16, {}),
    ],
)
def test_conv_matches_reference(ops, shape, out_channels, options):
    x, conv = torch.randn(shape), create_random_conv(shape[1], out_channels, **options)
    assert compute_relative_error(
        run_conv_layer(ops, x, conv), run_conv_layer(FP64_OPS, x, conv)
    ) < get_tolerance(ops)


@settings(max_examples=60)
@given(
    st.tuples(
        st.integers(1, 3), st.sampled_from([4, 16, 40]), st.integers(1, 70), st.integers(2, 70)
    ),
    st.sampled_from([3, 64, 100]),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.integers(1, 9),
)
def test_cpu_fused_conv_matches_reference_for_any_shape_and_thread_count(
    shape, out_channels, k, needs_high_precision, thread_count
):
    torch.manual_seed(0)
    arguments = (
        torch.randn(shape) + 2,
        create_random_conv(shape[1], out_channels, k, needs_high_precision=needs_high_precision),
        create_random_norm(shape[1], 2),
        torch.randn(shape[0], out_channels, *shape[2:]),
    )
    actual = run_conv_layer(CpuOps(thread_count), *arguments)
    assert compute_relative_error(actual, run_conv_layer(FP64_OPS, *arguments)) < 5e-5


def test_upsampling_rewrite_is_exact():
    x, conv = torch.randn(1, 5, 4, 7).double(), create_random_conv(5, 6, kind="up")
    upsampled = torch.nn.functional.interpolate(x, scale_factor=2)
    expected = run_conv_layer(FP64_OPS, upsampled, replace(conv, kind="same"))
    assert compute_relative_error(run_conv_layer(FP64_OPS, x, conv), expected) < 1e-6


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (8000, 30), (0, 8000), (0, 1e-3)])
@pytest.mark.parametrize("silu", [True, False])
def test_norm_matches_reference_on_real_activation_ranges(ops, mean, std, silu):
    x = move_to_device(ops, torch.randn(2, 24, 13, 11) * std + mean).cpu()
    norm = create_random_norm(24, 4, silu=silu)
    actual = ops.apply_norm(create_activation(ops, x), pack_norm(ops, norm))
    assert compute_relative_error(
        actual, FP64_OPS.apply_norm(Activation(x.double()), norm)
    ) < get_tolerance(ops)


def test_conv_with_spatial_norm_and_residual_matches_reference(ops):
    norm = create_random_norm(24, 3, modulation=create_random_conv(4, 48, 1))
    x, latent = torch.randn(2, 24, 12, 20), torch.randn(2, 4, 3, 5)
    arguments = x, create_random_conv(24, 24), norm, x, latent
    assert compute_relative_error(
        run_conv_layer(ops, *arguments), run_conv_layer(FP64_OPS, *arguments)
    ) < get_tolerance(ops)


@pytest.mark.parametrize(("shape", "gain"), [((2, 40, 7, 17), 0.2), ((1, 64, 25, 23), 3000)])
def test_attention_matches_reference_with_logits_beyond_fp16_range(ops, shape, gain):
    x = move_to_device(ops, torch.randn(shape))
    queries = x.flip(2) * gain
    expected = Ops().compute_attention(queries.cpu().float(), x.cpu().float())
    assert compute_relative_error(ops.compute_attention(queries, x), expected) < get_tolerance(ops)


def test_max_pool_drops_an_odd_edge(ops):
    x = move_to_device(ops, torch.randn(2, 20, 9, 7))
    assert torch.equal(ops.apply_max_pool(x).cpu(), FP64_OPS.apply_max_pool(x.cpu()))


@pytest.mark.parametrize("channels", [64, 100, 512])
def test_lpips_matches_reference_with_zero_and_large_features(ops, channels):
    a, b = (move_to_device(ops, torch.randn(2, channels, 5, 7).relu() * 400) for _ in "ab")
    a[0, :, 0, 0] = b[0, :, 0, :2] = 0
    weight = torch.rand(channels)
    actual = ops.compute_lpips(a, b, weight.to(ops.device))
    assert compute_relative_error(actual, FP64_OPS.compute_lpips(a.cpu(), b.cpu(), weight)) < 1e-5


@pytest.mark.parametrize(
    "views",
    [
        (View(), View((GAUSSIAN,))),
        (View(), View(is_rotated=True), View(shift=3)),
        (View((GAUSSIAN, Lowpass.parse_spec("box:k=5")), shift=4, is_rotated=True),),
        (View((Lowpass.parse_spec("median"),)),),
    ],
)
def test_views_match_reference(ops, views):
    pixels = create_extreme_images(21)[[0, 3]]
    actual = ops.compute_views(pixels.to(ops.device), views).cpu()
    max_error = 5e-4 if ops.dtype == torch.float16 else 1e-6
    assert (actual - FP64_OPS.compute_views(pixels, views)).abs().max() < max_error


def test_relu_propagates_nan(ops):
    x = torch.randn(1, 16, 4, 4)
    x[0, 0, 0, 0] = torch.nan
    assert run_conv_layer(ops, x, create_random_conv(16, 16, relu=True)).isnan().any()


@pytest.mark.slow
def test_cpu_conv_matches_reference_without_avx512(tmp_path):
    code = """
import torch
from hfi.kernels.cpu.simd import HAS_AVX512
from hfi.kernels.cpu.ops import CpuOps
from tests.support.layers import FP64_OPS, create_random_conv, run_conv_layer
from tests.support.models import compute_relative_error
assert not HAS_AVX512
x, conv = torch.randn(1, 32, 19, 9), create_random_conv(32, 70)
print(compute_relative_error(run_conv_layer(CpuOps(2), x, conv), run_conv_layer(FP64_OPS, x, conv)))
"""
    environment = COMPILER_ENVIRONMENT | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    assert float(run_python(code, env=environment)) < 5e-5
