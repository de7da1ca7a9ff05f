"""DALI's iterators and small tensor methods beside pipeflow's, from the same script."""

import ctypes
import importlib
import inspect
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("nvidia.dali")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Please")

POLICIES = ["FILL", "DROP", "PARTIAL"]


def library(name):
    root = importlib.import_module(name)
    modules = {part: importlib.import_module(f"{name}.{part}") for part in ("fn", "types")}
    plugin = importlib.import_module(f"{name}.plugin.pytorch")
    policy = importlib.import_module(f"{name}.plugin.base_iterator").LastBatchPolicy
    define = root.pipeline_def(batch_size=3, num_threads=1, device_id=None)
    return SimpleNamespace(**modules, plugin=plugin, policy=policy, define=define)


def same(script):
    theirs, ours = (script(library(name)) for name in ("nvidia.dali", "pipeflow"))
    assert ours == theirs


def reader(lib, length=10, **options):
    files = {"files": [__file__] * length, "labels": list(range(length))}
    return lib.define(lambda: lib.fn.readers.file(**files, name="Reader", **options)[1])()


def epoch(iterator):
    return [[outputs["x"][:, 0].tolist() for outputs in step] for step in iterator]


def sizes(steps):
    return [[len(labels) for labels in step] for step in steps]


def test_signatures_and_constants():
    def script(lib):
        callables = lib.plugin.DALIGenericIterator, lib.plugin.DALIClassificationIterator, lib.plugin.feed_ndarray
        parameters = [inspect.signature(one).parameters.values() for one in callables]
        policies = {policy.name: policy.value for policy in lib.policy}
        return [[(p.name, str(p.default)) for p in each] for each in parameters], policies

    same(script)


@pytest.mark.parametrize("length", [9, 10])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_readers_first_epoch(policy, length):
    def script(lib):
        options = {"reader_name": "Reader", "last_batch_policy": lib.policy[policy]}
        iterator = lib.plugin.DALIGenericIterator(reader(lib, length), ["x"], **options)
        return len(iterator), iterator.size, epoch(iterator)

    same(script)


@pytest.mark.parametrize("policy", POLICIES)
def test_padded_shards(policy):
    """Which samples a shard holds differs by design."""

    def script(lib):
        pipes = [reader(lib, shard_id=shard, num_shards=2, pad_last_batch=True) for shard in range(2)]
        iterator = lib.plugin.DALIGenericIterator(pipes, ["x"], -1, "Reader", last_batch_policy=lib.policy[policy])
        return len(iterator), iterator.size, [sizes(epoch(iterator)) for _ in range(3)]

    same(script)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("size", [5, 6, 10, 14])
@pytest.mark.parametrize("policy", POLICIES)
def test_epochs_of_a_given_size(policy, size, padded):
    def script(lib):
        options = {"last_batch_policy": lib.policy[policy], "last_batch_padded": padded}
        iterator = lib.plugin.DALIGenericIterator(reader(lib), ["x"], size, **options)
        return len(iterator), iterator.size, [epoch(iterator) for _ in range(4)]

    same(script)


@pytest.mark.parametrize("auto_reset", [False, True])
def test_next_after_the_end(auto_reset):
    def script(lib):
        iterator = lib.plugin.DALIGenericIterator(reader(lib, 6), ["x"], reader_name="Reader", auto_reset=auto_reset)
        ended = [next(iterator, None) is None for _ in range(4)]
        if not auto_reset:
            iterator.reset()
        return ended, iterator.next()[0]["x"].tolist()

    same(script)


@pytest.mark.parametrize("size", [-1, 6])
@pytest.mark.parametrize("auto_reset", [False, True])
@pytest.mark.parametrize("cycle", ["raise", "no"])
def test_an_external_source_alone(cycle, auto_reset, size):
    def script(lib):
        batches = [np.arange(start, start + 3)[:, None] for start in (0, 3)]
        pipe = lib.define(lambda: lib.fn.external_source(batches, cycle=cycle))()
        iterator = lib.plugin.DALIGenericIterator(pipe, ["x"], size, auto_reset=auto_reset)
        return [epoch(iterator) for _ in range(3)]

    same(script)


def test_feeding_and_the_small_methods():
    def script(lib):
        (batch,) = reader(lib).run()
        fed = lib.plugin.feed_ndarray(batch.as_tensor(), torch.empty(3, 1, dtype=torch.int32))
        raw = np.empty(3, np.int32)
        batch.copy_to_external(ctypes.c_void_p(raw.ctypes.data))
        batch.set_layout("C")
        tensor = batch.as_tensor()
        seen = [fed.tolist(), raw.tolist(), batch.as_reshaped_tensor([1, 3]).shape(), tensor.layout()]
        seen += [tensor.squeeze(0), tensor.squeeze(), tensor.shape(), tensor.layout(), tensor.squeeze()]
        tensor.reinterpret(lib.types.FLOAT)
        return seen, np.array(tensor).tolist()

    same(script)
