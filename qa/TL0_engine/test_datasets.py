"""What the engine tells a reader's data set."""

import itertools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

from pipeflow import DeviceError, GraphError, Loader, fn, pipeline_def, types
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Spec
from pipeflow.runtime.source import Dataset, Source, emit_reader
from qa.support.engine import flat


class Spy(Dataset):
    def __init__(self, lookahead=0):
        self.lookahead, self.announced, self.closes = lookahead, [], 0

    def __len__(self):
        return 100

    def name(self, index):
        return str(index)

    def identity(self):
        return b""

    def fetch(self, ctx, indices):
        return Ragged.dense(indices.copy())

    def anticipate(self, indices):
        self.announced += indices.tolist()

    def close(self):
        self.closes += 1


@dataclass(frozen=True)
class Spying(Source):
    uploads: ClassVar = True
    dataset: Spy

    def infer(self):
        return Spec(np.dtype(np.int64), 0)

    def open(self):
        return self.dataset


@pipeline_def(batch_size=4, num_threads=1, seed=0, device_id=types.CPU_ONLY_DEVICE_ID)
def spied(dataset, **options):
    return emit_reader(Spying(dataset), **options)[0]


def test_the_samples_after_those_in_flight_are_announced_once_and_in_order():
    spy = Spy(lookahead=12)
    loader = Loader(spied(spy, random_shuffle=True, shard_id=1, num_shards=2))
    first = flat(loader)
    announced = list(spy.announced)
    assert announced == (first + flat(loader))[8 : 50 + 8 + 12]


def test_announcing_starts_afresh_after_a_jump():
    spy = Spy(lookahead=8)
    loader = Loader(spied(spy))
    list(itertools.islice(loader, 10))
    spy.announced.clear()
    next(iter(loader))
    assert spy.announced == list(range(8, 20))


def test_nothing_is_announced_unasked():
    spy = Spy()
    list(Loader(spied(spy)))
    assert spy.announced == []


@pytest.mark.parametrize("use", ["build", "run"])
def test_a_data_set_is_closed_once(use):
    pipe = spied(spy := Spy())
    getattr(pipe, use)()
    assert spy.closes == 0
    pipe.close()
    pipe.close()
    assert spy.closes == 1


def test_only_some_readers_take_a_gpu_device():
    assert spied(Spy(), device="auto").run()[0].as_array().tolist() == [0, 1, 2, 3]
    with pytest.raises(DeviceError, match="no GPU is usable"):
        spied(Spy(), device="gpu")
    with pytest.raises(GraphError, match="no GPU form"):
        fn.readers.file(files=[__file__], device="gpu")
