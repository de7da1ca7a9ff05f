"""Promises 1 and 2: exact epochs, in one global order."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pipeflow import DatasetError, Loader, Pipeline, fn
from qa.support.engine import (
    batch_sizes,
    epoch_labels,
    flat,
    lengths,
    numbers,
    rank_counts,
    rank_loaders,
    thread_counts,
    valid_labels,
)

SHUFFLED = {"random_shuffle": True}


@given(lengths, batch_sizes, rank_counts, thread_counts)
@example(1000, 32, 3, 2)
@example(26, 6, 4, 2)
@example(10, 1, 4, 1)
@example(2, 3, 5, 1)
def test_each_sample_comes_once_in_equal_steps(length, batch_size, ranks, threads):
    loaders = rank_loaders(length, ranks, batch_size=batch_size, threads=threads, seed_step=1)
    steps = math.ceil(length / (batch_size * ranks))
    for epoch in range(3):
        seen, padding = [], 0
        for loader in loaders:
            batches = [(batch[:, 0].tolist(), loader.info) for batch in loader]
            assert len(batches) == len(loader) == steps
            for labels, info in batches:
                assert 1 <= len(labels) <= batch_size
                assert (info.epoch, info.indices.tolist()) == (epoch, labels)
                seen += labels[: info.valid]
                padding += len(labels) - info.valid
        assert sorted(seen) == list(range(length))
        assert padding == max(0, steps * ranks - length)  # only what no arrangement can avoid


@given(lengths, batch_sizes, rank_counts, thread_counts, st.sampled_from(["drop", "pad"]))
def test_drop_and_pad_give_full_batches(length, batch_size, ranks, threads, last_batch):
    span = batch_size * ranks
    options = {"batch_size": batch_size, "threads": threads, "last_batch": last_batch}
    if last_batch == "drop" and length < span:
        with pytest.raises(ValueError, match="leaves nothing"):
            rank_loaders(length, ranks, **options)
        return
    loaders = rank_loaders(length, ranks, reader={"random_shuffle": False}, **options)
    steps = length // span if last_batch == "drop" else math.ceil(length / span)
    assert sorted(epoch_labels(loaders)) == list(range(min(length, steps * span)))
    for loader in loaders:
        assert [len(batch) for batch in loader] == [batch_size] * steps
        assert len(loader) == steps


@given(lengths, batch_sizes, rank_counts, thread_counts, st.integers(0, 2**70))
def test_ranks_stride_through_one_order(length, batch_size, ranks, threads, seed):
    reader = {"seed": seed}
    (whole,) = rank_loaders(length, 1, seed=99, reader=reader)
    loaders = rank_loaders(length, ranks, batch_size=batch_size, threads=threads, seed_step=1, reader=reader)
    for _ in range(2):
        order = epoch_labels([whole])
        assert [epoch_labels([loader]) for loader in loaders] == [order[rank::ranks] for rank in range(ranks)]


def test_every_seed_and_epoch_has_its_own_order():
    loaders = [Loader(numbers(30, seed=seed, reader=SHUFFLED)) for seed in (1, 2, 3)]
    assert len({tuple(epoch_labels([loader])) for loader in loaders for _ in range(3)}) == 9


def test_unseeded_pipelines_differ_and_show_their_seed():
    first, second = (numbers(30, seed=None, reader=SHUFFLED) for _ in range(2))
    again = numbers(30, seed=first.seed, reader=SHUFFLED)
    assert valid_labels(Loader(again)) == valid_labels(Loader(first)) != valid_labels(Loader(second))


def test_records_sorted_by_class_are_mixed_globally():
    order = np.array(epoch_labels([Loader(numbers(4000, batch_size=500, reader=SHUFFLED))]))
    table = np.histogram2d(np.arange(4000), order, bins=10)[0]
    assert ((table - 40) ** 2 / 40).sum() < 140  # chi-squared with 81 degrees of freedom: p < 1e-4
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 4 / math.sqrt(4000)


def test_leaving_a_loop_abandons_its_epoch():
    loader = Loader(numbers(40, reader=SHUFFLED))
    assert len(list(itertools.islice(loader, 3))) == 3
    assert sorted(epoch_labels([loader])) == list(range(40))
    assert loader.info.epoch == 1


def test_set_epoch_repeats_an_epoch():
    loader = Loader(numbers(20, reader=SHUFFLED))
    epochs = [valid_labels(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert [valid_labels(loader), valid_labels(loader)] == epochs[1:]
    with pytest.raises(ValueError, match="negative"):
        loader.set_epoch(-1)


def test_an_older_loop_cannot_steal_from_a_newer_one():
    loader = Loader(numbers(20))
    older = iter(loader)
    next(older)
    newer = iter(loader)
    with pytest.raises(RuntimeError, match="newer loop"):
        next(older)
    assert flat(valid_labels(loader, newer)) == list(range(20))


@given(lengths, batch_sizes, rank_counts)
def test_run_is_an_endless_stream_of_full_batches(length, batch_size, ranks):
    pipe = numbers(length, batch_size=batch_size, reader={"shard_id": ranks - 1, "num_shards": ranks})
    stream = np.stack([pipe.run()[0].as_array()[:, 0] for _ in range(12)])
    assert stream.tolist() == (np.arange(ranks - 1, 12 * batch_size * ranks, ranks) % length).reshape(12, -1).tolist()


def test_run_with_pad_last_batch_starts_each_epoch_on_a_batch():
    pipe = numbers(6, reader={"pad_last_batch": True})
    batches = [pipe.run()[0].as_array()[:, 0].tolist() for _ in range(3)]
    assert (batches[0], batches[1][:2], len(batches[1]), batches[2]) == ([0, 1, 2, 3], [4, 5], 4, [0, 1, 2, 3])


def two_readers(*counts):
    with Pipeline(4, 1) as pipe:
        pipe.set_outputs(*(fn.readers.file(files=[__file__] * count, random_shuffle=True)[1] for count in counts))
    return pipe


def test_two_readers_stay_paired():
    first, second = map(np.concatenate, zip(*Loader(two_readers(30, 30)), strict=True))
    assert first.tolist() == second.tolist() != sorted(first.tolist())


def test_readers_of_different_lengths_are_refused():
    with pytest.raises(DatasetError, match=r"30 samples.*31 samples"):
        Loader(two_readers(30, 31))
