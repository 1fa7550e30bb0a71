"""Compiles, for real GPUs, each launch that `CudaOps` makes. No kernel is run."""

import json
import re
import subprocess
from functools import partial
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.autotuner import create_random_layer
from hfi.kernels.cuda.conv.base import Gpu
from hfi.kernels.cuda.conv.selection import ALGORITHMS
from hfi.kernels.cuda.ops import CudaOps
from hfi.kernels.filters import View
from tests.support.layers import GAUSSIAN, create_random_conv, create_random_norm, run_conv_layer

MAX_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # for one program
LAYERS = [
    ConvShape(256, 256, 3, "same", 9, 16, has_norm=True, has_residual=True),
    ConvShape(256, 256, 3, "same", 16, 16, has_norm=True, has_residual=True),
    ConvShape(256, 256, 3, "up", 16, 16),
    ConvShape(128, 128, 3, "down", 32, 32),
    ConvShape(3, 128, 3, "same", 16, 16),
    ConvShape(128, 3, 3, "same", 16, 16, has_norm=True),
]


def compile_launch(compiled_keys, kernel, *arguments, num_warps=4, num_stages=3, **keywords):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):  # specialize as Triton's launcher does
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        is_aligned = type(value) is int and value % 16 == 0 and not parameter.do_not_specialize
        if is_aligned or isinstance(value, torch.Tensor):
            attributes[index,] = [["tt.divisibility", 16]]
    if (key := repr((kernel.__name__, signature, constants))) in compiled_keys:
        return
    compiled_keys.add(key)
    for target in (90,) if kernel.__name__ == "implicit_gemm_kernel" else MAX_SHARED_BYTES:
        source = ASTSource(kernel, signature, constants, attributes)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        options["enable_fp_fusion"] = keywords["enable_fp_fusion"]  # off by default in Triton 3.10
        compiled = triton.compile(source, GPUTarget("cuda", target, 32), options)
        assert compiled.metadata.shared <= MAX_SHARED_BYTES[target]
        usage = read_resource_usage(compiled.asm["cubin"])
        print(json.dumps({"kernel": kernel.__name__, "target": target, **usage}), flush=True)


def read_resource_usage(cubin):
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {"registers": int(usage[1]), "stack_bytes": int(usage[2])}


def compile_kernels():
    compiled_keys = set()
    triton.JITFunction.__getitem__ = lambda kernel, _: partial(
        compile_launch, compiled_keys, kernel
    )
    for shape in LAYERS:
        conv, inputs = create_random_layer(shape, 1, torch.device("cpu"))
        for algorithm in ALGORITHMS.values():
            if algorithm.is_supported(shape, Gpu((9, 0), 2**36)):
                conv.run_conv(algorithm, shape, inputs)
    ops, x = CudaOps("cpu", torch.float16), torch.randn(1, 128, 16, 16).half()
    ops.compute_views(torch.zeros(1, 16, 16, 3, dtype=torch.uint8), (View(), View((GAUSSIAN,))))
    spatial = create_random_norm(128, 32, silu=False, modulation=create_random_conv(4, 256, 1))
    run_conv_layer(
        ops, x, create_random_conv(128, 3, relu=True), spatial, latent=torch.randn(1, 4, 2, 2)
    )
    ops.compute_attention(x, x)
    ops.apply_max_pool(x)
    ops.compute_lpips(x, x, torch.rand(128))
