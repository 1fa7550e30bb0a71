"""A roofline model of both A100s, for TensorRT's kernels and for our own. Not a measurement."""

from typing import NamedTuple

from hfi.backends.batch_policy import compute_max_batch_size
from hfi.benchmarks.latency.case import BenchmarkCase
from hfi.benchmarks.latency.kernel_model import Kernel, Roofline, list_stage_kernels
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16
from hfi.export.build_log import Build, Layer, inspect_build
from hfi.export.graphs import get_or_export_graph
from hfi.kernels.cuda.conv.base import Gpu
from hfi.kernels.winograd import FP16_TILE_SIZES
from hfi.models import storage
from hfi.models.registry import resolve_sources
from hfi.models.traced import Traced

ROOFLINES = {
    "A100 40 GB": Roofline(Gpu((8, 0), 40 * 2**30), 312e12, 1.555e12),
    "A100 80 GB": Roofline(Gpu((8, 0), 80 * 2**30), 312e12, 2.039e12),
}
_VIEW_COUNT = 2  # passes in one HFI sample


class Estimate(NamedTuple):
    name: str
    gpu: str
    seconds: float  # for one sample, as is `flops`
    flops: float
    kernel_count: int
    activation_bytes: int | None
    batch_size: int  # in passes


def count_layer_flops(layer: Layer) -> int:
    """Of a convolution or a matrix product. Other kernels are bound by memory."""
    if not layer.is_product:
        return 0
    (out, *_), first = layer.outputs, layer.inputs[0]
    if not layer.is_convolution:  # (..., M, K) @ (..., K, N), where either side may be a weight
        operands = [
            t for t in (*layer.inputs, *layer.constants) if min(t.shape[-2:], default=1) > 1
        ]
        left, right = ((t.shape[-2] * t.shape[-1]) for t in operands[:2])
        return int(
            2 * out.element_count * round((left * right / (out.shape[-2] * out.shape[-1])) ** 0.5)
        )
    kernel = max(layer.constants, key=lambda tensor: tensor.element_count)
    # A transposed convolution applies its whole kernel at each input, the usual at each output.
    smaller = min(first, out, key=lambda tensor: tensor.shape[2])
    return 2 * kernel.element_count * smaller.element_count // smaller.shape[1]


def list_build_kernels(build: Build) -> list[Kernel]:
    kernels = []
    for layer in build.layers:
        tensors = [*{*layer.inputs, *layer.constants}, *layer.outputs]  # one may be listed twice
        is_fp32 = layer.is_product and layer.inputs[0].dtype == "Float"
        kernels.append(
            Kernel(count_layer_flops(layer), sum(tensor.byte_count for tensor in tensors), is_fp32)
        )
    return kernels


def estimate_latency(setup: BenchmarkCase) -> list[Estimate]:
    """Our backends and the plain export, each in FP16 at a full batch."""
    store, size = ArtifactStore(setup.artifacts), setup.size
    autoencoder = storage.load_autoencoder(store, resolve_sources(setup.ae)[0])
    distance = storage.load_distance(store, setup.distance)
    stages = [*autoencoder.stages, *distance.stages]
    calls = [*stages, distance.stages[0]]  # VGG runs on the image and on its reconstruction
    batch_size = min(compute_max_batch_size(stage, size, FP16) for stage in stages)
    built = {
        s: inspect_build(
            get_or_export_graph(store, s, size, FP16), s.get_input_shapes(size), batch_size
        )
        for s in stages
    }
    tensorrt_builds = {
        "hfi-engine, tensorrt": [built[stage] for stage in calls],
        "plain export, TensorRT": [
            inspect_build(setup.get_or_export_plain_graph(), {"image": (3, size, size)}, batch_size)
        ],
    }

    def summarize(name: str, gpu: str, kernels: list[Kernel], memory: int | None) -> Estimate:
        samples = batch_size / _VIEW_COUNT
        seconds = ROOFLINES[gpu].compute_seconds(kernels)
        total_flops = sum(k.flops for k in kernels)
        return Estimate(
            name, gpu, seconds / samples, total_flops / samples, len(kernels), memory, batch_size
        )

    estimates = []
    for gpu, roofline in ROOFLINES.items():
        # A traced autoencoder runs diffusers' kernels, which are not modeled.
        for tile in () if isinstance(stages[0], Traced) else FP16_TILE_SIZES:
            kernels = [
                kernel
                for stage in calls
                for kernel in list_stage_kernels(stage, size, batch_size, tile, roofline)
            ]
            estimates.append(summarize(f"hfi-engine, torch, F({tile}x{tile})", gpu, kernels, None))
        for name, builds in tensorrt_builds.items():
            kernels = [kernel for build in builds for kernel in list_build_kernels(build)]
            estimates.append(summarize(name, gpu, kernels, max(b.activation_bytes for b in builds)))
    return estimates
