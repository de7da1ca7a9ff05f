"""What the colour operators share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import DataNode, Pointwise, Spec, require_nodes
from pipeflow.types import DataType, as_dtype
from pipeflow_operators.image.checks import white

LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Colour(Pointwise):
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return super().infer(*inputs).computed(self.dtype)


def output_dtype(images: DataNode, dtype: DataType | None = None) -> np.dtype[Any]:
    require_nodes(images)
    return images.spec.dtype if dtype is None else as_dtype(dtype)


def mid_grey(dtype: np.dtype[Any]) -> float:
    return (white(dtype) + (dtype.kind in "iu")) / 2
