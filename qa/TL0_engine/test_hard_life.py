"""Several callers, forks in the middle of a batch, and samples that ask for too much."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from pipeflow import Loader, SampleError, SampleWarning, fn, pipeline_def, types
from pipeflow.custom import Operator, emit
from pipeflow.pipeline import runner_of
from qa.support.engine import flat, numbers
from qa.support.files import run_python


def test_threads_that_share_a_pipeline_get_each_sample_once():
    pipe = numbers(400, reader={"random_shuffle": True})
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda _: pipe.run()[0].as_array()[:, 0].tolist(), range(100)))
    assert sorted(flat(batches)) == list(range(400))


def ask(pipe, values):
    return runner_of(pipe).run(lambda: pipe.feed_input("x", np.float32(values)))[0].as_array().tolist()


def test_each_thread_gets_the_answer_to_its_own_inputs():
    pipe = pipeline_def(lambda: fn.external_source(name="x"), batch_size=1, num_threads=2)()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: ask(pipe, [n]), range(200))) == [[n] for n in range(200)]


def test_the_rest_of_a_call_that_raised_is_not_the_next_callers_answer():
    def graph():
        return fn.random.coin_flip(probability=fn.external_source(name="x", dtype=types.FLOAT, ndim=0))

    pipe = pipeline_def(graph, batch_size=2, num_threads=1)()
    with pytest.raises(SampleError, match="probability"):
        ask(pipe, [0, 7])
    assert [ask(pipe, [1, 0]), ask(pipe, [1, 1])] == [[1, 0], [1, 1]]


FORK = """
import os, signal, threading, time
from pipeflow.runtime import forking
from qa.support.engine import apply, numbers

lock, inside, parent = threading.Lock(), threading.Event(), os.getpid()
forking.WAIT_SECONDS = {patience}

def read(label, generator):
    with lock:
        if label == 4 and os.getpid() == parent:
            inside.set()
            time.sleep({seconds})
    return label

pipe = numbers(100, lambda labels: apply(read, labels), prefetch_queue_depth=1)
pipe.run()
inside.wait()
if not os.fork():
    signal.alarm(60)
    try:
        print(pipe.run()[0].as_array()[:, 0].tolist(), flush=True)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    ("seconds", "patience", "expected"), [(0.3, 600, "[4.0, 5.0, 6.0, 7.0]"), (3600, 0.1, "Make a new pipeline")]
)
def test_a_child_forked_while_a_batch_holds_a_lock_does_not_hang(seconds, patience, expected):
    assert expected in run_python(FORK.format(seconds=seconds, patience=patience))[0]


def survivors(operator, values, **settings):
    """The outputs by index, and the failures, of one batch in which each sample has its own argument."""
    pipe = pipeline_def(lambda: operator(fn.readers.dataset(values)), batch_size=len(values), on_error="skip", seed=1)
    with Loader(pipe(**settings)) as loader, pytest.warns(SampleWarning):
        (batch,) = loader
        return dict(zip(loader.info.indices.tolist(), batch, strict=True)), loader.pipe.failures


def padded(length):
    signal = types.Constant(np.ones(3, np.float32))
    return fn.slice(signal, start=0, shape=length, axes=0, out_of_bounds_policy="pad")


@pytest.mark.parametrize("operator", [padded, lambda n: fn.random.uniform(shape=n), lambda n: fn.random.beta(shape=n)])
def test_a_huge_shape_costs_one_sample(operator):
    outputs, (failure,) = survivors(operator, [4, 2**31 - 1, 5])
    assert {index: len(output) for index, output in outputs.items()} == {0: 4, 2: 5}
    assert failure.index == 1 and "max_sample_bytes" in failure.reason


def test_the_limit_is_adjustable_and_holds_for_each_sample_and_not_the_batch():
    outputs, (failure,) = survivors(padded, [250, 251, 250, 250], max_sample_bytes=1000)
    assert list(outputs) == [0, 2, 3] and "1,004 bytes" in failure.reason


@dataclass(frozen=True)
class Greedy(Operator):
    def run_cpu(self, ctx, sizes):
        ctx.tally("samples", ctx.size)
        np.empty(sum(int(sizes[i]) for i in range(ctx.size)), np.uint8)
        return sizes


def test_a_sample_that_the_machine_has_no_room_for_fails_alone():
    outputs, (failure,) = survivors(lambda sizes: emit(Greedy(), sizes), [1, 2, 2**60])
    assert outputs == {0: 1, 1: 2} and isinstance(failure.__cause__, MemoryError)


def test_arguments_may_differ_in_shape_and_a_wrong_one_costs_one_sample():
    ranges = [np.float32(values) for values in ([5, 5], [1, 2, 3], [7], [9, 9])]
    outputs, (failure,) = survivors(lambda bounds: fn.random.uniform(range=bounds), ranges)
    assert outputs == {0: 5, 2: 7, 3: 9} and "takes 1 or 2 values, not 3" in failure.reason


def test_an_argument_that_only_the_operator_can_refuse_costs_one_sample():
    outputs, (failure,) = survivors(padded, [np.int32([1, 2]), np.int32([4])])
    assert failure.index == 0 and outputs[1].tolist() == [1, 1, 1, 0]


def test_a_profile_sums_what_operators_count():
    graph = lambda: emit(Greedy(), fn.readers.dataset([1] * 12))  # noqa: E731
    with Loader(pipeline_def(graph, batch_size=4, prefetch_queue_depth=0)()) as loader:
        list(loader)
        profile = loader.pipe.profile()
    assert profile.tallies == {"samples": 12} and "counted samples: 12" in str(profile)
