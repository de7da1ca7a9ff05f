"""DALI's modules that pipeflow has no file for. Importing one gives its names, or says what to use instead."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pipeflow import tensors
from pipeflow.dali import backend

_PROVIDED_BY = {
    "backend": "dali.backend",
    "backend_impl": "dali.backend",
    "data_node": "",
    **dict.fromkeys(
        ("plugin.numba", "plugin.numba.experimental", "plugin.numba.fn", "plugin.numba.fn.experimental"),
        "dali.functions",
    ),
}
_ABSENT = {
    "experimental": "dynamic mode. Call operators at once with pipeflow.eager, or use a @pipeline_def function",
    "plugin.triton": "Triton back end. Serve from Python with pipe.run(name=data), as in Triton's Python back end",
    "plugin.tf": "DALIDataset. Use pipeflow.plugin.tensorflow.Loader",
    "plugin.mxnet": "MXNet plugin. pipeflow.Loader gives NumPy arrays",
    "plugin_manager": "C++ plugins. Write the operator with pipeflow.custom",
}


class _Importer:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package == "pipeflow" and inner in _ABSENT:
            raise ImportError(f"pipeflow has no {_ABSENT[inner]}", name=name)
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if package == "pipeflow" and inner in _PROVIDED_BY else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        inner = module.__name__.partition(".")[2]
        provider = importlib.import_module(f"pipeflow.{_PROVIDED_BY[inner]}".rstrip("."))
        vars(module).update({name: getattr(provider, name) for name in provider.__all__})
        for name in _PROVIDED_BY:
            if name.rpartition(".")[0] == inner:
                importlib.import_module(module.__name__ + name.removeprefix(inner))


def add(name: str, **members: Any) -> ModuleType:
    """A module that can be imported from one that is not a package."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    return module


def install() -> None:
    sys.meta_path.append(_Importer())
    vars(tensors).update({name: getattr(backend, name) for name in backend.__all__ if name.startswith("Tensor")})
