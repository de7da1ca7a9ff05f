"""Draws from the common distributions. They are made on the host, so both devices give the same numbers."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Node,
    Numbers,
    PerSample,
    Ragged,
    Spec,
    between,
    operator,
    positive,
    saturated,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.arguments import NOT_NEGATIVE
from pipeflow_operators.random import box_muller
from pipeflow_operators.random.gamma import BETA_DRAWS, beta_values
from pipeflow_operators.random.shaped import Drawn, Shape, emit_drawn

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_FEW = 256


@dataclass(frozen=True)
class Distribution(Drawn):
    dtype: np.dtype[Any]
    draws_per_value: ClassVar[int] = 1

    @classmethod
    def of(cls, dtype: DataType | None) -> Self:
        return cls(as_dtype(types.FLOAT if dtype is None else dtype))

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.dtype, self.ndim, inputs[0].layout if inputs else "")

    def run_cpu(self, ctx: Context, *like: Ragged, shape: Array | None = None, **arguments: Array) -> Ragged:
        shapes = self.shapes(ctx, like, shape)
        counts = shapes.prod(axis=1)
        draws = ctx.ragged_uniform(counts * self.draws_per_value).reshape(-1, self.draws_per_value)
        if self.ndim:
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
    rules: ClassVar[dict[str, Argument]] = {"mean": Argument(), "stddev": NOT_NEGATIVE}

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        if self._in_bulk(node):
            box_muller.transform.load()

    def run_cpu(self, ctx: Context, *like: Ragged, shape: Array | None = None, **arguments: Array) -> Ragged:
        if self._in_bulk(ctx.node):
            return box_muller.normal_values(ctx, self.shapes(ctx, like, shape), **arguments)
        return super().run_cpu(ctx, *like, shape=shape, **arguments)

    def _in_bulk(self, node: Node) -> bool:
        """A few values are not worth compiling for."""
        shape = self.known_shape(node, 0)
        return self.dtype == np.float32 and self.ndim > 0 and (shape is None or math.prod(shape) > _FEW)

    def transform(self, first: Array, second: Array, mean: Array, stddev: Array) -> Any:
        return mean + stddev * np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)  # Box-Muller


class Beta(Distribution):
    draws_per_value = BETA_DRAWS
    rules: ClassVar[dict[str, Argument]] = {"alpha": positive(), "beta": positive()}

    def transform(self, *draws: Array, alpha: Array, beta: Array) -> Any:
        return beta_values(np.stack(draws, axis=1), alpha, beta)


@operator(name="random.coin_flip", gpu=True)
def coin_flip(
    shape_like: DataNode | None = None,
    /,
    *,
    probability: PerSample[float] = 0.5,
    shape: Shape | None = None,
    ndim: int | None = None,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw 1 with some probability, and otherwise 0.

    >>> fn.random.coin_flip(probability=0.3, shape=4, device=device)

    Args:
        shape_like: An input whose shapes the output takes.
        shape: Each sample's shape, instead. By default a scalar.
        ndim: The length of a `shape` node, where that is not known while tracing.
        dtype: The output's type. By default int32.
        seed: Makes the draws independent of the pipeline's seed. Operators with the same seed draw the same numbers.
    """
    dtype = types.INT32 if dtype is None else dtype
    return emit_drawn(
        CoinFlip.of(dtype), shape_like, shape, ndim, device, name=name, seed=seed, probability=probability
    )


@operator(name="random.uniform", gpu=True)
def uniform(
    shape_like: DataNode | None = None,
    /,
    *,
    range: PerSample[Numbers] | None = None,
    values: PerSample[Numbers] | None = None,
    shape: Shape | None = None,
    ndim: int | None = None,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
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
    return emit_drawn(
        Uniform.of(dtype), shape_like, shape, ndim, device, name=name, seed=seed, range=range, values=values
    )


@operator(name="random.normal", gpu=True)
def normal(
    shape_like: DataNode | None = None,
    /,
    *,
    mean: PerSample[float] = 0.0,
    stddev: PerSample[float] = 1.0,
    shape: Shape | None = None,
    ndim: int | None = None,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw from a normal distribution, by default as float32. See `random.coin_flip` for the other arguments.

    >>> fn.random.normal(mean=3, stddev=0.5, shape=(2, 3), ndim=2, device=device)
    """
    return emit_drawn(Normal.of(dtype), shape_like, shape, ndim, device, name=name, seed=seed, mean=mean, stddev=stddev)


@operator(name="random.beta", gpu=True)
def beta(
    shape_like: DataNode | None = None,
    /,
    *,
    alpha: PerSample[float] = 1.0,
    beta: PerSample[float] = 1.0,
    shape: Shape | None = None,
    ndim: int | None = None,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw from a beta distribution, by default as float32. See `random.coin_flip` for the other arguments.

    >>> fn.random.beta(alpha=0.4, beta=2.0, shape=3, device=device)

    Args:
        alpha: Positive. The density is proportional to `x ** (alpha - 1) * (1 - x) ** (beta - 1)` on [0, 1].
        beta: Positive too.
    """
    primitive = Beta.of(dtype)
    if primitive.dtype.kind != "f":
        raise ValueError(f"dtype must be a floating-point type, not {primitive.dtype}")
    return emit_drawn(primitive, shape_like, shape, ndim, device, name=name, seed=seed, alpha=alpha, beta=beta)
