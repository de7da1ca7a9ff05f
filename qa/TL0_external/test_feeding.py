"""`feed_input` and `iter_setup`, with and without declared types."""

import signal
import threading

import numpy as np
import pytest

from pipeflow import GraphError, Loader, Pipeline, fn, ops, pipeline_def, types
from pipeflow.pipeline import runner_of
from pipeflow.runtime.feeds import Feed
from qa.support.external import END, lists, runs, streaming
from qa.support.files import jpeg

IMAGES = np.arange(2 * 4 * 5 * 3, dtype=np.float32).reshape(2, 4, 5, 3)


def test_batches_come_in_the_order_fed_and_are_copied():
    pipe, buffer = streaming(None, name="x"), np.zeros(2, int)
    pipe.build()
    for n in range(5):
        buffer[:] = n
        pipe.feed_input("x", buffer)
    assert runs(pipe, 5) == [[n, n] for n in range(5)]
    with pytest.raises(RuntimeError, match="'x' has no data"):
        pipe.run()
    assert pipe.run(x=[7])[0].as_array().tolist() == [7]


def test_tracing_waits_for_types_and_loses_nothing():
    once = iter(range(4))

    @pipeline_def(batch_size=2)
    def graph():
        counted = fn.external_source(once, batch=False)
        flipped = fn.flip(fn.external_source(name="images"))
        return flipped, fn.python_function(fn.external_source(name="later"), function=np.sqrt), counted

    pipe = graph()
    pipe.build()
    pipe.feed_input("later", np.array([4.0, 9.0]))
    pipe.feed_input("images", IMAGES.transpose(0, 3, 1, 2), layout="CHW")
    flipped, roots, counted = pipe.run()
    np.testing.assert_array_equal(flipped.as_array(), IMAGES.transpose(0, 3, 1, 2)[..., ::-1], strict=True)
    assert (flipped.layout(), roots.as_array().tolist(), counted.as_array().tolist()) == ("CHW", [2, 3], [0, 1])


def test_a_mistake_behind_a_guess_is_raised_when_the_data_comes():
    pipe = pipeline_def(lambda: fn.flip(fn.external_source(name="x")), batch_size=2)()
    with pytest.raises(GraphError, match="flip"):
        pipe.run(x=[1, 2])
    pipe = pipeline_def(lambda: fn.flip(fn.external_source(name="x")), batch_size=2)()
    pipe.feed_input("typo", IMAGES)
    with pytest.raises(GraphError, match="'typo' was fed"):
        pipe.run(x=IMAGES)


def test_a_with_block_guesses_files_and_passes_anything_through():
    with Pipeline(2) as pipe:
        encoded, labels = fn.external_source(), fn.external_source()
        pipe.set_outputs(fn.decoders.image(encoded), labels)
    pipe.feed_input(encoded, [jpeg()])
    pipe.feed_input(labels, IMAGES[:1], "HWC")
    assert [(batch.shape(), batch.layout()) for batch in pipe.run()] == [([(48, 64, 3)], "HWC"), ([(4, 5, 3)], "HWC")]


def test_a_with_block_waits_for_the_type_that_is_fed():
    with Pipeline(2) as pipe:
        images = fn.external_source(name="x", layout="HWC")
        pipe.set_outputs(fn.flip(images), fn.python_function(images, function=abs))
    flipped, same = (batch.as_array() for batch in pipe.run(x=IMAGES))
    assert np.array_equal(flipped, IMAGES[:, :, ::-1]) and np.array_equal(same, abs(IMAGES))


def test_a_with_block_says_when_it_needs_a_declaration():
    with pytest.raises(GraphError, match="Give fn\\.external_source its dtype"), Pipeline(2):
        assert fn.flip(fn.external_source()).spec
    with Pipeline(2) as pipe:
        pipe.set_outputs(flipped := fn.flip(fn.external_source(name="x", layout="HWC")))
        assert flipped.spec.dtype == np.uint8  # to look is to settle for the guess
    with pytest.raises(GraphError, match="traced for uint8 HWC, but float32 HWC was fed"):
        pipe.run(x=IMAGES)
    with pytest.raises(GraphError, match="has no data yet"), Pipeline(2):
        assert fn.python_function(fn.external_source(), function=abs).spec


class Legacy(Pipeline):
    def __init__(self):
        super().__init__(2, 1)
        self.input, self.flip, self.count = ops.ExternalSource(), ops.Flip(), 0

    def define_graph(self):
        self.numbers, self.images = self.input(), self.input()
        return self.numbers, self.flip(self.images)

    def iter_setup(self):
        if self.count == 3:
            self.count = 0
            raise StopIteration
        self.feed_input(self.numbers, [self.count] * 2)
        self.feed_input(self.images, IMAGES, layout="HWC")
        self.count += 1


def test_iter_setup_feeds_and_ends_epochs():
    epoch = [[0, 0], [1, 1], [2, 2]]
    assert runs(Legacy(), 8) == [*epoch, END] * 2
    loader = Loader(Legacy())
    assert [lists(numbers for numbers, _ in loader) for _ in range(2)] == [epoch] * 2


def test_repeat_last_repeats_only_when_nothing_is_waiting():
    pipe = streaming(None, name="x", repeat_last=True)
    pipe.run(x=np.array([1, 2]))[0].as_array()[:] = 0
    assert runs(pipe, 3) == [[1, 2]] * 3
    pipe.feed_input("x", [3])
    assert runs(pipe, 2) == [[3]] * 2


def test_blocking_waits_for_another_thread_or_for_close():
    pipe = streaming(None, name="x", blocking=True)
    threading.Timer(0.05, pipe.feed_input, ("x", [5])).start()
    assert runs(pipe, 1) == [[5]]
    threads = runner_of(pipe).executor._lanes.threads
    (closer := threading.Timer(0.05, pipe.close)).start()
    with pytest.raises(RuntimeError, match="closed"):
        pipe.run()
    closer.join()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads)


def test_a_signal_that_does_not_wake_a_blocking_wait_is_handled_during_it():
    feed, handled = Feed("x"), threading.Event()
    feed.blocking = True

    def signal_and_feed():
        with feed._lock:  # which is free once the consumer waits
            signal.raise_signal(signal.SIGUSR1)  # goes to this thread
        feed.feed([handled.wait(60)], "", None, 1)

    feeder, previous = threading.Thread(target=signal_and_feed), signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        with feed._lock:
            feeder.start()
            feed.demand()
        assert feed.at(0).outputs[0][0]
    finally:
        feeder.join()
        signal.signal(signal.SIGUSR1, previous)


def test_another_thread_may_feed_just_after_building_has_found_no_data(monkeypatch):
    pipe = streaming(None, name="x", blocking=True)
    feeder, build = threading.Thread(target=pipe.feed_input, args=("x", [5])), runner_of(pipe).definition.build

    def build_and_feed():
        if not (built := build()):
            feeder.start()
            feeder.join(0.1)  # lets it in, if it can
        return built

    monkeypatch.setattr(runner_of(pipe).definition, "build", build_and_feed)
    assert runs(pipe, 1) == [[5]]
    feeder.join()


def test_scheduling_and_sharing():
    pipe = streaming(None, name="x", dtype=types.INT32, ndim=0)
    pipe.schedule_run()
    for n in range(2):
        pipe.feed_input("x", [n])
    first = pipe.share_outputs()[0]
    pipe.release_outputs()
    pipe.schedule_run()
    assert (pipe.outputs()[0].as_array().tolist(), first.as_array().tolist(), first.dtype) == ([1], [0], types.INT32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("y", IMAGES), r"the named ones are \['x'\]"),
        (("x", IMAGES[[0] * 4]), "1 to 3 samples, not 4"),
        (("x", []), "1 to 3 samples, not 0"),
        (("x", IMAGES, "CHW"), "cannot become 'CHW'"),
        (("x", IMAGES, "HW"), "does not fit"),
        (("x", IMAGES.astype(int)), "takes samples of float32 3-d, not int64"),
    ],
)
def test_a_bad_batch_is_refused_at_once_and_changes_nothing(arguments, message):
    pipe = streaming(None, name="x", dtype=types.FLOAT, layout="HWC")
    with pytest.raises(ValueError, match=message):
        pipe.feed_input(*arguments)
    assert pipe.run(x=IMAGES)[0].shape() == [(4, 5, 3)] * 2


def test_outputs_are_checked_against_the_pipelines_settings():
    def run(**settings):
        return streaming([IMAGES], layout="HWC", settings=settings).run()

    assert run(output_dtype=[types.FLOAT], output_ndim=3, output_layout=[None])[0].ndim() == 3
    for wrong in {"output_dtype": types.UINT8}, {"output_ndim": [2]}, {"output_layout": "CHW"}, {"output_ndim": [3, 3]}:
        with pytest.raises(GraphError, match=next(iter(wrong))):
            run(**wrong)
