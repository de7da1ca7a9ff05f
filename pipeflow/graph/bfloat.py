"""bfloat16 is only stored. Operators compute in float32, and this puts casts around them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from pipeflow.core.dtypes import DALIDataType, is_bfloat16, names_bfloat16
from pipeflow.graph.node import DataNode
from pipeflow.graph.syntax import _use

F = TypeVar("F", bound=Callable[..., Any])

# These only pass values on, or their `dtype` says what the data already is.
_UNTOUCHED = {"cast", "cast_like", "reinterpret", "external_source", "ragged", "decoders.numpy", "keep_if", "pack"}
_UNTOUCHED |= {"random_apply", "cond", "switch"}  # the operators in their branches widen for themselves


def takes_bfloat16(operator: str) -> bool:
    return operator in _UNTOUCHED or operator.startswith("readers.") or operator.endswith("_function")


def through_float32(function: F) -> F:
    """Let an operator take bfloat16 inputs and `dtype`. What it makes of those in float32 is rounded to bfloat16."""

    @functools.wraps(function)
    def widened(*inputs: Any, **arguments: Any) -> Any:
        dtype = arguments.get("dtype")
        asked = names_bfloat16(dtype)
        if not (asked or any(map(_is_bfloat16, (*inputs, *arguments.values())))):
            return function(*inputs, **arguments)
        # As in torch, a wider array among the inputs keeps the result wide, and a scalar does not.
        arrays = [value.spec.dtype for value in inputs if isinstance(value, DataNode) and value.spec.ndim]
        keeps = dtype is None and any(map(_is_bfloat16, inputs)) and not any(kind.kind == "f" for kind in arrays)
        arguments = {name: _wide(value) for name, value in arguments.items()} | ({"dtype": np.float32} if asked else {})
        result = function(*map(_wide, inputs), **arguments)
        if not (asked or keeps):
            return result
        # Further outputs, such as sizes and boxes, would lose too much.
        return type(result)([_narrow(result[0]), *result[1:]]) if type(result) in (list, tuple) else _narrow(result)

    return cast(F, widened)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, DataNode) and is_bfloat16(value.spec.dtype)


def _wide(value: Any) -> Any:
    return _use("cast", value, dtype=np.float32) if _is_bfloat16(value) else value


def _narrow(value: Any) -> Any:
    is_single = isinstance(value, DataNode) and value.spec.dtype == np.float32
    return _use("cast", value, dtype=DALIDataType.BFLOAT16) if is_single else value
