"""Steps that run as Python, on the type that they expect."""

import contextlib
import importlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from pipeflow.custom import DataNode, Node, Spec, emit_all
from pipeflow.external.declared import Declared, current_definition
from pipeflow.external.forms import as_text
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


class _Watched(str):
    """A key of a PIL image's `info` that is never found, but notes being asked for. Pillow passes it on to copies."""

    asked = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        self.asked |= str.__eq__(self, other) is True
        return self is other


@dataclass(frozen=True)
class _Steps:
    steps: Sequence[Any]
    kind: Kind
    gives: Kind | None = None  # what the steps after these were converted for
    outline: Any = None  # how the first sample's result is nested

    def result(self, array: Any, watched: Sequence[_Watched] = ()) -> Any:
        value = _as_kind(array, self.kind)
        if watched and isinstance(value, Image.Image):
            value.info = dict.fromkeys(watched, b"")
        for step in self.steps:
            value = step(value)
        return value

    def arrays(self, array: Any) -> tuple[Any, ...]:
        result = self.result(array)
        if self.gives and _kind_of(result) != self.gives:
            raise TypeError(
                f"it gave {result!r:.80}, which the next steps cannot take as they do the first sample's {self.gives}. "
                "Make it give one kind of image, or give the DataLoader convert=False"
            )
        return tuple(Converter(copy=False).sample(leaf) for leaf in _leaves(result, self.outline))


@dataclass(frozen=True)
class Trial:
    """Steps that have been tried on the first batch."""

    function: _Steps
    given: DataNode
    result: Any  # for the first sample that has one
    draws: bool  # from the global generators
    reads_metadata: bool  # the file's, which decoding does not keep

    @classmethod
    def of(cls, steps: Sequence[Any], picture: Picture) -> Self:
        given, function, before = picture.result(), _Steps(steps, picture.kind), generators.states()
        results, watched = [], [_Watched("exif"), _Watched("icc_profile")]

        def first(array: Any) -> int:
            results.append(function.result(array, watched))
            return 0

        def all_of(arrays: list[Any]) -> list[int]:  # a step may draw only for some images, such as large ones
            for array in arrays[1:]:
                with contextlib.suppress(Exception):
                    function.result(array)
            return [0] * len(arrays)

        try:
            for trial in (first, all_of):
                if not generators.moved(before):
                    call = Call(trial, [Declared(None, None, "")], batched=trial is all_of)
                    emit_call(call, given.cpu(), device=None, name=None, seed=None)
            return cls(function, given, results[0], bool(generators.moved(before)), any(key.asked for key in watched))
        finally:
            generators.restore(before)

    @property
    def kind(self) -> Kind | None:
        """That of the result, if it is an image that other steps can take."""
        return kind if (kind := _kind_of(self.result)) and _spec(self.result).dtype.kind in "biuf" else None

    def emit(self, names: Sequence[str], *, is_last: bool) -> Any:
        """A `Picture` if the result has a `kind`. Otherwise nodes, nested as the result is."""
        function, given, kind = self.function, self.given, self.kind
        outline, workers = _outline(self.result), current_definition().settings.py_num_workers
        arrays = replace(function, gives=None if is_last else kind, outline=outline).arrays
        specs = tuple(map(_spec, _leaves(self.result, outline)))
        declared = [Declared(spec.dtype, spec.ndim, spec.layout) for spec in specs]
        if self.draws and workers:
            call, where = Call(in_processes(arrays, workers), declared), "in worker processes"
        else:  # they may keep state, so the threads take turns
            call, where = Call(arrays, declared, lock=threading.Lock()), "one sample at a time"
        remark = f"runs as Python on each {function.kind}, {where}: {', '.join(names)}"
        nodes = [node.to(given.device) for node in emit_all(PythonSteps(call, specs, remark), given.cpu())]
        return Picture(nodes[0], kind, specs[0].dtype) if kind else _nested(self.result, iter(nodes))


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


def _outline(value: Any) -> Any:
    """By key or position, each part's own. A leaf has None."""
    parts = _parts(value)
    return None if parts is None else {key: _outline(part) for key, part in parts.items()}


def _parts(value: Any) -> Mapping[Any, Any] | None:
    return value if isinstance(value, Mapping) else dict(enumerate(value)) if isinstance(value, list | tuple) else None


def _leaves(value: Any, outline: Any) -> list[Any]:
    """In the outline's order, since a dict's may differ between samples."""
    if (parts := _parts(value)) is None and outline is None:
        return [value]
    if parts is None or outline is None or set(parts) != set(outline):
        raise TypeError(
            "what it gave has other keys or another length than for the first sample. "
            "Make it give the same, or give the DataLoader convert=False"
        )
    return [leaf for key, inner in outline.items() for leaf in _leaves(parts[key], inner)]


def _nested(like: Any, nodes: Any) -> Any:
    if isinstance(like, Mapping):
        return {key: _nested(item, nodes) for key, item in like.items()}
    if isinstance(like, list | tuple):
        items = [_nested(item, nodes) for item in like]
        return getattr(like, "_make", list if isinstance(like, list) else tuple)(items)
    node: DataNode = next(nodes)
    return as_text(node) if isinstance(like, str) else node
