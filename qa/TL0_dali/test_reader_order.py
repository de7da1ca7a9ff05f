"""Seeds, padding and lengths of readers: as DALI's scripts expect under `run` and its iterators, and under `Loader`."""

import warnings

import pytest

from pipeflow import DatasetError, Loader, Pipeline, fn, samplers
from pipeflow.plugin.pytorch import DALIGenericIterator, LastBatchPolicy
from qa.support.engine import flat, valid_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def readers(*each, **common):
    with Pipeline(4, 1, seed=0) as pipe:
        options = [{"length": 10, "name": f"r{n}"} | common | own for n, own in enumerate(each)]
        pipe.set_outputs(*(fn.readers.file(files=[__file__] * o.pop("length"), **o)[1] for o in options))
    return pipe


def runs(pipe, steps):
    """Each output's labels."""
    outputs = zip(*(pipe.run() for _ in range(steps)), strict=True)
    return [flat(batch.as_array()[:, 0].tolist() for batch in output) for output in outputs]


def epoch(iterator):
    steps = [step for (step,) in iterator]
    return [flat(step[name][:, 0].tolist() for step in steps) for name in iterator.output_map]


@pytest.mark.parametrize("shuffle", ["random_shuffle", "shuffle_after_epoch"])
@pytest.mark.parametrize("epochs", [{"reader_name": "r0"}, {"size": 12}])
def test_a_seed_for_each_rank_gives_exact_epochs(shuffle, epochs):
    pipes = [readers({shuffle: True}, length=36, seed=12 + rank, shard_id=rank, num_shards=3) for rank in range(3)]
    iterators = [DALIGenericIterator(pipe, ["x"], **epochs) for pipe in pipes]
    first, second = (flat(epoch(iterator)[0] for iterator in iterators) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(36)) and first != second


@pytest.mark.parametrize("shards", [1, 2])
def test_which_readers_stay_paired(shards):
    def paired(shuffle, key, *seeds):
        pipe = readers(*({shuffle: True, key: seed} for seed in seeds), num_shards=shards)
        return len({tuple(labels) for labels in runs(pipe, 5)}) == 1

    assert paired("shuffle_after_epoch", "seed", 1, 2, None) and paired("random_shuffle", "seed", 3, 3)
    assert not paired("random_shuffle", "seed", 1, 2)
    assert not paired("shuffle_after_epoch", "shuffle_after_epoch_seed", 1, 2)


def test_a_loader_keeps_to_the_readers_seed_and_names_a_safe_spelling():
    shard = {"random_shuffle": True, "shard_id": 1, "num_shards": 2}
    with pytest.warns(UserWarning, match="differs between ranks.*shuffle_after_epoch_seed"):
        warned = valid_labels(Loader(readers(shard, seed=5)))
    safe = valid_labels(Loader(readers(shard, shuffle_after_epoch_seed=5)))
    whole = flat(valid_labels(Loader(readers({}, random_shuffle=True, seed=5))))
    assert flat(warned) == flat(safe) == whole[1::2] == runs(readers(shard, shuffle_after_epoch_seed=5), 2)[0][:5]
    with pytest.warns(UserWarning, match="does not keep their samples paired"):
        Loader(readers({"seed": 1}, {"seed": 2}, shuffle_after_epoch=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [*range(10), 9, 9]),
        ({"shard_id": 1, "num_shards": 3}, [1, 4, 7, 7]),
        ({"shard_id": 1, "num_shards": 2, "length": 9}, [1, 3, 5, 7, 7, 7, 7, 7]),
        ({"shard_id": 2, "num_shards": 3, "length": 2}, [1, 1, 1, 1]),
        ({"shard_id": 1, "num_shards": 2, "sampler": samplers.ContiguousShards()}, [5, 6, 7, 8, 9, 9, 9, 9]),
    ],
)
def test_pad_last_batch_repeats_the_ranks_last_sample(options, expected):
    assert runs(readers(options, pad_last_batch=True), len(expected) // 2) == [expected * 2]
    assert epoch(DALIGenericIterator(readers(options, pad_last_batch=True), ["x"], reader_name="r0")) == [expected]


def test_readers_of_different_lengths_each_start_again():
    with pytest.warns(UserWarning, match="differ in length"):
        assert runs(readers({}, {"length": 7}), 6) == [[n % length for n in range(24)] for length in (10, 7)]
        padded = runs(readers({}, {"length": 7}, pad_last_batch=True), 6)
        assert padded == [[*range(10), 9, 9] * 2, [*range(7), 6] * 3]
        shuffled = runs(readers({}, {"length": 6, "random_shuffle": True}), 3)[1]
        assert sorted(shuffled[:6]) == sorted(shuffled[6:]) == list(range(6)) and shuffled[:6] != shuffled[6:]
        options = {"reader_name": "r1", "last_batch_policy": LastBatchPolicy.PARTIAL}
        iterator = DALIGenericIterator(readers({}, {"length": 7}), ["a", "b"], **options)
        assert [epoch(iterator) for _ in range(2)] == [[[*range(7)]] * 2, [[7, 8, 9, 0, 1, 2, 3], [*range(7)]]]
    with pytest.raises(DatasetError, match="must agree"):
        Loader(readers({}, {"length": 7}))


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"num_shards": 1}, 0), ({"num_shards": 2}, 0)])
def test_a_reader_without_shards_in_a_job_of_several_ranks_warns_once(monkeypatch, options, count):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with warnings.catch_warnings(record=True, action="always") as caught:
        loader = Loader(readers(options))
        list(loader), list(loader)
    messages = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
    assert ["each of this job's 2 ranks reads all" in message for message in messages] == [True] * count
