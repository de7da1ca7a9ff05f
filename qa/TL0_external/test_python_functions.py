"""`fn.python_function` and `sample_operator`."""

import ctypes
import inspect
import threading

import numba
import numpy as np
import pytest

from pipeflow import GraphError, Loader, SampleError, SampleWarning, fn, pipeline_def, types
from pipeflow.custom import sample_operator
from pipeflow.graph.registry import entries
from pipeflow_operators.readers.file import FileReader
from qa.support.conformance import picture, run_on
from qa.support.engine import flat, numbers
from qa.support.external import lists

IMAGES = [picture(4, 5), picture(3, 2)]


def calling(function, length=6, settings=None, **options):
    return numbers(length, lambda x: fn.python_function(x, function=function, **options), **(settings or {}))


def test_types_are_learned_so_that_later_operators_work():
    def graph(images):
        grey, size = fn.python_function(images, function=lambda x: (x[..., :1] / np.float32(2), x.size), num_outputs=2)
        return fn.flip(grey), size

    flipped, sizes = run_on(graph, IMAGES)
    np.testing.assert_equal(flipped, [image[:, ::-1, :1] / 2 for image in IMAGES])
    assert (flipped[0].dtype, sizes) == (np.float32, [60, 18])


def test_the_trial_is_one_call_lists_the_data_once_and_can_be_avoided(monkeypatch):
    calls, opened, opening = [], [], FileReader.open
    monkeypatch.setattr(FileReader, "open", lambda self: opened.append(self) or opening(self))
    calling(lambda x: calls.append(x) or x).build()
    assert (len(calls), len(opened)) == (1, 1)
    calling(lambda x: calls.append(x) or x, output_dtypes=types.INT32, output_layouts="X").build()
    assert len(calls) == 1


def test_a_trial_takes_nothing_from_a_stream():
    def graph():
        return fn.python_function(fn.external_source(iter(range(5)), batch=False), function=np.square)

    assert lists(Loader(pipeline_def(graph, batch_size=2)())) == [[0, 1], [4, 9], [16]]


def test_a_trial_in_a_branch_waits_for_a_sample_that_takes_it():
    def graph(labels, least):
        return fn.cond(labels >= least, lambda: fn.python_function(labels, function=np.negative), lambda: labels)

    assert np.concatenate(list(Loader(numbers(12, lambda x: graph(x, 10)))))[8:, 0].tolist() == [8, 9, -10, -11]
    with pytest.raises(GraphError, match="must be declared"):
        numbers(12, lambda x: graph(x, 12))


def test_a_trial_that_only_fails_in_a_converted_branch_says_why():
    def graph():
        _, labels = fn.readers.file(files=[__file__] * 4)
        if labels > 1:
            labels = fn.python_function(labels, function=lambda x: {}["never works"])
        return labels

    with pytest.raises(SampleError, match="never works"):
        pipeline_def(graph, batch_size=4, enable_conditionals=True)()


def test_a_function_may_write_to_its_input_and_reuse_its_output():
    buffer = np.zeros(1, np.int32)

    def double(x):
        x *= 2
        buffer[:] = x
        return buffer

    ((labels, doubled),) = Loader(numbers(4, lambda x: (x, fn.python_function(x, function=double))))
    assert (labels[:, 0].tolist(), doubled[:, 0].tolist()) == ([0, 1, 2, 3], [0, 2, 4, 6])


def test_batch_processing_and_no_inputs():
    assert lists(Loader(calling(lambda xs: xs[::-1], batch_processing=True))) == [[[3], [2], [1], [0]], [[5], [4]]]
    assert pipeline_def(lambda: fn.python_function(function=lambda: 7), batch_size=2)().run()[0].at(1) == 7
    with pytest.raises(GraphError, match="a list of 4 samples"):
        calling(lambda xs: xs[:1], batch_processing=True)


def test_a_function_cannot_end_an_epoch_in_silence():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(Loader(calling(lambda xs: xs if len(xs) == 4 else next(iter(())), batch_processing=True)))


def test_draws_belong_to_the_sample():
    def draws(function, batch_size, **options):
        loader = Loader(calling(function, settings={"batch_size": batch_size}, **options))
        return flat(lists(loader)) + flat(lists(loader))

    expected = draws(lambda x, rng: rng.random(), 4)
    assert len(set(expected)) == 12
    assert draws(lambda x, rng: rng.random(), 1, output_dtypes=types.FLOAT64, output_ndims=0) == expected
    assert draws(lambda xs, rng: [own.random() for own in rng], 3, batch_processing=True) == expected


def test_calls_take_turns_unless_the_function_is_thread_safe():
    busy, meeting = threading.Lock(), threading.Barrier(2, timeout=60)

    def alone(x):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.002)
        busy.release()
        return x

    assert len(flat(Loader(calling(alone, 20)))) == 20
    pipe = calling(lambda x: meeting.wait(), 4, thread_safe=True, output_dtypes=types.INT64, output_ndims=0)
    assert len(pipe.run()[0]) == 4
    meeting.abort()


def test_failures():
    pipe = calling(lambda x: 1 // int(x[0]), settings={"batch_size": 1})  # the trial gets past the first sample
    with pytest.raises(SampleError, match="python_function") as caught:
        pipe.run()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(SampleError, match="is int32 0-d, but must be int32 1-d"):
        calling(lambda x: x[0] if x[0] == 2 else x).run()
    with pytest.raises(SampleError, match="never works"):
        calling(lambda x: {}["never works"])
    with pytest.raises(GraphError, match="num_outputs must be an integer of at least 0"):
        calling(print, num_outputs=-1)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_without_outputs_sees_each_sample_once(batched):
    seen = []

    def graph(labels):
        doubled = labels * 2  # which must not be fused into its other consumer
        fn.python_function(doubled, function=seen.append, num_outputs=0, batch_processing=batched)
        return doubled + 1

    pipe = numbers(6, graph, prefetch_queue_depth=0)
    assert flat(flat(lists(Loader(pipe)))) == [1, 3, 5, 7, 9, 11]
    assert sorted(np.concatenate(seen, axis=None)) == [0, 2, 4, 6, 8, 10]


def test_a_function_without_outputs_can_fail_the_samples_of_its_branch():
    def graph():
        label = fn.readers.dataset(range(6))
        if label > 2:
            fn.python_function(label, function=lambda x: 1 // int(x % 2), num_outputs=0)
        return label

    with pytest.warns(SampleWarning, match="python_function"):
        pipe = pipeline_def(graph, batch_size=6, enable_conditionals=True, on_error="skip")()
        assert lists(Loader(pipe)) == [[0, 1, 2, 3, 5]]


def test_unused_outputs_do_not_keep_a_function_from_running():
    calls = []

    def graph(labels):
        assert fn.python_function(labels, function=lambda x: calls.append("none"), num_outputs=0) == []
        fn.python_function(labels, function=lambda x: calls.append("unused") or x)
        return labels

    pipe = numbers(3, graph, prefetch_queue_depth=0)
    calls.clear()  # the trial's
    list(Loader(pipe))
    assert sorted(calls) == ["none"] * 3 + ["unused"] * 3


def test_a_function_without_outputs_may_follow_set_outputs():
    with numbers(3, prefetch_queue_depth=0) as pipe:
        calls = []
        fn.python_function(function=lambda: calls.append(1), num_outputs=0)
    assert (len(pipe.run()[0]), len(calls)) == (4, 4)


@pytest.fixture
def registered():
    before = dict(entries)
    yield
    entries.clear()
    entries.update(before)


def test_a_numpy_function_becomes_an_operator(registered):
    @sample_operator(name="acme.shift")
    def shift(image, /, by=1, *, how="roll", rng):
        """Move an image down."""
        return getattr(np, how)(image, by, axis=0) + np.uint8(rng.integers(1))

    assert entries["acme.shift"].summary == "Move an image down."
    assert list(inspect.signature(shift).parameters) == ["image", "by", "how", "seed", "device", "name"]
    amounts = [np.array(1), np.array(2)]

    def graph(images, by):
        assert shift(images).spec.layout == "CHW"
        return fn.acme.shift(images, by=by), shift(images, 2, how="repeat")

    rolled, repeated = run_on(graph, IMAGES, amounts, layout=["CHW", ""])
    np.testing.assert_equal(rolled, [np.roll(image, by, 0) for image, by in zip(IMAGES, amounts, strict=True)])
    np.testing.assert_equal(repeated, [image.repeat(2, 0) for image in IMAGES])
    for mistake, message in ({"byy": 1}, "Did you mean 'by'"), ({"device": "gpu"}, "no GPU form"):
        with pytest.raises(GraphError, match=message):
            run_on(lambda images: shift(images, **mistake), IMAGES)  # noqa: B023
    with pytest.raises(TypeError, match="but has 'seed'"):
        sample_operator(lambda x, seed: x)


def test_a_numba_function_draws_as_numpy_does_and_runs_without_the_gil(registered):
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))

    @numba.njit
    def probe(label, scale, rng):
        return np.array([holds_gil(), label[0] + scale * rng.random()])

    assert probe(np.zeros(1, np.int32), 2.0, np.random.default_rng())[0] == 1
    registered_probe = sample_operator(probe)

    def graph(labels):
        plain = fn.python_function(labels, function=lambda x, rng: x[0] + 2 * rng.random(), seed=5)
        return registered_probe(labels, scale=2.0, seed=5), plain

    ((compiled, plain),) = Loader(numbers(4, graph))
    assert not compiled[:, 0].any()
    np.testing.assert_allclose(compiled[:, 1], plain)
