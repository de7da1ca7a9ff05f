"""Sources of dicts, sources that wait for `build`, and advice that works when it is followed."""

import copy
import functools
import itertools
import pickle
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from pipeflow import GraphError, Loader, Pipeline, SampleError, fn, pipeline_def, types
from qa.support.engine import no_cycle_collector
from qa.support.external import counting, lists, streaming

ROWS = [{"image": Image.new("RGB", (4, 2), (n, 0, 0)), "meta": {"id": n}, "absent": None} for n in range(5)]


def rows():
    yield from ROWS


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return rows()


@pytest.mark.parametrize("make", [lambda: ROWS, lambda: rows, rows, Rows])
def test_a_source_of_dicts_gives_a_dict_of_nodes(make):
    @pipeline_def(batch_size=3, num_threads=1)
    def graph():
        item = fn.external_source(make(), batch=False, dtype={"meta": {"id": types.INT16}})
        assert list(item) == ["image", "meta"] and item["image"].spec.layout == "HWC"
        return {**item, "red": item["image"][0, 0, 0]}

    batches = list(Loader(graph()))
    assert [b["red"].tolist() for b in batches] == [b["meta"]["id"].tolist() for b in batches] == [[0, 1, 2], [3, 4]]
    assert batches[0]["meta"]["id"].dtype == np.int16


@pytest.mark.parametrize("batch", [{"a": [1, 2], "b": ["x", "y"]}, [{"a": 1, "b": "x"}, {"b": "y", "a": 2}]])
def test_batches_as_columns_or_as_rows(batch):
    (outputs,) = Loader(streaming(iter([batch])))
    assert outputs["a"].tolist() == [1, 2] and outputs["b"].tobytes() == b"xy"


def test_dicts_from_a_worker_process():
    pipe = streaming(lambda info: {"n": info.idx_in_epoch}, {"py_num_workers": 1}, batch=False, parallel=True)
    assert pipe.run()["n"].as_array().tolist() == [0, 1, 2]
    pipe.close()


def test_a_hugging_face_stream_is_shuffled_anew_each_epoch():
    import datasets

    def stream():
        return datasets.Dataset.from_dict({"n": range(9)}).to_iterable_dataset().shuffle(seed=1, buffer_size=9)

    loader, reference = Loader(streaming(stream(), batch=False)), stream()
    for epoch in range(2):
        reference.set_epoch(epoch)
        assert np.concatenate([batch["n"] for batch in loader]).tolist() == [row["n"] for row in reference]


def test_a_dict_that_lacks_a_key_is_a_bad_sample():
    with pytest.raises(SampleError, match=r"had \['a'\], but this one does not"):
        streaming([{"a": 1}, {"b": 2}], batch=False).run()


def test_following_the_advice_for_dicts():
    columns = {"a": [1, 2], "b": [3, 4]}
    with pytest.raises(GraphError, match="For a dict of columns, give") as refusal:
        streaming(columns)
    source = eval(str(refusal.value).split("columns, give ")[1].split(" and batch")[0], {"columns": columns})
    with pytest.raises(GraphError, match="say batch=False"):
        streaming(source)
    with pytest.raises(GraphError, match="Leave out num_outputs"):
        streaming(source, batch=False, num_outputs=2)
    with pytest.raises(GraphError, match=r"Choose one of its keys \['a', 'b'\]"), Pipeline(2):
        fn.copy(fn.external_source(source, batch=False))
    assert streaming(source, batch=False).run()["b"].as_array().tolist() == [3, 4]


def test_following_the_advice_for_bytes():
    with pytest.raises(GraphError, match=r"Wrap it in types\.Constant"):
        fn.copy(b"ab\0")
    assert pipeline_def(lambda: fn.copy(types.Constant(b"ab\0")), batch_size=1)().run()[0].at(0).tobytes() == b"ab\0"


@pipeline_def(batch_size=3, num_threads=1)
def counted(length):
    return fn.external_source(counting(length), batch=False)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_following_the_advice_for_pickling(duplicate):
    for thing in (counted(4), Loader(counted(4))):
        with pytest.raises(TypeError, match="Pass the @pipeline_def function instead"):
            duplicate(thing)
    assert lists(Loader(pickle.loads(pickle.dumps(functools.partial(counted, 4)))())) == [[0, 1, 2], [3]]


def test_waiting_changes_no_draw():
    def draws(**declared):
        with Pipeline(2, 1, seed=1) as pipe:
            like = fn.external_source(lambda: np.zeros((2, 1), np.float32), **declared)
            pipe.set_outputs(fn.random.uniform(like), fn.random.uniform(shape=1), fn.random.normal(shape=1))
        return [batch.as_array().tolist() for batch in pipe.run()]

    assert draws() == draws(dtype=types.FLOAT, ndim=1)


def test_a_call_that_waited_keeps_its_line_and_arguments():
    with Pipeline(1, 1) as pipe:
        data, shape = fn.external_source(lambda: np.zeros((1, 6))), [2, 3]
        pipe.set_outputs(fn.reshape(data, shape=shape))
        shape.reverse()
    assert pipe.run()[0].shape() == [(2, 3)]
    with Pipeline(1, 1) as pipe:
        wrong, line = fn.flip(fn.external_source(lambda: np.zeros(1))), sys._getframe().f_lineno
        pipe.set_outputs(wrong)
    for _ in range(2):
        with pytest.raises(GraphError, match=rf"flip \({__file__}:{line}\)"):
            pipe.build()


@no_cycle_collector()
def test_an_interrupt_at_any_call_in_a_stream_leaves_the_loader_usable():
    loader = Loader(streaming(counting(100), batch=False))
    for target in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, events=events, target=target):
            ours = frame.f_code.co_filename.endswith("streams.py") and event in ("call", "c_return")
            if ours and next(events) == target:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            next(iter(loader))
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert [batch.tolist() for batch in itertools.islice(loader, 2)] == [[0, 1, 2], [3, 4, 5]]
    assert target > 10
