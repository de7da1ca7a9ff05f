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


@intrinsic
def transposed_quads(typing: Any, vectors: Any) -> Any:
    """A vector is four quads. Quad q of the four vectors makes a 4x4 matrix, and each of these is transposed."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        def mixed(first: Any, second: Any, *picks: int) -> Any:
            lanes = [quad + pick for quad in range(0, LANES, 4) for pick in picks]
            return builder.shuffle_vector(first, second, ir.VectorType(_INT32, LANES)(lanes))

        a, b, c, d = cgutils.unpack_tuple(builder, given[0])
        halves = [[mixed(*pair, n, LANES + n, n + 1, LANES + n + 1) for pair in ((a, b), (c, d))] for n in (0, 2)]
        rows = [mixed(*half, n, n + 1, LANES + n, LANES + n + 1) for half in halves for n in (0, 2)]
        return context.make_tuple(builder, vectors, rows)

    return vectors(vectors), generate


@intrinsic
def zipped(typing: Any, left: Any, right: Any) -> Any:
    """The lanes of two vectors in turns, as two vectors."""
    result = types.UniTuple(_vector, 2)

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        lanes = [lane + side for lane in range(LANES) for side in (0, LANES)]
        halves = (ir.VectorType(_INT32, LANES)(lanes[first : first + LANES]) for first in (0, LANES))
        return context.make_tuple(builder, result, [builder.shuffle_vector(*given, half) for half in halves])

    return result(_vector, _vector), generate


@intrinsic
def store_quads(typing: Any, values: Any, index: Any, stride: Any, count: Any, vector: Any) -> Any:
    """Store a vector's first `count` quads, from `values[index]` on and `stride` apart."""
    assert values.dtype == types.float32

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        array, at, step, wanted, whole = given
        for n in range(4):
            with builder.if_then(builder.icmp_signed(">", wanted, wanted.type(n))):
                quad = builder.shuffle_vector(whole, whole, ir.VectorType(_INT32, 4)(list(range(4 * n, 4 * n + 4))))
                builder.store(quad, _pointer(context, builder, values, array, at, quad.type, 4), align=4)
            at = builder.add(at, step)
        return context.get_dummy_value()

    return types.void(values, types.int64, types.int64, types.int64, _vector), generate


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
