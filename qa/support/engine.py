"""Tiny pipelines for testing the engine apart from any image code."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import qa.support
from pipeflow import Loader, Pipeline, fn
from pipeflow.core.spec import Spec
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit

lengths, batch_sizes = st.integers(1, 60), st.integers(1, 9)
rank_counts, thread_counts = st.integers(1, 5), st.integers(1, 3)


@contextlib.contextmanager
def no_cycle_collector():
    """It may not run for a long time in a real job. In a test it may run anywhere, and close earlier pipelines."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@dataclass(frozen=True)
class Apply(Operator):
    """`function(label, generator)` for each sample, which returns one or more numbers."""

    function: Callable

    def infer(self, labels):
        return Spec(np.dtype(np.float64), 1)

    def run_cpu(self, ctx, labels):
        return ctx.stack(ctx.map(lambda i: np.atleast_1d(self.function(int(labels[i][0]), ctx.generator(i)))))


def apply(function, labels):
    return emit(Apply(function), labels)


def numbers(length, graph=lambda labels: labels, *, batch_size=4, threads=2, seed=0, reader=None, **settings):
    """A pipeline over `length` samples whose labels are their indices."""
    with Pipeline(batch_size, threads, seed=seed, **settings) as pipe:
        _, labels = fn.readers.file(files=[qa.support.__file__] * length, **(reader or {}))
        pipe.set_outputs(graph(labels))
    return pipe


def rank_loaders(length, ranks, *arguments, last_batch="partial", seed=0, seed_step=0, reader=None, **settings):
    """One loader per rank, shuffled unless `reader` says otherwise."""
    shards = [{"shard_id": r, "num_shards": ranks, "random_shuffle": True} | (reader or {}) for r in range(ranks)]
    seeds = [None if seed is None else seed + seed_step * rank for rank in range(ranks)]
    pipes = [numbers(length, *arguments, seed=s, reader=r, **settings) for s, r in zip(seeds, shards, strict=True)]
    return [Loader(pipe, last_batch) for pipe in pipes]


def valid_labels(loader, batches=None):
    """The labels of each batch, without padding."""
    return [batch[: loader.info.valid, 0].astype(int).tolist() for batch in (loader if batches is None else batches)]


def flat(lists):
    return [item for items in lists for item in items]


def epoch_labels(loaders):
    """All ranks' labels for one epoch, rank after rank."""
    return flat(flat(valid_labels(loader)) for loader in loaders)
