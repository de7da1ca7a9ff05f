"""Sixteen float32 as one value, for CPU kernels whose parallel form LLVM does not find by itself.

Vectors add, subtract and multiply, with each other or with a float32 on the right. LLVM splits them to fit the CPU.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from pipeflow.native.intrinsics import _pointer, intrinsic

LANES = 16

_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Vector(types.Type):  # type: ignore[misc]
    pass


_vector = _Vector("float32x16")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@intrinsic
def load(typing: Any, values: Any, index: Any) -> Any:
    """`values[index : index + LANES]`, from a contiguous float32 array."""
    assert values.dtype == types.float32

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_pointer(context, builder, values, given[0], given[1], _VECTOR, LANES), align=4)

    return _vector(values, types.int64), generate


@intrinsic
def gather(typing: Any, values: Any, index: Any, stride: Any) -> Any:
    """`values[index::stride][:LANES]`."""
    assert values.dtype == types.float32

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        vector, at = _VECTOR(None), given[1]
        for lane in range(LANES):
            value = builder.load(_pointer(context, builder, values, given[0], at, ir.FloatType(), 1))
            vector, at = builder.insert_element(vector, value, _INT32(lane)), builder.add(at, given[2])
        return vector

    return _vector(values, types.int64, types.int64), generate


@intrinsic
def store(typing: Any, values: Any, index: Any, vector: Any) -> Any:
    assert values.dtype == types.float32

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        builder.store(given[2], _pointer(context, builder, values, given[0], given[1], _VECTOR, LANES), align=4)
        return context.get_dummy_value()

    return types.void(values, types.int64, _vector), generate


@intrinsic
def zeros(typing: Any) -> Any:
    return _vector(), lambda context, builder, signature, given: _VECTOR(None)


@intrinsic
def square_root(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        prototype = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(cgutils.get_or_insert_function(builder.module, prototype, f"llvm.sqrt.v{LANES}f32"), given)

    return _vector(_vector), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        value, width = given[0], LANES
        while width := width // 2:
            picks = (ir.VectorType(_INT32, width)(list(range(first, first + width))) for first in (0, width))
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in picks))
        return builder.extract_element(value, _INT32(0))

    return types.float32(_vector), generate


def _define(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            other = given[1]
            if right == types.float32:
                lane = builder.insert_element(_VECTOR(None), other, _INT32(0))
                other = builder.shuffle_vector(lane, lane, ir.VectorType(_INT32, LANES)(None))
            return getattr(builder, instruction)(given[0], other, flags=["contract"])

        return _vector(left, right), generate

    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if left == _vector and right in (left, types.float32) else None

    overload(symbol, jit_options={"forceinline": True}, strict=False)(choose)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
