"""Promise 5: one bad sample costs one sample."""

import math
import os
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeflow import ErrorBudgetExceeded, Loader, SampleError, SampleWarning, fn, pipeline_def
from pipeflow.graph.trace import emit
from qa.support.engine import (
    Apply,
    apply,
    batch_sizes,
    epoch_labels,
    lengths,
    numbers,
    rank_counts,
    rank_loaders,
    thread_counts,
)
from qa.support.files import jpeg, write_tree

pytestmark = pytest.mark.filterwarnings("ignore::pipeflow.SampleWarning")


class Spoiled(Exception):
    pass


def failing(bad):
    def check(label, generator):
        if label in bad:
            raise Spoiled(f"sample {label} is off")
        return label

    return lambda labels: emit(Apply(check), labels)


def survive(loader):
    """One epoch's batches with their descriptions, and the errors raised on the way."""
    batches, errors, loop = [], [], iter(loader)
    while True:
        try:
            batches.append((next(loop), loader.info))
        except SampleError as error:
            errors.append(error)
        except StopIteration:
            return batches, errors


@pytest.mark.parametrize("last_batch", ["partial", "drop", "pad"])
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@settings(max_examples=25)
@given(lengths, batch_sizes, rank_counts, thread_counts, st.sets(st.integers(0, 30), max_size=12))
@example(12, 2, 2, 2, {0, 2, 11})
@example(5, 1, 3, 1, {0, 4})
def test_only_bad_samples_are_lost(on_error, last_batch, length, batch_size, ranks, threads, bad):
    span = batch_size * ranks
    length = max(length, span) if last_batch == "drop" else length
    steps = length // span if last_batch == "drop" else math.ceil(length / span)
    due = set(range(min(length, steps * span)))
    bad = bad - {length // 2}  # something must be left to deliver
    options = {"batch_size": batch_size, "threads": threads, "on_error": on_error, "last_batch": last_batch}
    seen, reported = [], []
    for loader in rank_loaders(
        length, ranks, lambda x: (x, failing(bad)(x)), reader={"random_shuffle": False}, **options
    ):
        batches, errors = survive(loader)
        assert len(batches) == steps
        assert not (loader.pipe.failures if on_error == "raise" else errors)
        reported += errors + loader.pipe.failures
        for (labels, checked), info in batches:
            assert labels[:, 0].tolist() == checked[:, 0].tolist() == info.indices.tolist()
            assert not bad & set(info.indices.tolist())
            full = last_batch == "pad" or (last_batch, on_error) == ("drop", "replace")
            assert (batch_size if full else 1) <= len(labels) <= batch_size
            seen += labels[: info.valid, 0].tolist()
    assert sorted(error.index for error in reported) == sorted(due & bad)
    assert all(isinstance(error.__cause__, Spoiled) for error in reported)
    if on_error == "replace":
        assert len(seen) == len(due) and set(seen) >= due - bad
    else:
        assert sorted(seen) == sorted(due - bad)


def test_the_error_names_source_operator_line_and_cause():
    with pytest.raises(SampleError) as caught:
        numbers(4, failing({2})).run()
    error, line = caught.value, failing(()).__code__.co_firstlineno
    assert str(error) == f"{error.source}: Apply ({__file__}:{line}) failed: sample 2 is off"
    assert os.path.isfile(error.source) and error.__cause__.__traceback__ is not None
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_run_goes_on_after_an_error():
    pipe = numbers(8, failing({2}))
    with pytest.raises(SampleError):
        pipe.run()
    assert [pipe.run()[0].as_array()[:, 0].tolist() for _ in range(2)] == [[0, 1, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("bad", [2, 6])
def test_a_loop_left_by_an_error_is_abandoned_like_any_other(bad):
    loader = Loader(numbers(8, failing({bad})))
    for epoch in 0, 1, 1:
        with pytest.raises(SampleError) as caught:
            list(loader)
        assert (caught.value.index, caught.value.epoch) == (bad, epoch)
        if epoch:
            loader.set_epoch(1)


@pytest.mark.parametrize("take", [lambda pipe: pipe.run(), lambda pipe: next(iter(Loader(pipe)))])
@pytest.mark.parametrize(("on_error", "verb"), [("skip", "skipped"), ("replace", "replaced")])
def test_warnings_point_at_the_users_code_and_ignore_prefetched_batches(take, on_error, verb):
    pipe = numbers(8, failing({1, 5}), on_error=on_error)
    with pytest.warns(SampleWarning, match=f"{verb} .*sample 1 is off") as caught:
        take(pipe)
    assert [warning.filename for warning in caught if warning.category is SampleWarning] == [__file__]
    assert [error.index for error in pipe.failures] == [1]


def test_replacements_do_not_depend_on_batching():
    def epoch(batch_size):
        return epoch_labels([Loader(numbers(30, failing(range(5, 20)), batch_size=batch_size, on_error="replace"))])

    assert epoch(1) == epoch(7)
    assert len(set(epoch(7)[5:20])) > 4


def test_a_failure_does_not_shift_other_samples_draws():
    def draws(bad):
        def graph(labels):
            return apply(lambda label, generator: [label, generator.random()], failing(bad)(labels))

        return np.concatenate(list(Loader(numbers(8, graph, on_error="skip")))).tolist()

    assert draws({1, 6}) == [row for row in draws(()) if row[0] not in (1, 6)]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_the_budget_is_per_epoch(on_error):
    within = Loader(numbers(12, failing({1, 5, 9}), on_error=on_error, error_budget=3))
    assert [len(list(within)) for _ in range(3)] == [3, 3, 3]
    with pytest.raises(ErrorBudgetExceeded, match="error_budget=2") as caught:
        list(Loader(numbers(12, failing({1, 5, 9}), on_error=on_error, error_budget=2)))
    assert caught.value.__cause__.index == 9


def test_the_default_budget_stops_a_ruined_data_set():
    pipe = numbers(300, failing(range(0, 300, 2)), batch_size=50, on_error="skip")
    with pytest.raises(ErrorBudgetExceeded):
        list(Loader(pipe))
    assert len(pipe.failures) == 101


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_nothing_but_bad_samples_ends_in_an_error(on_error):
    with pytest.raises(ErrorBudgetExceeded, match="whole batch"):
        survive(Loader(numbers(6, failing(range(6)), on_error=on_error)))


def test_warnings_as_errors_lose_no_batch():
    loop = iter(Loader(numbers(4, failing({0}), on_error="skip")))
    with warnings.catch_warnings(action="error", category=SampleWarning), pytest.raises(SampleWarning):
        next(loop)
    assert next(loop)[:, 0].tolist() == [1, 2, 3]


def test_a_bad_per_sample_argument_fails_its_sample():
    pipe = numbers(4, lambda labels: fn.random.coin_flip(probability=labels), on_error="skip")
    assert pipe.run()[0].as_array().tolist() == [0, 1]
    assert ["probability must be from 0 to 1" in error.reason for error in pipe.failures] == [True, True]


@pipeline_def(num_threads=2, prefetch_queue_depth=1)
def decoding(paths):
    contents, labels = fn.readers.file(files=paths)
    return fn.decoders.image(contents), labels


DAMAGE = {
    "half": lambda path: path.write_bytes(jpeg()[: len(jpeg()) // 2]),
    "empty": lambda path: path.write_bytes(b""),
    "html": lambda path: path.write_text("<!DOCTYPE html><title>404</title>"),
    "deleted": lambda path: path.unlink(),
    "folder": lambda path: (path.unlink(), path.mkdir()),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_and_the_other_five_arrive(tmp_path, damage, on_error):
    paths = write_tree(tmp_path, {f"{n}.jpg": jpeg(n) for n in range(6)})
    ((intact, _),) = Loader(decoding(paths, batch_size=6))
    DAMAGE[damage](paths[2])
    pipe = decoding(paths, batch_size=6, on_error=on_error)
    (((images, labels), info),), errors = survive(Loader(pipe))
    assert [error.source for error in errors + pipe.failures] == [str(paths[2])]
    assert labels[:, 0].tolist() == [0, 1, 3, 4, 5]
    assert info.sources == [str(path) for path in paths if path != paths[2]]
    assert np.array_equal(images, np.delete(intact, 2, axis=0))


@pytest.mark.parametrize("damage", ["half", "deleted"])
def test_a_file_damaged_mid_epoch_costs_only_itself(tmp_path, damage):
    paths = write_tree(tmp_path, {f"{n}.jpg": jpeg(n) for n in range(10)})
    loader = Loader(decoding(paths, batch_size=2, on_error="skip"))
    loop = iter(loader)
    next(loop)
    DAMAGE[damage](paths[6])
    assert [labels[:, 0].tolist() for _, labels in loop] == [[2, 3], [4, 5], [7], [8, 9]]
    (error,) = loader.pipe.failures
    assert isinstance(error.__cause__, FileNotFoundError) == (damage == "deleted")
