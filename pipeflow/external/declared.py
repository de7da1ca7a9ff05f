"""What a user says of an output that Python code makes. The rest is learned from its first samples."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.building.definition import Definition
from pipeflow.core.dtypes import as_dtype
from pipeflow.core.spec import Spec


@dataclass(frozen=True)
class Declared:
    dtype: np.dtype[Any] | None
    ndim: int | None
    layout: str

    @classmethod
    def for_each(cls, count: int, dtypes: Any, ndims: Any, layouts: Any, least: int = 1) -> list["Declared"]:
        """Each setting is one value for all `count` outputs, or a list."""
        if not hasattr(count, "__index__") or count < least:
            raise ValueError(f"num_outputs must be an integer of at least {least}, not {count!r}")
        lists = [given if isinstance(given, list | tuple) else [given] * count for given in (dtypes, ndims, layouts)]
        if any(len(values) != count for values in lists):
            raise ValueError(f"a list of types, ranks or layouts must have one for each of the {count} outputs")
        outputs = []
        for dtype, ndim, layout in zip(*lists, strict=True):
            if ndim is not None and (not isinstance(ndim, int) or ndim < 0 or (layout and len(layout) != ndim)):
                raise ValueError(f"{ndim!r} is not a rank" + (f" that fits the layout {layout!r}" if layout else ""))
            outputs.append(
                cls(None if dtype is None else as_dtype(dtype), len(layout) if layout else ndim, layout or "")
            )
        return outputs

    @property
    def is_complete(self) -> bool:
        return self.dtype is not None and self.ndim is not None

    def spec(self, samples: Iterable[Any] = ()) -> Spec:
        """None among `samples` is one that failed."""
        if self.dtype is not None and self.ndim is not None:
            return Spec(self.dtype, self.ndim, self.layout)
        # An empty list says nothing of type or rank, so any other sample goes first.
        first = min((sample for sample in samples if sample is not None), key=lambda sample: sample.shape == (0,))
        if self.ndim not in (None, first.ndim) or (self.dtype is not None and self.dtype != first.dtype):
            declared = self.layout or (f"{self.ndim}-d" if self.dtype is None else self.dtype)
            raise ValueError(f"an output was declared {declared}, but its first sample is {first.dtype} {first.shape}")
        return Spec(first.dtype, first.ndim, self.layout)


def current_definition() -> Definition:
    if (definition := Definition.current()) is None:
        raise ValueError(
            "it needs its pipeline: call it in a @pipeline_def function, in define_graph or under `with pipe:`"
        )
    return definition
