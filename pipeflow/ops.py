"""DALI's older object API: `ops.Resize(size=224)(images)` is `fn.resize(images, size=224)`."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar

from pipeflow import fn
from pipeflow.graph.node import DataNode

# Before a capital that starts a word, as in ROIRandomCrop and Caffe2Reader. TFRecord and MXNet are one word each.
_WORD_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z]{3})(?=[A-Z][a-z])|(?<=^DL)")


class _Operator:
    """Keeps arguments for an operator until it is called with the inputs, and perhaps with more arguments."""

    _function: ClassVar[Any]  # also shown as `func`, a name that a subclass is free to take

    def __init__(self, *leading: Any, **arguments: Any) -> None:
        if leading and self._function in (fn.python_function, fn.dl_tensor_python_function):
            arguments |= dict(zip(("function", "num_outputs", "device"), leading, strict=False))
            leading = ()
        self._leading, self._arguments = leading, arguments
        vars(self).setdefault("device", arguments.get("device") or "cpu")

    def __call__(self, *inputs: Any, **arguments: Any) -> Any:
        given = {key: value for key, value in arguments.items() if value is not None or key not in self._arguments}
        return self._function(*self._leading, *inputs, **self._arguments | given)


class Compose:
    """Call operators one after the other. Where one is on the GPU, its inputs are moved there."""

    def __init__(self, op_list: Sequence[Callable[..., Any]]) -> None:
        self._operators = list(op_list)

    def __call__(self, *inputs: Any, **arguments: Any) -> Any:
        for operator in self._operators:
            if getattr(operator, "device", None) == "gpu":
                inputs = tuple(value.gpu() if isinstance(value, DataNode) else value for value in inputs)
            outputs, arguments = operator(*inputs, **arguments), {}
            inputs = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
        return inputs[0] if len(inputs) == 1 else list(inputs)


@functools.cache
def _member(prefix: str, name: str) -> Any:
    """The class of an operator, or the module of a namespace."""
    if name.startswith("_"):
        raise AttributeError(name)
    found = functools.reduce(getattr, f"{prefix}{_WORD_BOUNDARY.sub('_', name).lower()}".split("."), fn)
    if callable(found):
        members = {"__module__": __name__, "__qualname__": prefix + name, "__doc__": found.__doc__}
        return type(name, (_Operator,), members | dict.fromkeys(("_function", "func"), staticmethod(found)))
    return _module(prefix + name)


@functools.cache
def _module(namespace: str) -> ModuleType:
    module = sys.modules[f"{__name__}.{namespace}"] = ModuleType(f"{__name__}.{namespace}")
    vars(module)["__getattr__"] = functools.partial(_member, f"{namespace}.")
    return module


def __getattr__(name: str) -> Any:
    return _member("", name)


_NAMESPACES = "decoders", "experimental", "noise", "random", "readers", "reductions", "segmentation", "transforms"
for _namespace in _NAMESPACES:
    _module(_namespace)  # so that it can be imported from, without loading any plugin
