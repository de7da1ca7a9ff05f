"""DALI's iterators, where they differ from DALI's or need no DALI to be judged."""

import numpy as np
import pytest

import pipeflow
from pipeflow.plugin.base_iterator import LastBatchPolicy
from qa.support.engine import flat, numbers
from qa.support.handover import made

plugin = pytest.importorskip("pipeflow.plugin.pytorch")


def named(length=10, *arguments, reader=None, **settings):
    return numbers(length, *arguments, reader={"name": "Reader"} | (reader or {}), **settings)


def epoch(iterator):
    return [flat(outputs["x"][:, 0].tolist() for outputs in step) for step in iterator]


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({}, [[8, 9, 0, 1]]),
        ({"last_batch_policy": LastBatchPolicy.DROP}, []),
        ({"last_batch_policy": LastBatchPolicy.PARTIAL}, [[8, 9]]),
        ({"fill_last_batch": False}, [[8, 9]]),
    ],
)
def test_every_epoch_is_whole_even_after_a_break(options, last):
    iterator = plugin.DALIGenericIterator(named(), ["x"], reader_name="Reader", **options)
    expected = [[0, 1, 2, 3], [4, 5, 6, 7], *last]
    assert len(iterator) == len(expected) and epoch(iterator) == expected
    iterator.reset()
    next(iterator)
    assert epoch(iterator) == expected and iterator.loaders[0].epoch == 3


@pytest.mark.parametrize("epochs", [{"reader_name": "Reader"}, {"size": 17}])
def test_several_pipelines_give_each_sample_once(epochs):
    pipes = [named(17, reader={"shard_id": shard, "num_shards": 2}) for shard in range(2)]
    iterator = plugin.DALIGenericIterator(pipes, ["x"], last_batch_policy=LastBatchPolicy.PARTIAL, **epochs)
    steps = epoch(iterator)
    assert sorted(flat(steps)) == list(range(17)) and len(steps) == len(iterator)


def test_without_size_or_reader_it_is_endless():
    iterator = plugin.DALIGenericIterator(named(3), ["x"])
    assert flat(next(iterator)[0]["x"][:, 0].tolist() for _ in range(3)) == [0, 1, 2] * 4
    with pytest.raises(TypeError, match="has no length"):
        len(iterator)


@pytest.mark.parametrize("epochs", [{"reader_name": "Reader"}, {"size": 4}])
@pytest.mark.parametrize("keys", [("label", "data"), ("a", "b")])
def test_dict_and_ragged_outputs(epochs, keys):
    pipe = named(4, lambda labels: dict(zip(keys, (labels, made(np.arange, labels)), strict=True)))
    ((outputs,),) = plugin.DALIClassificationIterator(pipe, **epochs)
    dense, ragged = (outputs[name] for name in (keys if "data" in keys else ("data", "label")))
    assert dense.tolist() == [[0], [1], [2], [3]] and [len(sample) for sample in ragged] == [0, 1, 2, 3]


@pytest.mark.parametrize("epochs", [{"reader_name": "Reader"}, {"size": 8}])
def test_one_pipelines_bad_sample_costs_the_others_nothing(epochs):
    def graph(labels):
        return made(lambda label: np.int32([label + 0 // (label - 3)]), labels)

    pipes = [named(8, graph, reader={"shard_id": shard, "num_shards": 2}) for shard in range(2)]
    iterator = plugin.DALIGenericIterator(pipes, ["x"], **epochs)
    with pytest.raises(pipeflow.SampleError):
        next(iterator)
    first, second = (outputs["x"][:, 0].tolist() for outputs in next(iterator))
    assert (first, second[:3]) == ([0, 2, 4, 6], [1, 5, 7])


def test_the_ragged_iterator_gives_each_output_the_form_that_is_asked_for():
    def graph(labels):
        return labels, labels, made(lambda n: np.full((n, 2), n), labels)

    def iterator(tags):
        return plugin.DALIRaggedIterator(named(4, graph), ["a", "b", "c"], reader_name="Reader", output_types=tags)

    ((outputs,),) = iterator(["dense", "sparse_list", "sparse_coo"])
    assert isinstance(outputs["b"], list) and [sample.tolist() for sample in outputs["b"]] == outputs["a"].tolist()
    assert outputs["c"].to_dense().tolist() == [[[n, n]] * n + [[0, 0]] * (3 - n) for n in range(4)]
    with pytest.raises(ValueError, match="'c' differ in shape"):
        next(iterator(None))
    with pytest.raises(ValueError, match="output_types must be"):
        iterator(["dense", "dense", "ragged"])


def test_a_source_that_ends_before_size_starts_the_count_again():
    with pipeflow.Pipeline(1, 1) as pipe:
        pipe.set_outputs(pipeflow.fn.external_source(list(np.arange(2).reshape(2, 1, 1)), cycle="raise"))
    iterator = plugin.DALIGenericIterator(pipe, ["x"], size=3)
    assert [epoch(iterator) for _ in range(3)] == [[[0], [1]]] * 3


def test_data_that_is_fed_after_the_iterator_is_made():
    with pipeflow.Pipeline(2, 1) as pipe:
        pipe.set_outputs(pipeflow.fn.external_source(name="input"))
    iterator = plugin.DALIGenericIterator(pipe, ["x"], prepare_first_batch=False)
    pipe.feed_input("input", np.int32([[5], [6]]))
    assert next(iterator)[0]["x"].tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipelines": []}, "must be a Pipeline or a list"),
        ({"pipelines": [named(), named(batch_size=2)]}, r"differ in batch size: \[4, 2\]"),
        ({"pipelines": [named(), named(20)], "reader_name": "Reader"}, r"differ in steps: \[3, 5\]"),
        ({"output_map": ["x", "y"]}, r"has 1 output"),
        ({"output_map": ["x", "x"]}, "distinct names"),
        ({"reader_name": "Other"}, "no reader is named 'Other'"),
        ({"reader_name": "Reader", "size": 5}, "one or the other"),
        ({"size": 0}, "must not be 0"),
        ({"last_batch_policy": "drop"}, "must be a LastBatchPolicy"),
        ({"auto_reset": "maybe"}, "auto_reset must be"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        next(plugin.DALIGenericIterator(**{"pipelines": named(), "output_map": ["x"]} | options))


def test_a_subclass_may_derive_its_length_from_the_size():
    class Counted(plugin.DALIGenericIterator):
        def __len__(self):
            return self._size // self.batch_size

    iterator = Counted(named(), ["x"], reader_name="Reader")
    assert (iterator.size, len(iterator), len(epoch(iterator))) == (12, 3, 3)


def test_the_next_method_follows_a_subclass():
    class Labels(plugin.DALIGenericIterator):
        def __next__(self):
            return super().__next__()[0]["x"][:, 0].tolist()

    iterator = Labels(named(), ["x"], reader_name="Reader")
    assert [next(iterator), iterator.next()] == [[0, 1, 2, 3], [4, 5, 6, 7]]
