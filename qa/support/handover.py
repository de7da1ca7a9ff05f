"""Pipelines for testing the frameworks' loaders."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeflow import Pipeline, fn
from pipeflow.core.spec import Spec
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit
from qa.support.engine import numbers

DTYPES = [np.dtype(code) for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "?")]


@dataclass(frozen=True)
class Made(Operator):
    """`function(label)` for each sample, with the type and rank that it has for label 0."""

    function: Callable

    def infer(self, labels):
        example = self.function(0)
        return Spec(example.dtype, example.ndim)

    def run_cpu(self, ctx, labels):
        return ctx.stack(ctx.map(lambda i: self.function(int(labels[i][0]))))


def made(function, labels):
    return emit(Made(function), labels)


def extremes(dtype):
    if dtype.kind == "b":
        return np.array([True, False, True])
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array([limits.min, 1, limits.max], dtype)


def point(label):
    return np.random.default_rng(label).normal(size=3).astype(np.float32)


WEIGHTS = np.float32([[1], [-2], [0.5]])


def regression(length=60, *, batch_size=8, reader=None, **settings):
    """Shuffled pairs of x and x @ WEIGHTS."""

    def graph(labels):
        return made(point, labels), made(lambda label: point(label) @ WEIGHTS, labels)

    return numbers(length, graph, batch_size=batch_size, reader={"random_shuffle": True} | (reader or {}), **settings)


def streamed(batches):
    """A pipeline without a reader, whose epoch is these pairs of arrays."""
    with Pipeline(8, 1) as pipe:
        pipe.set_outputs(*fn.external_source(batches, num_outputs=2, cycle="raise"))
    return pipe


def descend(batches, rate=0.1):
    """The weights that plain gradient descent on the mean squared error reaches from zero."""
    weights = np.zeros((3, 1))
    for x, y in batches:
        weights -= rate * 2 * x.T @ (x @ weights - y) / len(x)
    return weights


def noisy(labels):
    """Outputs that tell both the sample and the epoch's random draws."""
    return {"label": labels, "draw": fn.random.uniform(), "ragged": made(lambda label: np.arange(label % 5), labels)}
