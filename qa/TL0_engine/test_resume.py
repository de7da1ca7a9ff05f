"""Promise 4: resume anywhere."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeflow import Loader, StateError, fn, pipeline_def
from qa.support.engine import (
    apply,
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
from qa.support.files import write_tree

SHUFFLED = {"random_shuffle": True}


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@settings(max_examples=80)
@given(lengths, st.tuples(batch_sizes, batch_sizes), st.tuples(rank_counts, rank_counts), thread_counts, st.integers(0))
@example(1000, (32, 32), (3, 2), 2, 5)
@example(26, (6, 2), (4, 5), 2, 1)
def test_one_state_restores_any_ranks(length, batch_size, ranks, threads, stop):
    before = rank_loaders(length, ranks[0], batch_size=batch_size[0], threads=threads, seed=4, seed_step=1)
    stop %= len(before[0])
    seen = flat(flat(valid_labels(loader, itertools.islice(loader, stop))) for loader in before)
    after = rank_loaders(length, ranks[1], batch_size=batch_size[1], threads=threads, seed=None)
    for loader in after:
        loader.load_state_dict(saved(before[-1]))
    assert sorted(seen + epoch_labels(after)) == list(range(length))
    assert sorted(epoch_labels(after)) == list(range(length))
    assert after[0].info.epoch == 1


@pytest.mark.parametrize("last_batch", ["partial", "drop", "pad"])
@pytest.mark.parametrize("stop", range(5))
def test_resuming_is_as_if_uninterrupted_even_with_an_operator_added(last_batch, stop):
    def graph(labels):
        return apply(lambda label, generator: [label, generator.random()], labels)

    def stream(loader):
        return ((batch[0].tolist(), loader.info.epoch) for _ in itertools.count() for batch in loader)

    first = Loader(numbers(10, lambda labels: [graph(labels)], seed=None, reader=SHUFFLED), last_batch)
    running = stream(first)
    list(itertools.islice(running, stop))
    changed = numbers(10, lambda labels: [graph(labels), fn.random.normal()], seed=None, reader=SHUFFLED)
    second = Loader(changed, last_batch)
    second.load_state_dict(saved(first))
    assert list(itertools.islice(stream(second), 7)) == list(itertools.islice(running, 7))


def test_set_epoch_keeps_a_restored_position_only_for_its_epoch():
    loader = Loader(numbers(10))
    next(iter(loader))
    state = saved(loader)
    for epoch, start in (0, 4), (1, 0):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert epoch_labels([loader]) == list(range(start, 10))


def test_a_tail_that_is_dropped_after_resuming_does_not_repeat_the_epoch():
    before = Loader(numbers(10, batch_size=2), "drop")
    list(itertools.islice(before, 4))
    after = Loader(numbers(10, batch_size=4), "drop")
    after.load_state_dict(saved(before))
    after.set_epoch(0)
    assert list(after) == []
    after.set_epoch(1)
    assert (epoch_labels([after]), after.info.epoch) == (list(range(8)), 1)


def test_ranks_seeded_one_by_one_keep_their_own_draws():
    before, after = (rank_loaders(16, 2, lambda labels: fn.random.uniform(labels), seed_step=1) for _ in range(2))
    after[1].load_state_dict(saved(before[0]))
    assert np.array_equal(list(after[1]), list(before[1]))


def test_numpy_integers_as_settings_leave_the_state_plain_json():
    reader = {"shard_id": np.int64(1), "num_shards": np.int64(2), "seed": np.int64(3)}
    loader = Loader(numbers(20, batch_size=np.int32(2), seed=np.int64(1), reader=reader))
    next(iter(loader))
    assert saved(loader)["position"] == 4


def test_a_moved_data_set_resumes_and_a_changed_one_is_refused(tmp_path):
    def loader_of(folder, *names):
        write_tree(tmp_path / folder, dict.fromkeys(names, "x"))
        return Loader(pipeline_def(lambda: fn.readers.file(file_root=tmp_path / folder)[1])(batch_size=1))

    original = loader_of("original", "a/1.jpg", "b/2.jpg")
    next(iter(original))
    moved = loader_of("else/where", "a/1.jpg", "b/2.jpg")
    moved.load_state_dict(saved(original))
    assert valid_labels(moved) == [[1]]
    for other in loader_of("renamed", "a/1.jpg", "b/3.jpg"), loader_of("grown", "a/1.jpg", "b/2.jpg", "b/3.jpg"):
        with pytest.raises(StateError, match="different data set"):
            other.load_state_dict(saved(original))


CHANGES = [
    *({"version": 2}, {"epoch": -1}, {"epoch": 2**70}, {"epoch": True}, {"position": 10}, {"position": -1}),
    *({"position": 1.5}, {"position": "4"}, {"seed": None}, {"readers": []}, {"readers": [None]}, {"readers": {}}),
]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_a_damaged_state_is_refused_and_changes_nothing(change):
    loader = Loader(numbers(10))
    with pytest.raises(StateError):
        loader.load_state_dict(saved(loader) | change)
    assert epoch_labels([loader]) == list(range(10))


def test_what_is_not_a_state_is_refused():
    loader = Loader(numbers(10))
    state = saved(loader)
    for other in None, [], json.dumps(state), *({k: v for k, v in state.items() if k != key} for key in state):
        with pytest.raises(StateError, match="not a loader state"):
            loader.load_state_dict(other)
    with pytest.raises(StateError, match="random_shuffle=False"):
        Loader(numbers(10, reader=SHUFFLED)).load_state_dict(state)
