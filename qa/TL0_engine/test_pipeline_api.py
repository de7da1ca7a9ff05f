import contextvars
import inspect
import re
import threading
from dataclasses import dataclass

import numpy as np
import pytest

from pipeflow import DeviceError, GraphError, Loader, Pipeline, fn, ops, pipeline_def, types
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit
from qa.support.engine import apply, numbers

FILES = [__file__] * 10


def define():
    _, labels = fn.readers.file(files=FILES, random_shuffle=True, name="Reader")
    return fn.cast(labels, dtype=types.INT64), fn.random.coin_flip(shape=8)


class Subclass(Pipeline):
    def __init__(self):
        super().__init__(4, 1, None, seed=3)
        self.reader = ops.readers.File(files=FILES, random_shuffle=True)
        self.cast = ops.Cast(dtype=types.INT64)
        self.coin = ops.random.CoinFlip(shape=8)

    def define_graph(self):
        return self.cast(self.reader(name="Reader")[1]), self.coin()


def test_every_way_of_defining_a_pipeline_agrees():
    with Pipeline(4, 1, seed=3) as block:
        block.set_outputs(*define())
    loose = Pipeline(4, 1, seed=3)
    contextvars.Context().run(lambda: loose.set_outputs(*define()))  # without the loose nodes of other tests
    pipes = block, loose, Subclass(), pipeline_def(define)(batch_size=4, seed=3)
    first, *others = ([[batch.as_array().tolist() for batch in pipe.run()] for _ in range(4)] for pipe in pipes)
    assert others == [first] * 3
    assert sorted(np.ravel([labels for labels, _ in first])[:10]) == list(range(10))


def test_ops_names_what_it_lacks():
    assert ops.CropMirrorNormalize(crop=(1, 1)).func is fn.crop_mirror_normalize
    with pytest.raises(AttributeError, match="Did you mean 'resize'"):
        ops.Resise()


def test_pipeline_def_routes_keywords():
    @pipeline_def(batch_size=2, seed=1, exec_async=False, prefetch_queue_depth={"cpu_size": 1, "gpu_size": 3})
    def constants(value, batch_size=0, **more):
        return types.Constant([value, batch_size, *more.values()])

    pipe = constants(7, batch_size=3, num_threads=1, extra=9)
    assert (pipe.batch_size, pipe.num_threads, pipe.seed, pipe.prefetch_queue_depth) == (3, 1, 1, 3)
    assert pipe.run()[0].as_array().tolist() == [[7, 3, 9]] * 3


def test_outputs_keep_their_structure():
    def first(graph):
        return next(iter(Loader(numbers(1, graph))))

    assert first(lambda labels: labels).tolist() == [[0]]
    assert [part.tolist() for part in first(lambda labels: (labels,))] == [[[0]]]
    named = first(lambda labels: {"a": labels, "again": labels, "b": 2.5})
    assert {key: part.tolist() for key, part in named.items()} == {"a": [[0]], "again": [[0]], "b": [2.5]}
    assert list(numbers(1, lambda labels: {"a": labels}).run()) == ["a"]


def test_reader_meta_and_epoch_size():
    pipe = numbers(10, reader={"name": "R", "shard_id": 1, "num_shards": 4, "pad_last_batch": True})
    meta = {"epoch_size": 10, "epoch_size_padded": 12, "number_of_shards": 4, "shard_id": 1}
    meta |= {"pad_last_batch": True, "stick_to_shard": False}
    assert (pipe.reader_meta("R"), pipe.reader_meta()) == (meta, {"R": meta})
    assert (pipe.epoch_size("R"), pipe.epoch_size()) == (12, {"R": 12})
    with pytest.raises(KeyError, match=r"'Reader'.*'R'"):
        pipe.epoch_size("Reader")


def test_explain_shows_live_stages_and_where_they_run():
    def graph(labels):
        fn.random.normal()
        return fn.one_hot(labels, num_classes=10)

    text = numbers(10, graph).explain()
    assert "batch size 4, 2 threads, no GPU" in text and "10 samples" in text
    assert re.findall(r"#\d (\w+) +([\w.]+)\((.*?)\)", text) == [("cpu", "readers.file", ""), ("cpu", "one_hot", "#1")]


def test_close_is_final_and_can_be_repeated():
    with Loader(numbers(10)) as loader:
        batch = next(iter(loader))
    loader.close()
    assert batch[:, 0].tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="closed"):
        loader.pipe.run()


@pytest.mark.stuck
def test_close_from_another_thread_ends_a_wait_with_a_clear_error():
    started, release = threading.Event(), threading.Event()
    pipe = numbers(100, lambda labels: apply(lambda *_: started.set() or release.wait(60), labels))
    closer = threading.Thread(target=lambda: (started.wait(60), pipe.close(), release.set()))
    closer.start()
    with pytest.raises(RuntimeError, match="closed"):
        pipe.run()
    closer.join()


def test_an_operators_own_bug_is_raised_as_it_is_and_can_be_retried():
    broken = [True]

    @dataclass(frozen=True)
    class Flaky(Operator):
        def run_cpu(self, ctx, labels):
            if broken:
                raise KeyError("not about one sample")
            return labels

    pipe = numbers(10, lambda labels: emit(Flaky(), labels), on_error="skip")
    with pytest.raises(KeyError, match=r"in Flaky \(.*test_pipeline_api\.py"):
        pipe.run()
    broken.clear()
    assert pipe.run()[0].as_array()[:, 0].tolist() == [0, 1, 2, 3]


MISTAKES = {
    "'probabilty' is not supported. Did you mean 'probability'": lambda x: fn.random.coin_flip(probabilty=1),
    "probability must be from 0 to 1": lambda x: fn.random.coin_flip(probability=2),
    "probability must be numbers": lambda x: fn.random.coin_flip(probability="half"),
    "range takes 1 or 2 values, not 3": lambda x: fn.random.uniform(range=(1, 2, 3)),
    "Unpack it": lambda x: fn.cast((x, x), dtype=types.FLOAT),
    "device must be": lambda x: fn.cast(x, dtype=types.FLOAT, device="cuda"),
    "resize": lambda x: fn.resize(x, size=(2, 2)),
    "layout 'HWC' does not fit": lambda x: types.Constant([1], layout="HWC"),
    "out of bounds for int32": lambda x: types.Constant(2**40),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_users_line_while_tracing(message):
    with pytest.raises(GraphError, match=re.escape(message)) as caught:
        numbers(4, MISTAKES[message])
    assert f"({__file__}:{MISTAKES[message].__code__.co_firstlineno})" in str(caught.value)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda x: None, "outputs are nodes"),
        (lambda x: (), "outputs are nodes"),
        (lambda x: x if x else None, "no truth value"),
        (lambda x: (fn.random.normal(name="n"), fn.random.uniform(name="n")), "'n' is used more than once"),
    ],
)
def test_bad_graphs_are_refused(graph, message):
    with pytest.raises(GraphError, match=message):
        numbers(4, graph)


@pytest.mark.parametrize(
    "setting",
    [
        *({"batch_size": None}, {"batch_size": 0}, {"batch_size": 2.0}, {"num_threads": 0}, {"on_error": "ignore"}),
        *({"prefetch_queue_depth": -1}, {"error_budget": -1}, {"batchsize": 2}, {"seed": 1.5}, {"device_id": "cuda:0"}),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(GraphError, match=f"{re.escape(__file__)}:{inspect.currentframe().f_lineno + 1}") as caught:
        Pipeline(**{"batch_size": 1} | setting)
    assert next(iter(setting)) in str(caught.value).partition("): ")[2]


def test_tuning_hints_are_accepted():
    pipe = numbers(4, reader={"initial_fill": 9, "read_ahead": True, "bytes_per_sample_hint": 1}, py_num_workers=2)
    assert pipe.run()[0].as_array()[:, 0].tolist() == [0, 1, 2, 3]


def test_asking_for_an_absent_gpu_names_auto():
    with pytest.raises(DeviceError, match='device="auto"'):
        numbers(4, lambda labels: labels.gpu(), device_id=types.CPU_ONLY_DEVICE_ID)


def test_misuse_of_pipelines_and_loaders_is_explained():
    with pytest.raises(GraphError, match="no outputs"):
        Pipeline(1).build()
    with pytest.raises(TypeError, match="Call the @pipeline_def function"):
        Loader(pipeline_def(define))
    with pytest.raises(GraphError, match="without a reader"):
        Loader(numbers(4, lambda labels: fn.random.normal()))
    with pytest.raises(ValueError, match="last_batch"):
        Loader(numbers(4), "fill")
    with pytest.raises(GraphError, match="already built"):
        Loader(numbers(4)).pipe.set_outputs(1)


def test_peeking_takes_nothing():
    loader = Loader(numbers(6))
    assert loader.peek()[0].as_array().tolist() == next(iter(loader)).tolist() == [[0], [1], [2], [3]]
