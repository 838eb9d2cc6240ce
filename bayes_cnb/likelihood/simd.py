"""A 128-byte SIMD vector type for Numba kernels: 16 lanes of float64 or 32 lanes of float32.

LLVM does not vectorize short loops over the classes. This type maps directly onto LLVM's vector
instructions, which are lowered to the instruction set of the host processor.
"""

import ctypes
import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model
from numpy.typing import DTypeLike

_VECTOR_BYTES = 128
_CACHE_LINE_BYTES = 64
_INDEX_TYPE = ir.IntType(32)
_FAST_MATH_FLAGS = ("contract",)  # permits fused multiply-add

intrinsic: Any = extending.intrinsic  # its annotations wrongly keep the `typing_context` parameter


class _VectorType(types.Type):
    def __init__(self, element_type: types.Float) -> None:
        super().__init__(f"vector({element_type})")
        self.element_type = element_type

    @property
    def llvm_type(self) -> ir.VectorType:
        bit_width = self.element_type.bitwidth
        scalar_type = ir.DoubleType() if bit_width == 64 else ir.FloatType()
        return ir.VectorType(scalar_type, 8 * _VECTOR_BYTES // bit_width)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def allocate_aligned(*shape: int, dtype: DTypeLike = float) -> np.ndarray:
    """Return zeros aligned to a cache line, with the last axis padded to whole vectors."""
    item_size = np.dtype(dtype).itemsize
    shape = (*shape[:-1], shape[-1] + -shape[-1] % (_VECTOR_BYTES // item_size))
    buffer = np.zeros(math.prod(shape) * item_size + _CACHE_LINE_BYTES, np.uint8)
    # `buffer.ctypes.data` would take longer than the allocation.
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    return np.ndarray(shape, dtype, buffer, offset=-address % _CACHE_LINE_BYTES)


def pad_to_lanes(values: np.ndarray, dtype: DTypeLike = float) -> np.ndarray:
    """Return an aligned copy of `values`, with the last axis zero-padded to whole vectors."""
    padded = allocate_aligned(*values.shape, dtype=dtype)
    padded[..., : values.shape[-1]] = values
    return padded


@intrinsic
def get_lane_count(typing_context: Any, matrix: Any) -> Any:
    """Return the number of elements of `matrix` that fit in one vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.intp, _VectorType(matrix.dtype).llvm_type.count)

    return types.intp(matrix), generate_code


@intrinsic
def load_vector(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return matrix[row, column : column + lane_count], without a bounds check."""
    vector_type = _VectorType(matrix.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments)
        return builder.load(pointer, align=4, typ=vector_type.llvm_type)

    return vector_type(matrix, types.intp, types.intp), generate_code


@intrinsic
def store_vector(typing_context: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write `vector` to matrix[row, column : column + lane_count], without a bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _get_pointer(context, builder, signature, arguments), align=4)

    return types.void(matrix, types.intp, types.intp, _VectorType(matrix.dtype)), generate_code


@intrinsic
def broadcast_scalar(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    vector_type = _VectorType(scalar)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = vector_type.llvm_type
        vector = builder.insert_element(llvm_type(None), arguments[0], _INDEX_TYPE(0))
        return _select_lanes(builder, vector, [0] * llvm_type.count)

    return vector_type(scalar), generate_code


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, by pairwise reduction."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        partial_sums = arguments[0]
        while partial_sums.type.count > 1:
            half_count = partial_sums.type.count // 2
            lower_half = _select_lanes(builder, partial_sums, range(half_count))
            upper_half = _select_lanes(builder, partial_sums, range(half_count, 2 * half_count))
            partial_sums = builder.fadd(lower_half, upper_half)
        return builder.extract_element(partial_sums, _INDEX_TYPE(0))

    return vector.element_type(vector), generate_code


def _select_lanes(builder: Any, vector: Any, indices: Any) -> Any:
    mask = ir.VectorType(_INDEX_TYPE, len(indices))(list(indices))
    return builder.shuffle_vector(vector, vector, mask)


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type = signature.args[0]
    matrix = context.make_array(array_type)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, matrix, arguments[1:3])
    return builder.bitcast(pointer, _VectorType(array_type.dtype).llvm_type.as_pointer())


def _register_operator(operation: Any, instruction: str) -> None:
    """Overload the binary `operation` on two vectors with the LLVM `instruction`."""

    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=_FAST_MATH_FLAGS)

        return left(left, right), generate_code

    # Numba requires the signature of the returned lambda, which has no annotations.
    @overload(operation)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        are_vectors = isinstance(left, _VectorType) and left == right
        return (lambda left, right: apply_instruction(left, right)) if are_vectors else None


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
