"""Every built-in operator passes `pipeflow.testing`, and that catches what it claims to."""

from dataclasses import dataclass

import numpy as np
import pytest

from pipeflow import DataNode, fn  # noqa: F401  (fn registers the operators)
from pipeflow.custom import Dataset, Operator, Pointwise, Ragged, Source, Spec, emit, emit_reader, operator
from pipeflow.graph import registry
from pipeflow.testing import check_operator
from qa.support.conformance import data_for

BUILT_IN = {name: e for name, e in registry.entries.items() if e.function.__module__.startswith("pipeflow")}
SHAPE_EPOCHS = ("interleave", "pack")  # they need readers of their own, so qa/TL0_engine checks them


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in SHAPE_EPOCHS])
def test_built_in_operator(name):
    check_operator(name, **data_for(*BUILT_IN[name].examples))


@dataclass(frozen=True)
class BatchSize(Operator):
    def run_cpu(self, ctx, labels):
        return Ragged.dense(np.full((ctx.size, 1), ctx.size, labels.data.dtype))


@dataclass(frozen=True)
class OnHost(Operator):
    def run_cpu(self, ctx, images):
        return images


@dataclass(frozen=True)
class Scale(Pointwise):
    def plan(self, ctx, channels, gain):
        return gain.reshape(-1, 1), 0


@dataclass(frozen=True)
class ScaleByFirst(Pointwise):
    def plan(self, ctx, channels, gain):
        return gain[0], 0


def scale_by_first(images, /, *, gain=1.0):
    return emit(ScaleByFirst(), images, gain=gain)


def scale(images, /, *, gain: float | DataNode = 1.0):
    return emit(Scale(), images, gain=gain)


def ignores_nodes(images, /, *, gain: float | DataNode = 1.0):
    return scale(images, gain=1.0 if isinstance(gain, DataNode) else gain)


@pytest.mark.parametrize(
    ("function", "gpu", "example", "complaint"),
    [
        (lambda labels: emit(BatchSize(), labels), False, "fn.faulty(labels)", "nor on its batch"),
        (lambda images: emit(OnHost(), images), True, "fn.faulty(images)", "it has none"),
        (scale, False, "fn.faulty(images)", "it has one"),
        (ignores_nodes, True, "fn.faulty(images, gain=0.5)", "what a constant does"),
        (scale_by_first, True, "fn.faulty(images, gain=0.5)", "its own value"),
        (lambda images, **options: scale(images), True, "fn.faulty(images)", "refused by name"),
        (scale, True, "fn.flip(images)", "needs a summary"),
    ],
)
def test_a_faulty_operator_is_caught(monkeypatch, function, gpu, example, complaint):
    monkeypatch.setitem(registry.entries, "faulty", None)
    del registry.entries["faulty"]
    function.__doc__ = f"Faulty.\n\n>>> {example}"
    with pytest.raises(AssertionError, match=complaint):
        check_operator(operator(name="faulty", gpu=gpu)(function))


@dataclass
class Counted(Dataset):
    step: int

    def __len__(self):
        return 9

    def name(self, index):
        return str(index)

    def identity(self):
        return b""

    def fetch(self, ctx, indices):
        return Ragged.dense(indices.astype(np.int64) + self.step * ctx.size)


@dataclass(frozen=True)
class Counter(Source):
    step: int

    def infer(self):
        return Spec(np.dtype(np.int64), 0)

    def open(self):
        return Counted(self.step)


def test_a_reader_is_checked_on_its_own_samples(monkeypatch):
    monkeypatch.setitem(registry.entries, "counter", None)
    del registry.entries["counter"]

    @operator(forwards=[emit_reader])
    def counter(*, step, **options):
        """Count.

        >>> fn.counter(step=step)
        """
        return emit_reader(Counter(step), **options)

    check_operator(counter, step=0)
    with pytest.raises(AssertionError, match="nor on its batch"):
        check_operator(counter, step=1)


def test_an_example_with_an_unknown_name_is_told_the_known_ones(monkeypatch):
    monkeypatch.setitem(registry.entries, "faulty", None)
    del registry.entries["faulty"]
    monkeypatch.setattr(scale, "__doc__", "Faulty.\n\n>>> fn.faulty(img)")
    with pytest.raises(NameError, match=r"'img' is not defined. An example may use .*images"):
        check_operator(operator(name="faulty")(scale))
