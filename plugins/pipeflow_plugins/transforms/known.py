"""Which transforms are known, and the function that converts each."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from pipeflow_plugins.transforms.picture import Picture, Unknown

Converter: TypeAlias = Callable[[Any, Picture], Picture]
C = TypeVar("C", bound=Converter)

_LIBRARIES = {"torchvision.transforms.": "", "timm.data.": "timm.", "torch.nn.": "nn."}
_HARMLESS = {"__init__", "__repr__", "__str__", "extra_repr", "__doc__", "__module__", "__dict__", "__weakref__"}
_HARMLESS |= {"__annotations__", "__firstlineno__", "__static_attributes__", "__getstate__", "__setstate__"}
_converters: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[C], C]:
    """Register a function for classes of torchvision's v1 and v2, or for "timm.Name" and "nn.Name"."""

    def register(function: C) -> C:
        _converters.update(dict.fromkeys(names, function))
        return function

    return register


def converter_of(step: Any) -> Converter:
    """Raises `Unknown` unless the step behaves as a known class does."""
    base = next((kind for kind in type(step).__mro__ if _name(kind) in _converters), None)
    if base is None:
        raise Unknown
    for kind in type(step).__mro__:
        keys = set() if kind in base.__mro__ else vars(kind).keys() - _HARMLESS
        if own := [key for key in keys if hasattr(base, key) and getattr(kind, key) is not getattr(base, key)]:
            raise Unknown(f"it overrides {min(own)}")
    if own := [key for key in vars(step) if callable(getattr(base, key, None))]:
        raise Unknown(f"its {min(own)} was replaced")
    if getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None):
        raise Unknown("it has hooks")
    return _converters[_name(base)]


def is_v2(step: Any) -> bool:
    return any(kind.__module__.startswith("torchvision.transforms.v2") for kind in type(step).__mro__)


def _name(kind: type) -> str:
    return next((short + kind.__name__ for path, short in _LIBRARIES.items() if kind.__module__.startswith(path)), "")
