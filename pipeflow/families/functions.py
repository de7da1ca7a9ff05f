"""The functions of elementwise expressions: their result types, as DALI has them, and their NumPy forms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array, saturated
from pipeflow.native.lowering import COMPARISONS, Call, Operand

BOOL, FLOAT = np.dtype(np.bool_), np.dtype(np.float32)

# Integers become float32 for these.
_REAL: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("divide", "fabs", "floor", "ceil", "sqrt", "cbrt", "exp", "atan2")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
}
_BITWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "invert", "left_shift", "right_shift")}
}
_ON_BOOLS = {"and", "or", "xor", "invert", "multiply", "min", "max", "where", *COMPARISONS}


def _quotient(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _pow(a: Array, b: Array) -> Any:
    return np.pow(a, b) if a.dtype.kind == "f" else np.pow(a, np.maximum(b, 0)) * (b >= 0)


_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "negative", "abs", "where", *COMPARISONS)},
    **_REAL,
    **_BITWISE,
    "quotient": _quotient,
    "remainder": np.fmod,
    "pow": _pow,
    "min": lambda a, b: np.where(a < b, a, b),
    "max": lambda a, b: np.where(a > b, a, b),
}


def promoted(first: np.dtype[Any], second: np.dtype[Any]) -> np.dtype[Any]:
    """As in NumPy, except that integers never widen a float, nor become one."""
    if (first.kind == "f") != (second.kind == "f"):
        return first if first.kind == "f" else second
    common = np.promote_types(first, second)
    return np.dtype(np.int64) if common.kind == "f" and first.kind != "f" else common


def call(function: str, *terms: Operand | Call) -> Call:
    """The term for a function of others. The first of "where" is a bool."""
    dtype = functools.reduce(promoted, (term.dtype for term in terms))
    if dtype == BOOL and function not in _ON_BOOLS:
        raise TypeError("the operands are all bools. Use & | ^ ~ for logic, or cast one to a number")
    if function in _BITWISE and dtype.kind == "f":
        raise TypeError(f"the operands must be integers or bools, not {dtype}")
    working = FLOAT if function in _REAL and dtype.kind != "f" else dtype
    return Call(function, terms, working, BOOL if function in COMPARISONS else working)


def cast(term: Operand | Call, dtype: np.dtype[Any]) -> Call:
    """The term in another type, rounded and clamped."""
    return Call("cast", (term,), term.dtype, dtype)


def computed(term: Operand | Call, operands: Sequence[Array]) -> Array:
    """A term's value from NumPy."""
    if isinstance(term, Operand):
        return operands[term.number]
    values = [computed(part, operands) for part in term.terms]
    if term.function == "cast":
        return np.asarray(saturated(np, values[0], term.dtype))
    return np.asarray(_NUMPY[term.function](*(value.astype(term.working, copy=False) for value in values)))
