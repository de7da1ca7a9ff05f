"""Steps that run as Python, on the type that they expect."""

import importlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pipeflow.custom import DataNode, Node, Spec, emit_all
from pipeflow.external.declared import Declared
from pipeflow.external.function import Call, PythonFunction, emit_call
from pipeflow.runtime.inputs import Converter
from pipeflow_plugins.transforms.picture import Kind, Picture

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True)
class PythonSteps(PythonFunction):
    remark: str

    def describe(self, node: Node, device: "Gpu | None") -> str:
        return self.remark


def run_as_python(steps: Sequence[Any], picture: Picture, remark: str) -> Any:
    """A `Picture` if the steps give an image that others can take. Otherwise nodes, nested as their result is.

    They are tried on the first sample, to learn which.
    """
    given, tried = picture.result(), []

    def result_of(array: Any) -> Any:
        value = _as_kind(array, picture.kind)
        for step in steps:
            value = step(value)
        return value

    def trial(array: Any) -> int:
        tried.append(result_of(array))
        return 0

    emit_call(Call(trial, [Declared(None, None, "")]), given.cpu(), device=None, name=None, seed=None)
    specs = tuple(map(_spec, _leaves(tried[0])))
    declared = [Declared(spec.dtype, spec.ndim, spec.layout) for spec in specs]
    call = Call(lambda array: tuple(_leaves(result_of(array))), declared, lock=threading.Lock())
    nodes = [node.to(given.device) for node in emit_all(PythonSteps(call, specs, remark), given.cpu())]
    if kind := _kind_of(tried[0]):
        return Picture(nodes[0], kind, specs[0].dtype)
    return _nested(tried[0], iter(nodes))


def _as_kind(array: Any, kind: Kind) -> Any:
    if kind == "PIL image":
        return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    if kind == "array":
        return array
    tensor = importlib.import_module("torch").from_numpy(array)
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
    return replace(Spec(array.dtype, array.ndim), layout="" if not kind else "CHW" if "tensor" in kind else "HWC")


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
