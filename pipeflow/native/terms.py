"""The intrinsics behind elementwise expressions and strided copies."""

from typing import Any, Literal, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pipeflow.native.intrinsics import _pointer, intrinsic
from pipeflow.native.lowering import Call, Operand, register_type, value_of

Kind: TypeAlias = Literal["scalar", "column", "array"]

_INT64 = ir.IntType(64)


def evaluator(term: Call, kinds: tuple[Kind, ...]) -> Any:
    """An intrinsic `(row, y, x, arrays)` that stores one value of `term` in `arrays[0][row.target + y * width + x]`.

    Operand n is the row's field `value{n}` if it is a scalar. Otherwise it is the next array's element
    `offset{n} + y * stride{n} + x`, without the x for a column.
    """

    @intrinsic
    def evaluate(typing: Any, row: Any, y: Any, x: Any, arrays: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def field(name: str, kind: Any = _INT64) -> Any:
                return builder.load(cgutils.get_record_member(builder, values[0], row.offset(name), kind))

            def element(n: int, offset: str, stride: str, x: Any, dtype: np.dtype[Any]) -> Any:
                index = builder.add(builder.add(field(offset), builder.mul(values[1], field(stride))), x)
                array = builder.extract_value(values[3], n)
                return _pointer(context, builder, arrays[n], array, index, register_type(dtype), 1)

            def load(operand: Operand) -> Any:
                n = operand.number
                if kinds[n] == "scalar":
                    return field(f"value{n}", register_type(operand.dtype))
                array, x = 1 + n - kinds[:n].count("scalar"), values[2] if kinds[n] == "array" else _INT64(0)
                return builder.load(element(array, f"offset{n}", f"stride{n}", x, operand.dtype))

            builder.store(value_of(term, builder, load), element(0, "target", "width", values[2], term.dtype))
            return context.get_dummy_value()

        return types.void(row, types.int64, types.int64, arrays), generate

    return evaluate


@intrinsic
def copy_run(typing: Any, target: Any, to: Any, source: Any, at: Any, count: Any) -> Any:
    """`target[to:to+count] = source[at:at+count]`, by `memcpy`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_data_type(target.dtype)
        ends = [_pointer(context, builder, target, values[n], values[n + 1], kind, 1) for n in (0, 2)]
        cgutils.raw_memcpy(builder, *ends, values[4], context.get_abi_sizeof(kind))
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.int64), generate
