"""`pipe.failures` in a long run: it says what users need, and holds on to little."""

import pickle
import warnings
import weakref

import numpy as np
import pytest

from pipeflow import ErrorBudgetExceeded, Loader, SampleError, SampleWarning
from pipeflow.runtime import failures
from qa.support.engine import apply, no_cycle_collector, numbers

pytestmark = pytest.mark.filterwarnings("ignore::pipeflow.SampleWarning")


def failing(bad_in_epoch, length=12, **settings):
    """Yields the pipeline after each epoch, in which the samples `bad_in_epoch(epoch)` fail."""

    def check(label, generator):
        if label in bad_in_epoch(epoch):
            raise ValueError(f"off in epoch {epoch}")
        return label

    pipe = numbers(length, lambda labels: apply(check, labels), on_error="skip", prefetch_queue_depth=0, **settings)
    with Loader(pipe) as loader:
        for epoch in range(100):  # noqa: B007
            list(loader)
            yield pipe


def after(epochs, run):
    return [next(run) for _ in range(epochs)][-1]


def test_a_bad_sample_is_listed_once_with_its_latest_error_and_a_count():
    listed = after(5, failing(lambda epoch: {1, 9} if epoch < 3 else {1})).failures
    assert [(error.index, error.epoch, error.count) for error in listed] == [(9, 2, 3), (1, 4, 5)]
    assert [repr(error.__cause__) for error in listed] == [f"ValueError('off in epoch {n}')" for n in (2, 4)]
    assert pickle.loads(pickle.dumps(listed[1])).count == 5


def test_samples_that_failed_longest_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr(failures, "SAMPLES_KEPT", 4)
    listed = after(10, failing(lambda epoch: {0, epoch + 1}, error_budget=2)).failures
    assert [(error.index, error.count) for error in listed] == [(8, 1), (9, 1), (0, 10), (10, 1)]


def test_all_that_broke_the_budget_are_listed(monkeypatch):
    monkeypatch.setattr(failures, "SAMPLES_KEPT", 2)
    run = failing(lambda epoch: range(0, 12, 2) if epoch else (), error_budget=5)
    pipe = next(run)
    with pytest.raises(ErrorBudgetExceeded):
        next(run)
    assert [error.index for error in pipe.failures] == [0, 2, 4, 6, 8, 10]


def test_warnings_are_not_repeated_and_do_not_pile_up_in_the_users_module():
    loader = Loader(numbers(4, lambda labels: apply(lambda label, generator: 1 // label, labels), on_error="skip"))
    with warnings.catch_warnings(record=True, action="default", category=SampleWarning) as caught:
        assert [len(list(loader)) for _ in range(3)] == [1, 1, 1]
        assert sum(warning.category is SampleWarning for warning in caught) == 1
        assert "skipped" not in str(globals().get("__warningregistry__"))


def beside_another_cause(view):
    try:
        raise KeyError
    except KeyError:
        raise ValueError from OSError()


def in_a_group(view):
    try:
        raise KeyError
    except KeyError as error:
        errors = [error]
    raise ExceptionGroup("several", errors)


def as_an_argument(view):
    raise ValueError("too dark", view)


def as_an_attribute(view):
    error = ValueError()
    error.image = view
    raise error


@pytest.mark.parametrize(
    "fail", [beside_another_cause, in_a_group, as_an_argument, as_an_attribute, lambda view: view.no_such_attribute]
)
def test_a_listed_error_does_not_keep_its_batch_alive(fail):
    batches = []

    def check(label, generator):
        if label == 0:
            batches.append(weakref.ref(batch := np.zeros((4, 9))))
            fail(batch[0])
        return label

    pipe = numbers(4, lambda labels: apply(check, labels), on_error="skip", prefetch_queue_depth=0)
    pipe.run()
    assert len(pipe.failures) == 1 and [batch() for batch in batches] == [None]


@no_cycle_collector()
def test_a_raised_error_lets_go_of_its_batch_once_it_is_handled():
    batches = []

    def check(label, generator):
        batches.append(weakref.ref(batch := np.zeros(9)))
        if label == 0:
            raise ValueError(batch.size)
        return label

    pipe = numbers(4, lambda labels: apply(check, labels), prefetch_queue_depth=0)
    try:
        pipe.run()
    except SampleError:
        pipe.close()
    assert batches and all(batch() is None for batch in batches)
