"""The modules that earlier documentation told authors of operators to import, and where their names are now."""

import functools
import importlib
import sys
from types import ModuleType

_MOVED = {
    "pipeflow.families.elementwise": "pipeflow.families.expression",
    "pipeflow.families.image": "pipeflow.families.image.base",
    "pipeflow.families.source": "pipeflow.runtime.source",
    "pipeflow.runtime.ragged": "pipeflow.core.ragged",
}


def install() -> None:
    """The other documented modules still have their names. New code takes them all from `pipeflow.custom`."""
    for old, new in _MOVED.items():
        target = importlib.import_module(new)
        module = sys.modules.setdefault(old, ModuleType(old))
        vars(module)["__getattr__"] = functools.partial(_moved_name, target)
        parent, _, name = old.rpartition(".")
        setattr(sys.modules[parent], name, module)


def _moved_name(module: ModuleType, name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(module, name)
