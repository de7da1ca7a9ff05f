"""The image between two transforms: what it would be in Python, and the node that stands for it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from pipeflow.custom import Arrangement, DataNode, calling, emit
from pipeflow.graph.trace import current_guard, guarded
from pipeflow_operators.image.colour.jitter import ColorJitter, Group
from pipeflow_operators.image.geometry.normalize import Normalize

Kind: TypeAlias = Literal["PIL image", "array", "tensor", "tv_tensors.Image"]


class Unknown(Exception):
    """A step cannot be converted, and so runs as Python. The message, if any, says why."""


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    """Attribute nodes and mistakes to a step, even while a later one is being converted."""
    with guarded(current_guard(), None), calling(name):
        yield


@dataclass(frozen=True)
class Picture:
    """Colour edits and then `x * gain + bias` are kept back, so that neighbouring steps share one pass."""

    node: DataNode  # in HWC or CHW order, whatever the kind
    kind: Kind
    dtype: np.dtype[Any]
    least: tuple[int, int] = (1, 1)  # no image is lower or narrower
    edits: tuple[tuple[str, Group], ...] = ()  # each with the name of its step
    gain: Any = 1.0
    bias: Any = 0.0
    in_range: bool = False  # whether floats are known to be from 0 to 1

    @property
    def is_tensor(self) -> bool:
        return self.kind not in ("PIL image", "array")

    @property
    def is_plain(self) -> bool:
        """Whether no gain, bias or change of type is kept back."""
        return bool(self.node.spec.dtype == self.dtype and np.all(self.gain == 1) and np.all(self.bias == 0))

    def require(self, *dtypes: Any, tensor: bool | None = None) -> None:
        """Leave a step to Python unless this is an image of one of these types. Python then raises what is due."""
        if self.kind == "array" or tensor not in (None, self.is_tensor) or (dtypes and self.dtype not in dtypes):
            raise Unknown(f"on a {self.dtype} {self.kind}")

    def edited(self) -> "Picture":
        """With no edits kept back. Moving and resampling may follow, as they commute with the gain and the bias."""
        if not self.edits:
            return self
        names, groups = zip(*self.edits, strict=True)
        with named(" + ".join(names)):
            return replace(self, node=ColorJitter(groups).emit(self.node), edits=())

    def settled(self, layout: str = "HWC") -> "Picture":
        """With nothing kept back, in this layout, or with "" in the one that it has."""
        node = self.edited().node
        if not self.is_plain:
            with named("Normalize" if np.any(self.bias != 0) else "ToTensor"):
                node = emit(
                    Normalize(self.dtype), node, mean=-self.bias / self.gain, std=1 / self.gain, scale=1, shift=0
                )
        if layout not in ("", node.spec.layout):
            with named(f"to {layout}"):
                node = emit(Arrangement(layout), node)
        return Picture(node, self.kind, self.dtype, self.least, in_range=self.in_range)

    def result(self) -> DataNode:
        """The array that Python would hold."""
        return self.settled("CHW" if self.is_tensor else "HWC").node

    def then(self, name: str, group: Group) -> "Picture":
        """With some more colour edits."""
        self.require(np.uint8, np.float32)
        picture = self if self.edits and self.is_plain else self.settled()
        return replace(picture, edits=(*picture.edits, (name, group)))

    def scaled(self, gain: Any, bias: Any, dtype: Any) -> "Picture":
        """As floats, with `x * gain + bias`."""
        picture = self.settled("") if self.dtype == np.float16 else self
        top = 255 if self.dtype == np.uint8 else 1 if self.in_range else np.inf
        in_range = bool(np.all((bias == 0) & (gain > 0) & (top * gain <= 1)))
        gain, bias = picture.gain * gain, picture.bias * gain + bias
        return replace(picture, dtype=np.dtype(dtype), gain=gain, bias=bias, in_range=in_range)
