"""Arithmetic on nodes, and the functions of `pipeflow.math`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from pipeflow.custom import DataNode, DeviceName, Numbers, PerSample, as_node, calling, operator
from pipeflow.families.expression import BOOL, FLOAT, Call, Operand, call, cast, expression
from pipeflow.graph.syntax import implements
from pipeflow_operators.tensor.compare_text import compare_text

Value: TypeAlias = PerSample[Numbers]

_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "negative": "-",
    "multiply": "*",
    "divide": "/",
    "quotient": "//",
    "pow": "**",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "invert": "~",
    "left_shift": "<<",
    "right_shift": ">>",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}


@implements("arithmetic")
def apply(function: str, *values: Value) -> DataNode:
    with calling(f"operator {_SYMBOLS[function]}" if function in _SYMBOLS else f"math.{function}"):
        if function in ("equal", "not_equal") and isinstance(text := values[1], str | bytes):
            return compare_text(as_node(values[0]), text, equal=function == "equal")
        if function == "pow" and type(values[1]) in (int, float) and values[1] == 2:
            return expression(_squared, *values)
        return expression(lambda *terms: call(function, *terms), *values)


def _squared(base: Operand, exponent: Operand) -> Call:
    """A multiplication vectorises, and the C library's `pow` does not."""
    widened = cast(base, call("pow", base, exponent).dtype)
    return call("multiply", widened, widened)


def as_real(term: Operand | Call) -> Operand | Call:
    return term if term.dtype.kind == "f" else cast(term, FLOAT)


def function_of_one(name: str, meaning: str) -> Callable[[Value], DataNode]:
    def function(input: Value) -> DataNode:
        return apply(name, input)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning} of each element."
    return function


def rsqrt(input: Value) -> DataNode:
    """One over the square root of each element."""
    with calling("math.rsqrt"):
        return expression(lambda x, one: call("divide", one, call("sqrt", x)), input, 1)


def fpow(base: Value, exponent: Value) -> DataNode:
    """`base ** exponent`, as floats."""
    with calling("math.fpow"):
        return expression(lambda a, b: call("pow", as_real(a), as_real(b)), base, exponent)


def power(base: Value, exponent: Value) -> DataNode:
    """`base ** exponent`. An integer to a negative power is 0."""
    return apply("pow", base, exponent)


def atan2(y: Value, x: Value, /) -> DataNode:
    """The angle of the point (x, y)."""
    return apply("atan2", y, x)


def minimum(left: Value, right: Value) -> DataNode:
    """The smaller of each pair."""
    return apply("min", left, right)


def maximum(left: Value, right: Value) -> DataNode:
    """The larger of each pair."""
    return apply("max", left, right)


def clamp(value: Value, lo: Value, hi: Value) -> DataNode:
    """Each element, but at least `lo` and at most `hi`."""
    with calling("math.clamp"):
        return expression(lambda x, low, high: call("min", high, call("max", low, x)), value, lo, hi)


def where(condition: Value, if_true: Value, if_false: Value) -> DataNode:
    """Choose element by element. Unlike with `fn.cond`, both sides are computed for every sample."""
    with calling("math.where"):
        chosen = as_node(condition)
        chosen = chosen if chosen.spec.dtype == BOOL else apply("not_equal", chosen, False)
        return expression(lambda *terms: call("where", *terms), chosen, if_true, if_false)


def _in_float32(function: str, *values: Any, **options: Any) -> DataNode:
    return expression(lambda *terms: call(function, *(cast(term, FLOAT) for term in terms)), *values, **options)


@operator(gpu=True)
def tensor_add_tensor_float(
    first: DataNode, second: DataNode, /, *, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """`first + second`, computed in float32.

    >>> fn.tensor_add_tensor_float(images, images)
    """
    return _in_float32("add", first, second, device=device, name=name)


@operator(gpu=True)
def tensor_mul_scalar_float(
    data: DataNode, /, *, scalar: PerSample[float] = 1.0, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """`data * scalar`, computed in float32.

    >>> fn.tensor_mul_scalar_float(images, scalar=0.5)
    """
    factor = scalar if isinstance(scalar, DataNode) else np.float32(scalar)
    return _in_float32("multiply", data, factor, device=device, name=name)
