"""A vector type for Numba.

Numba's loop vectorizer cannot keep a block of accumulators in registers, which a fast GEMM
requires. These are LLVM's generic vectors, with no processor-specific instruction: LLVM lowers them
to AVX-512, AVX2 or NEON. Indices are float offsets into a flat array and are not checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

Floats = NDArray[np.float32]  # flat and contiguous

LANES = 16  # floats in a cache line; every channel count is padded to a multiple of it
HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
_REGISTER_LANES = 16 if HAS_AVX512 else 8  # floats

_F32, _I32 = ir.FloatType(), ir.IntType(32)
_FMA_FLAGS = ("contract",)  # lets a * b + c become one instruction, and nothing else


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.llvm = ir.VectorType(_F32, lanes)
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _emit_address(
    context: Any, builder: Any, numba_type: Any, array: Any, index: Any, pointee_type: Any
) -> Any:
    data = context.make_array(numba_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee_type.as_pointer())


def _create_constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def _broadcast_to_vector(
    context: Any, builder: Any, value: Any, numba_type: Any, vector: Vector
) -> Any:
    if isinstance(numba_type, Vector):
        return value
    value = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(ir.Constant(vector.llvm, None), value, _I32(0))
    return builder.shuffle_vector(
        first, first, _create_constant(ir.VectorType(_I32, vector.lanes), 0)
    )


def create_vector_intrinsics(lanes: int) -> tuple[Any, Any]:
    """Create `load(array, index)` and `splat(number)` for vectors of `lanes` floats."""
    vector = Vector(lanes)

    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            address = _emit_address(context, builder, array, args[0], args[1], vector.llvm)
            return builder.load(address, align=4)

        return vector(array, types.intp), generate_code

    @intrinsic
    def splat(_: Any, number: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return _broadcast_to_vector(context, builder, args[0], number, vector)

        return vector(number), generate_code

    return load, splat


load, splat = create_vector_intrinsics(LANES)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _emit_address(context, builder, array, args[0], args[1], vector.llvm)
        builder.store(args[2], address, align=4)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def store_nontemporal(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a whole, aligned cache line without first reading it from memory.

    Other threads see it after this one's next lock, such as the GIL at a kernel's end.
    """

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _emit_address(context, builder, array, args[0], args[1], vector.llvm)
        instruction = builder.store(args[2], address, align=4 * LANES)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch a cache line into L2. An index out of range is harmless."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _emit_address(context, builder, array, args[0], args[1], ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(2), _I32(1)])

    return types.void(array, types.intp), generate_code


def _create_elementwise_intrinsic(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Create an elementwise intrinsic on a vector and another vector or a scalar."""

    @intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            a = _broadcast_to_vector(context, builder, args[0], left, vector)
            return emit(builder, a, _broadcast_to_vector(context, builder, args[1], right, vector))

        return vector(left, right), generate_code

    return apply_operation


def _overload_operator(python_operator: Any, instruction: str) -> None:
    apply_operation = _create_elementwise_intrinsic(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FMA_FLAGS)
    )

    @overload(python_operator, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply_operation(left, right)
        return None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")

# Both propagate a NaN in the left operand, so that it reaches the check on the result.
maximum = _create_elementwise_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a)
)
minimum = _create_elementwise_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a)
)

_ROUNDING_BIAS = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127 in the lowest bits
_LOG2_E = math.log2(math.e)


@intrinsic
def _shift_to_exponent(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        integers = ir.VectorType(_I32, vector.lanes)
        shifted = builder.shl(builder.bitcast(args[0], integers), _create_constant(integers, 23))
        return builder.bitcast(shifted, vector.llvm)

    return vector(vector), generate_code


@njit(inline="always")
def exp(x: Any) -> Any:
    """e^x to 3e-7 near 0, clamped to [e^-60, e^60] so that no product with it is denormal."""
    power = minimum(maximum(x, -60.0), 60.0) * _LOG2_E
    rounded = power + _ROUNDING_BIAS
    f = power - (rounded - _ROUNDING_BIAS)  # in [-0.5, 0.5]; a minimax polynomial gives 2^f
    high = (f * 1.3276472e-3 + 9.6755410e-3) * f + 5.5507133e-2
    polynomial = ((high * f + 0.24022120) * f + 0.69314697) * f + 1.0000001
    return polynomial * _shift_to_exponent(rounded)


def create_matrix_product(matrix: NDArray[Any]) -> Any:
    """Create `f(source, start, stride, target, start, stride)`: target = matrix @ source.

    The product is unrolled over vectors. Zeros cost nothing, and two rows that differ only in the
    signs of their odd columns, as Winograd's do, share all but their last addition.
    """
    vector = Vector(_REGISTER_LANES).llvm

    def emit_dot_product(builder: Any, row: NDArray[np.float64], inputs: list[Any]) -> Any:
        accumulator = _create_constant(vector, -0.0)  # the one zero that LLVM may drop from a sum
        for weight, value in zip(row, inputs, strict=True):
            if weight:
                term = builder.fmul(
                    value, _create_constant(vector, float(weight)), flags=_FMA_FLAGS
                )
                accumulator = builder.fadd(accumulator, term, flags=_FMA_FLAGS)
        return accumulator

    @intrinsic
    def apply_matrix(_: Any, source: Any, i: Any, di: Any, target: Any, j: Any, dj: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
            def emit_element_address(
                numba_type: Any, array: Any, start: Any, stride: Any, n: int, lane: int
            ) -> Any:
                index = builder.add(start, builder.mul(stride, stride.type(n)))
                index = builder.add(index, index.type(lane))
                return _emit_address(context, builder, numba_type, array, index, vector)

            # A whole cache line for each input would not fit in the registers.
            for lane in range(0, LANES, _REGISTER_LANES):
                x = [
                    builder.load(
                        emit_element_address(source, args[0], args[1], args[2], n, lane), align=4
                    )
                    for n in range(matrix.shape[1])
                ]
                for n, row in enumerate(matrix):
                    is_negated = row[1::2].sum() < 0
                    even = emit_dot_product(builder, row[::2], x[::2])
                    odd = emit_dot_product(
                        builder, -row[1::2] if is_negated else row[1::2], x[1::2]
                    )
                    y = (builder.fsub if is_negated else builder.fadd)(even, odd, flags=_FMA_FLAGS)
                    builder.store(
                        y, emit_element_address(target, args[3], args[4], args[5], n, lane), align=4
                    )

        index = types.intp
        return types.void(source, index, index, target, index, index), generate_code

    return apply_matrix
