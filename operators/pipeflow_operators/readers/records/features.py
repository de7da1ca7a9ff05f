"""The features that `fn.readers.tfrecord` takes from each record."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from pipeflow.types import Array


class FeatureType(IntEnum):
    int64 = 0
    string = 1
    float32 = 2


int64, string, float32 = FeatureType


@dataclass(frozen=True, eq=False)
class Feature:
    """Made by `FixedLenFeature` or `VarLenFeature`."""

    kind: FeatureType
    shape: tuple[int, ...]  # of all values or, if their number is variable, of each row of them
    variable: bool
    default: Array | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype((np.int64, np.uint8, np.float32)[self.kind])

    @property
    def is_one_string(self) -> bool:
        return self.kind is string and not self.variable and math.prod(self.shape) == 1

    @property
    def ndim(self) -> int:
        return 1 if self.is_one_string else len(self.shape) + self.variable + (self.kind is string)


def FixedLenFeature(shape: Sequence[int], dtype: FeatureType | int, default_value: Any = None) -> Feature:
    """Values of one shape. A record without them gets `default_value` or, if that is None, fails.

    One string gives its bytes as uint8. Several gain a last axis, on which they are padded with zeros.
    """
    feature = Feature(_kind(dtype), _shape(shape), False)
    if default_value is None:
        return feature
    try:
        if feature.kind is string:
            text = default_value.encode() if isinstance(default_value, str) else default_value
            default = np.frombuffer(text, np.uint8)
        else:
            values = np.array(default_value).astype(feature.dtype, casting="same_kind")
            default = np.full(feature.shape, values.item() if values.size == 1 else values.reshape(feature.shape))
    except (TypeError, ValueError):
        wanted = f"a {feature.kind.name} feature of shape {feature.shape}"
        raise ValueError(f"{default_value!r} cannot be the default of {wanted}") from None
    return Feature(feature.kind, feature.shape, False, default.astype(feature.dtype))


def VarLenFeature(*arguments: Any) -> Feature:
    """`VarLenFeature([partial_shape,] dtype[, default_value])`: any number of values, or of rows of `partial_shape`.

    A record without them gives none, whatever the default. Strings gain a last axis, on which they are padded.
    """
    shaped = bool(arguments) and not hasattr(arguments[0], "__index__")
    if not 1 <= len(arguments) - shaped <= 2:
        raise TypeError("VarLenFeature takes ([partial_shape,] dtype[, default_value])")
    return Feature(_kind(arguments[shaped]), _shape(arguments[0] if shaped else ()), True)


def _kind(dtype: Any) -> FeatureType:
    if type(dtype) not in (FeatureType, int) or dtype not in tuple(FeatureType):
        raise TypeError(f"a feature's type must be tfrecord.int64, tfrecord.float32 or tfrecord.string, not {dtype!r}")
    return FeatureType(dtype)


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not np.iterable(shape) or not all(hasattr(side, "__index__") and side > 0 for side in shape):
        raise ValueError(f"a feature's shape must be a sequence of positive integers, not {shape!r}")
    return tuple(map(operator.index, shape))
