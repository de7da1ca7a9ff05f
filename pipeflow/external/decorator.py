"""Turning a function of one sample into an operator."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numba

from pipeflow.core.dtypes import DataType
from pipeflow.external.declared import Declared
from pipeflow.external.function import Call, emit_call
from pipeflow.graph.node import DataNode, DeviceName
from pipeflow.graph.registry import operator
from pipeflow.native.cache import announce_fallback

_COMMON = ("seed", "device", "name")


def sample_operator(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    num_outputs: int = 1,
    dtype: DataType | Sequence[DataType | None] | None = None,
    ndim: int | Sequence[int | None] | None = None,
    layout: str | Sequence[str | None] | None = None,
) -> Any:
    """Register a NumPy or Numba function of one sample as the operator `fn.<name>`, and return that.

    Any of its arguments may be a node, and then each call gets a copy of its own sample. A parameter `rng` gets a NumPy
    generator of that sample's own. The workers call it at the same time, a Numba function without the GIL.

    Args:
        name: By default, the function's. A dot makes a namespace.
        num_outputs: How many arrays it returns. With 0 it is called for its effects.
        dtype: The outputs' types: one for all, or a list. Unless types and ranks are given, the function is tried once
            while tracing.
        ndim: Likewise their ranks.
        layout: Likewise their axes. By default, a single output of the first input's rank has its layout.
    """
    if function is None:
        return functools.partial(
            sample_operator, name=name, num_outputs=num_outputs, dtype=dtype, ndim=ndim, layout=layout
        )
    outputs = Declared.for_each(num_outputs, dtype, ndim, layout, least=0)
    plain = getattr(function, "py_func", function)
    own = [parameter for key, parameter in inspect.signature(plain).parameters.items() if key != "rng"]
    if unfit := [p.name for p in own if p.name in _COMMON or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
        raise TypeError(f"an operator's function takes no *args, **kwargs, seed, device or name, but has {unfit[0]!r}")
    signature, callee = inspect.Signature(own), _without_gil(function)

    def trace(
        *given: Any, seed: int | None = None, device: DeviceName | None = None, name: str | None = None, **named: Any
    ) -> Any:
        if device not in (None, "cpu", "auto"):
            raise ValueError("it has no GPU form")
        arguments = signature.bind(*given, **named).arguments
        nodes = {key: value for key, value in arguments.items() if isinstance(value, DataNode)}
        # Positional-only parameters cannot be named in the call.
        leading = [p.name for p in own if p.kind is p.POSITIONAL_ONLY and p.name in arguments]
        if constant := [key for key in leading if key not in nodes]:
            raise TypeError(f"{constant[0]} must be the output of an operator")
        constants = {key: value for key, value in arguments.items() if key not in nodes}
        call = Call(callee, outputs, named=list(nodes)[len(leading) :], constants=constants)
        return emit_call(call, *nodes.values(), device="cpu", name=name, seed=seed, inherit=layout is None)

    common = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in _COMMON]
    functools.update_wrapper(trace, plain)
    trace.__signature__ = inspect.Signature([*own, *common])  # type: ignore[attr-defined]
    return operator(name=name)(trace)


def _without_gil(function: Any) -> Any:
    try:
        if not numba.extending.is_jitted(function) or function.targetoptions.get("nogil"):
            return function
        signatures = None if function._can_compile else function.nopython_signatures
        options = function.targetoptions | {"nogil": True, "locals": function.locals}
    except AttributeError as error:
        announce_fallback("a Numba function holds the GIL unless it has nogil=True", str(error))
        return function
    return numba.jit(signatures, **options)(function.py_func)
