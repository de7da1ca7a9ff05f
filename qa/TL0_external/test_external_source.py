"""`fn.external_source` with a source."""

import gc
import itertools
import json
import threading
import weakref

import numpy as np
import pytest

from pipeflow import (
    ErrorBudgetExceeded,
    GraphError,
    Loader,
    Pipeline,
    SampleError,
    SampleWarning,
    StateError,
    fn,
    pipeline_def,
    types,
)
from qa.support.engine import flat, numbers
from qa.support.external import END, counting, lists, runs, streaming
from qa.support.files import jpeg


def seven():
    yield from range(7)


class Restarting:
    """DALI's tutorials write iterators like this one."""

    def __iter__(self):
        self.batch = 0
        return self

    def __next__(self):
        if self.batch == 2:
            self.__iter__()
            raise StopIteration
        self.batch += 1
        return np.full(3, self.batch)


EPOCH = [[0, 1, 2], [3, 4, 5], [6]]


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (seven, {"batch": False}, [*EPOCH, END, *EPOCH]),
        (seven, {"batch": False, "cycle": "raise"}, [*EPOCH, END, *EPOCH]),
        (seven, {"batch": False, "cycle": "no"}, [*EPOCH, END, END]),
        (seven, {"batch": False, "cycle": True}, [[0, 1, 2], [3, 4, 5], [6, 0, 1], [2, 3, 4]]),
        (seven(), {"batch": False}, [*EPOCH, END, END]),
        (counting(7), {"batch": False}, [*EPOCH, END, *EPOCH]),
        (EPOCH, {}, [*EPOCH, END, *EPOCH]),
        (EPOCH, {"cycle": "quiet"}, EPOCH * 2),
        (Restarting(), {}, [[1] * 3, [2] * 3, END] * 2),
        (lambda iteration: np.full(2, iteration), {}, [[0, 0], [1, 1], [2, 2]]),
        (itertools.count().__next__, {"batch": False}, [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
    ],
)
def test_kinds_of_source(source, options, expected):
    assert runs(streaming(source, **options), len(expected)) == expected


def test_callables_are_told_where_they_are():
    def sample(info):
        counting(4)(info)
        return [info.idx_in_epoch, info.idx_in_batch, info.iteration, info.epoch_idx]

    assert runs(streaming(sample, batch=False), 5)[3:] == [[[0, 0, 0, 1], [1, 1, 0, 1], [2, 2, 0, 1]], [[3, 0, 1, 1]]]
    batches = streaming(lambda info: [next(iter([info.epoch_idx][info.iteration :]))], batch_info=True)
    assert runs(batches, 5) == [[0], END, [1], END, [2]]


def test_reset_acts_only_at_the_end_even_if_that_was_not_run_into():
    pipe = streaming(EPOCH)
    assert [(pipe.run()[0].as_array().tolist(), pipe.reset())[0] for _ in range(6)] == EPOCH * 2


@pytest.mark.parametrize(
    ("last_batch", "expected"), [("partial", EPOCH), ("drop", EPOCH[:2]), ("pad", [*EPOCH[:2], [6, 6, 6]])]
)
@pytest.mark.parametrize(("source", "batch"), [(seven, False), (EPOCH, True)])
def test_a_loader_gives_one_epoch_per_loop(source, batch, last_batch, expected):
    loader = Loader(streaming(source, batch=batch), last_batch)
    assert [lists(loader), lists(loader), loader.epoch] == [expected, expected, 2]
    assert last_batch != "pad" or (loader.info.valid, loader.info.padding) == (1, 2)
    next(iter(loader))
    assert lists(loader) == expected
    with pytest.raises(TypeError, match="not known"):
        len(loader)


class OneWay:
    def __init__(self, values):
        self.values = iter(values)

    def __iter__(self):
        """As the iterators of torch's DataLoader do."""
        return self

    def __next__(self):
        return next(self.values)


@pytest.mark.parametrize("iterator", [iter, OneWay])
def test_a_source_that_cannot_rewind_loses_nothing_when_prefetched_work_is_thrown_away(iterator):
    loader = Loader(streaming(iterator(range(60)), batch=False, settings={"prefetch_queue_depth": 4}))
    seen = flat(next(iter(loader)).tolist() for _ in range(10))
    seen += loader.pipe.run()[0].as_array().tolist()
    assert seen + flat(lists(loader)) == list(range(60))


def test_a_source_is_called_by_one_thread_at_a_time_and_may_reuse_its_buffer():
    busy, buffer = threading.Lock(), np.zeros(2, int)

    def source():
        assert busy.acquire(blocking=False)
        buffer[:] += 1
        threading.Event().wait(0.001)  # lets another lane in, if it can
        busy.release()
        return buffer

    pipe = streaming(source, batch=False, settings={"prefetch_queue_depth": 4})
    assert flat(runs(pipe, 20)) == [[n, n] for n in range(1, 61)]


def test_the_next_epoch_is_not_begun_before_it_is_asked_for():
    order = [[0], [1]]
    loader = Loader(streaming(order))
    assert lists(loader) == [[0], [1]]
    order.reverse()
    assert lists(loader) == [[1], [0]]


@pytest.mark.parametrize("source", [seven, counting(7)])
def test_resuming(source):
    def loader(batch_size=3):
        def graph():
            return fn.external_source(source, batch=False), fn.random.uniform()

        return Loader(pipeline_def(graph, batch_size=batch_size, seed=1)())

    first, second = loader(), loader()
    list(first)
    next(running := iter(first))
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    np.testing.assert_equal(rest := list(second), list(running))
    assert flat(numbers for numbers, _ in rest) == [3, 4, 5, 6]
    (smaller := loader(2)).load_state_dict(state)
    np.testing.assert_equal(np.hstack(list(smaller)), np.hstack(rest))  # with the same draws
    with pytest.raises(StateError, match="batch size"):
        Loader(streaming([[0, 1]], {"batch_size": 2})).load_state_dict(state)
    with pytest.warns(UserWarning, match="cannot be rewound"):
        Loader(streaming(seven(), {"batch_size": 2}, batch=False)).load_state_dict(state)


def test_encoded_images_and_labels_need_no_declaration():
    def source():
        yield [jpeg(0), np.frombuffer(jpeg(1, (9, 9)), np.uint8)], np.array([[4], [5]], np.int32)

    @pipeline_def(batch_size=4)
    def graph():
        encoded, labels = fn.external_source(source, num_outputs=2, layout=[None, "L"])
        return fn.resize(fn.decoders.image(encoded), size=(5, 6)), labels, fn.random.coin_flip()

    images, labels, coins = graph().run()
    assert (images.shape(), labels.layout(), labels.dtype, len(coins)) == ([(5, 6, 3)] * 2, "L", types.INT32, 2)


def test_python_numbers_take_the_declared_type_and_empty_lists_any():
    batch = streaming([[[], [[1, 2]], [[0.5, 3]]]], dtype=types.FLOAT, ndim=2).run()[0]
    assert (batch.dtype, batch.shape(), batch.at(2).tolist()) == (types.FLOAT, [(0, 0), (1, 2), (1, 2)], [[0.5, 3]])


def test_beside_a_reader_a_source_follows_its_epochs():
    def graph(labels):
        return labels, fn.external_source(lambda info: info.idx_in_epoch + 100 * info.epoch_idx, batch=False)

    loader = Loader(numbers(10, graph))
    next(iter(loader))
    for epoch in 1, 2:
        assert flat((mine - labels[:, 0]).tolist() for labels, mine in loader) == [100 * epoch] * 10
    with pytest.raises(RuntimeError, match="ended before the readers"):
        list(Loader(numbers(10, lambda labels: (labels, fn.external_source([np.zeros(4)])))))
    with pytest.raises(ValueError, match="gave 2 samples, but the readers' batch has 4"):
        numbers(10, lambda labels: (labels, fn.external_source([np.zeros(2)]))).run()


def test_one_source_ending_costs_the_other_nothing():
    def graph():
        return fn.external_source([[0], [1]]), fn.external_source(iter(range(9)), batch=False)

    loader = Loader(pipeline_def(graph, batch_size=1)())
    assert [int(second[0]) for _ in range(3) for _, second in loader] == list(range(6))


def failing(*bad):
    return lambda info: (n := counting(7)(info)) + 0 // (n not in bad)


def test_a_bad_sample_costs_one_sample():
    pipe = streaming(failing(0), batch=False)
    with pytest.raises(SampleError, match=r"sample 0: external_source") as caught:
        pipe.run()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert runs(pipe, 2) == [[1, 2], [3, 4, 5]]
    with pytest.warns(SampleWarning):
        skipping = Loader(streaming(failing(3, 4, 5, 0), batch=False, settings={"on_error": "skip"}))
        assert lists(skipping) == [[1, 2], [6]]
        replacing = Loader(streaming(failing(4), batch=False, settings={"on_error": "replace"}))
        assert lists(replacing)[1] in ([3, 3, 5], [3, 5, 5])


@pytest.mark.filterwarnings("ignore::pipeflow.SampleWarning")
def test_a_source_that_only_fails_meets_the_budget():
    with pytest.raises(ErrorBudgetExceeded):
        streaming(lambda: 1 / 0, batch=False, dtype=types.FLOAT, ndim=0, settings={"on_error": "skip"}).run()


def test_a_sample_of_another_type_is_not_cast():
    pipe = streaming([np.zeros(2, "u1"), np.zeros(2, "f4")], batch=False)
    with pytest.raises(SampleError, match="is float32 1-d, but must be uint8 1-d"):
        pipe.run()


def test_an_error_for_a_whole_batch_is_raised_in_its_turn_and_once():
    pipe = streaming([[0], "no batch", [2]], settings={"prefetch_queue_depth": 3})
    assert runs(pipe, 1) == [[0]]
    with pytest.raises(TypeError, match="a batch must be"):
        pipe.run()
    assert runs(pipe, 2) == [[2], END]


def test_a_dropped_pipeline_is_freed():
    pipe = streaming(seven, batch=False)
    pipe.run()
    gc.disable()
    try:
        alive, pipe = weakref.ref(pipe), None
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (3, {}, "source must be a callable"),
        ([], {}, "the source is empty"),
        (seven(), {"cycle": True}, "cannot be cycled"),
        (counting(1), {"cycle": True}, "cycle is for iterables"),
        (EPOCH, {"cycle": "often"}, "cycle must be"),
        ([np.zeros(4)], {}, "say batch=False"),
        (EPOCH, {"num_outputs": 2}, "tuple of that many is expected, not 3 values"),
        (EPOCH, {"layout": "HW"}, "declared HW"),
        ([np.zeros(2)], {"dtype": types.FLOAT}, "declared float32, but its first sample is float64"),
        (EPOCH, {"layout": "HW", "ndim": 3}, "fits the layout"),
        (EPOCH, {"repeat_last": True}, "only goes with feed_input"),
        (None, {"parallel": True}, "only goes with a source"),
        ([[None]], {}, "must be real numbers"),
        (lambda: 1, {"parallel": True}, "must take an argument"),
        (seven(), {"parallel": True}, "cannot be pickled"),
    ],
)
def test_mistakes_are_found_by_build(source, options, message):
    with pytest.raises(GraphError, match=message):
        streaming(source, **options).build()


def test_the_current_pipeline():
    assert Pipeline.current() is None
    with Pipeline(1) as pipe:
        assert Pipeline.current() is pipe
