"""Draws from the common distributions. They are made on the host, so both devices give the same numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow import types
from pipeflow.graph.node import DataNode, Spec
from pipeflow.graph.operator import Argument, Operator, between
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, Numbers, PerSample, add_node, require_nodes, resolve_device, transfer
from pipeflow.kernels.tables import saturated
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array, DataType, as_dtype


@dataclass(frozen=True)
class Distribution(Operator):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # unless there is an input, whose shapes are then used
    draws_per_value: ClassVar[int] = 1

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.dtype, inputs[0].ndim, inputs[0].layout) if inputs else Spec(self.dtype, len(self.shape))

    def run_cpu(self, ctx: Context, *like: Ragged, **arguments: Array) -> Ragged:
        shapes = like[0].shapes if like else np.full((ctx.size, len(self.shape)), self.shape, np.int64)
        counts = shapes.prod(axis=1)
        draws = ctx.ragged_uniform(counts * self.draws_per_value).reshape(-1, self.draws_per_value)
        if like or self.shape:
            arguments = {name: values.repeat(counts, axis=0) for name, values in arguments.items()}
        return Ragged.packed(saturated(np, self.transform(*draws.T, **arguments), self.dtype), shapes)

    def transform(self, *draws: Any, **arguments: Any) -> Any:
        """Values of the distribution from uniform draws, element by element."""
        raise NotImplementedError


class CoinFlip(Distribution):
    rules: ClassVar[dict[str, Argument]] = {"probability": between(0, 1)}

    def transform(self, draws: Array, probability: Array) -> Array:
        return draws < probability


class Uniform(Distribution):
    rules: ClassVar[dict[str, Argument]] = {
        "range": Argument(2, lambda r: np.isfinite(r).all(axis=1) & (r[:, 0] <= r[:, 1]), "a finite (low, high)"),
        "values": Argument(None),
    }

    def transform(self, draws: Array, range: Array | None = None, values: Array | None = None) -> Any:
        if values is not None:
            return values[np.arange(len(draws)), (draws * values.shape[1]).astype(np.int64)]
        assert range is not None
        low, high = range.T
        drawn = low + draws * (high - low)
        if self.dtype.kind != "f":
            return drawn
        # Rounding to a narrower float must not reach the end of the range.
        return np.minimum(drawn.astype(self.dtype), np.nextafter(high.astype(self.dtype), low.astype(self.dtype)))


class Normal(Distribution):
    draws_per_value = 2
    rules: ClassVar[dict[str, Argument]] = {
        "mean": Argument(),
        "stddev": Argument(1, lambda stddev: np.isfinite(stddev) & (stddev >= 0), "finite and not negative"),
    }

    def transform(self, first: Array, second: Array, mean: Array, stddev: Array) -> Any:
        return mean + stddev * np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)  # Box-Muller


@operator(name="random.coin_flip", gpu=True)
def coin_flip(
    shape_like: DataNode | None = None,
    /,
    *,
    probability: PerSample[float] = 0.5,
    shape: int | Sequence[int] | None = None,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw 1 with some probability, and otherwise 0.

    >>> fn.random.coin_flip(probability=0.3, shape=4, device=device)

    Args:
        shape_like: An input whose shapes the output takes.
        shape: Each sample's shape, instead. By default a scalar.
        dtype: The output's type. By default int32.
        seed: Makes the draws independent of the pipeline's seed. Operators with the same seed draw the same numbers.
    """
    dtype = types.INT32 if dtype is None else dtype
    return _draw(CoinFlip, shape_like, shape, dtype, device, name=name, seed=seed, probability=probability)


@operator(name="random.uniform", gpu=True)
def uniform(
    shape_like: DataNode | None = None,
    /,
    *,
    range: PerSample[Numbers] | None = None,
    values: PerSample[Numbers] | None = None,
    shape: int | Sequence[int] | None = None,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw evenly from a range or from a list, by default as float32. See `random.coin_flip` for the other arguments.

    >>> fn.random.uniform(range=(2, 5), device=device)
    >>> fn.random.uniform(images, values=(1, 4, 9), dtype=types.INT16)

    Args:
        range: (low, high), by default (-1, 1). Floats stay below `high`. Integers are rounded from a continuous
            draw, so each end is half as likely as the others; use `values` for equal chances.
        values: The values to choose from, instead.
    """
    if range is not None and values is not None:
        raise ValueError("give range or values, not both")
    if range is None and values is None:
        range = (-1, 1)
    return _draw(Uniform, shape_like, shape, dtype, device, name=name, seed=seed, range=range, values=values)


@operator(name="random.normal", gpu=True)
def normal(
    shape_like: DataNode | None = None,
    /,
    *,
    mean: PerSample[float] = 0.0,
    stddev: PerSample[float] = 1.0,
    shape: int | Sequence[int] | None = None,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw from a normal distribution, by default as float32. See `random.coin_flip` for the other arguments.

    >>> fn.random.normal(mean=3, stddev=0.5, shape=(2, 3), device=device)
    """
    return _draw(Normal, shape_like, shape, dtype, device, name=name, seed=seed, mean=mean, stddev=stddev)


def _draw(
    kind: type[Distribution],
    like: DataNode | None,
    shape: int | Sequence[int] | None,
    dtype: DataType | None,
    device: Device | None,
    **options: Any,
) -> DataNode:
    inputs = () if like is None else (like,)
    require_nodes(*inputs)
    if like is not None and shape is not None:
        raise ValueError("give an input to take the shape from, or shape, but not both")
    extents = np.array(() if shape is None else shape).ravel()
    if extents.size and (extents.dtype.kind not in "iu" or extents.min() < 0):
        raise ValueError(f"shape must be constant integers, none negative, not {shape!r}")
    primitive = kind(as_dtype(types.FLOAT if dtype is None else dtype), tuple(extents.tolist()))
    place = resolve_device(device or ("cpu" if like is None else like.device))
    return transfer(add_node(primitive, inputs, "cpu", **options)[0], place)
