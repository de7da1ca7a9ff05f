"""Steps that run as Python, on the type that they expect."""

import importlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pipeflow.custom import DataNode, Node, Spec, emit_all
from pipeflow.external.declared import Declared, current_definition
from pipeflow.external.function import Call, PythonFunction, emit_call
from pipeflow.runtime.inputs import Converter
from pipeflow_plugins.dataloader import generators
from pipeflow_plugins.pytorch import torch
from pipeflow_plugins.transforms.picture import Kind, Picture
from pipeflow_plugins.transforms.processes import in_processes

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True)
class PythonSteps(PythonFunction):
    remark: str

    def describe(self, node: Node, device: "Gpu | None") -> str:
        return self.remark


@dataclass(frozen=True)
class _Steps:
    steps: Sequence[Any]
    kind: Kind

    def result(self, array: Any) -> Any:
        value = _as_kind(array, self.kind)
        for step in self.steps:
            value = step(value)
        return value

    def arrays(self, array: Any) -> tuple[Any, ...]:
        return tuple(Converter(copy=False).sample(leaf) for leaf in _leaves(self.result(array)))


def run_as_python(steps: Sequence[Any], picture: Picture, names: Sequence[str]) -> Any:
    """A `Picture` if the steps give an image that others can take. Otherwise nodes, nested as their result is."""
    given, function = picture.result(), _Steps(steps, picture.kind)
    result, draws = _tried(function, given.cpu())
    specs, workers = tuple(map(_spec, _leaves(result))), current_definition().settings.py_num_workers
    declared = [Declared(spec.dtype, spec.ndim, spec.layout) for spec in specs]
    if draws and workers:
        call, where = Call(in_processes(function.arrays, workers), declared), "in worker processes"
    else:  # they may keep state, so the threads take turns
        call, where = Call(function.arrays, declared, lock=threading.Lock()), "one sample at a time"
    remark = f"runs as Python on each {picture.kind}, {where}: {', '.join(names)}"
    nodes = [node.to(given.device) for node in emit_all(PythonSteps(call, specs, remark), given.cpu())]
    if (kind := _kind_of(result)) and specs[0].dtype.kind in "biuf":
        return Picture(nodes[0], kind, specs[0].dtype)
    return _nested(result, iter(nodes))


def _tried(function: _Steps, images: DataNode) -> tuple[Any, bool]:
    """The result for the first sample that has one, and whether it took draws from the global generators."""
    results, before = [], generators.states()

    def trial(array: Any) -> int:
        results.append(function.result(array))
        return 0

    emit_call(Call(trial, [Declared(None, None, "")]), images, device=None, name=None, seed=None)
    draws = bool(generators.moved(before))
    generators.restore(before)
    return results[0], draws


def _as_kind(array: Any, kind: Kind) -> Any:
    if kind == "PIL image":
        return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    if kind == "array":
        return array
    tensor = torch.from_numpy(array)
    return tensor if kind == "tensor" else importlib.import_module("torchvision.tv_tensors").Image(tensor)


def _kind_of(value: Any) -> Kind | None:
    if isinstance(value, Image.Image):
        return "PIL image" if value.mode in ("RGB", "L") else None
    if getattr(value, "ndim", None) != 3:
        return None
    if isinstance(value, np.ndarray):
        return "array" if value.shape[2] in (1, 3) else None
    kinds: dict[str, Kind] = {"Tensor": "tensor", "Image": "tv_tensors.Image"}
    return kinds.get(type(value).__name__) if value.shape[0] in (1, 3) else None


def _spec(leaf: Any) -> Spec:
    array, kind = Converter().sample(leaf), _kind_of(leaf)
    return Spec(array.dtype, array.ndim, "" if not kind else "CHW" if "tensor" in kind else "HWC")


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


def _nested(like: Any, nodes: Any) -> Any:
    if isinstance(like, Mapping):
        return {key: _nested(item, nodes) for key, item in like.items()}
    if isinstance(like, list | tuple):
        items = [_nested(item, nodes) for item in like]
        return items if isinstance(like, list) else tuple(items)
    node: DataNode = next(nodes)
    return node
