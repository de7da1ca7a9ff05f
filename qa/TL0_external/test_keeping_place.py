"""An external source neither loses nor repeats samples after an error, a resume or a short batch."""

import os

import pytest

from pipeflow import GraphError, Loader, SampleWarning, StateError, fn, pipeline_def
from qa.support.engine import flat
from qa.support.external import counting, lists, streaming


@pytest.mark.parametrize("batch", [False, True])
def test_an_error_in_a_generator_does_not_pass_for_the_end_of_the_epoch(batch):
    outages = [OSError("no connection")]

    def source():
        for n in range(9):
            if n == 4 and outages:
                raise outages.pop()
            yield [n] if batch else n

    loop, seen = iter(Loader(streaming(source, {"on_error": "skip"}, batch=batch))), []
    with pytest.raises(OSError, match="no connection"):
        seen.extend(loop)
    assert flat(values.tolist() for values in [*seen, *loop]) == list(range(9))


def test_a_bad_sample_before_a_saved_position_costs_no_other():
    class Source:
        def __iter__(self):
            return map(lambda n: n + 0 // (n - 1), range(7))  # noqa: C417 - unlike a generator, it outlives an error

    first, second = (Loader(streaming(Source(), {"on_error": "skip"}, batch=False)) for _ in range(2))
    with pytest.warns(SampleWarning):
        assert next(iter(first)).tolist() == [0, 2]
    second.load_state_dict(first.state_dict())
    assert lists(second) == [[3, 4, 5], [6]]


@pytest.mark.parametrize("parallel", [False, True])
def test_a_callable_is_told_the_same_after_a_resume_with_another_batch_size(parallel):
    def source(info):
        if info.iteration == 2:
            raise StopIteration
        return info.iteration * 5 + info.idx_in_batch

    next(iter(first := Loader(streaming(counting(10), batch=False))))
    with Loader(streaming(source, {"batch_size": 5, "py_num_workers": 1}, batch=False, parallel=parallel)) as second:
        second.load_state_dict(first.state_dict())
        assert [lists(second), lists(second)] == [[[3, 4, 5, 6, 7], [8, 9]], [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]]


def paired(rank, ranks):
    def graph():
        shard = fn.external_source(range(rank, 9, ranks), batch=False)
        return fn.readers.dataset(range(9), shard_id=rank, num_shards=ranks), shard

    return Loader(pipeline_def(graph, batch_size=4, num_threads=1)())


@pytest.mark.parametrize(("rank", "batches"), [(0, [[0, 2, 4], [6, 8]]), (1, [[1, 3, 5], [7]])])
def test_it_stays_paired_with_a_reader_whose_last_steps_are_short(rank, batches):
    loader = paired(rank, 2)
    for _ in range(2):
        assert [(read.tolist(), given.tolist()) for read, given in loader] == [(batch, batch) for batch in batches]
    next(iter(loader))
    with pytest.raises(StateError, match="number of ranks"):
        paired(0, 3).load_state_dict(loader.state_dict())


def test_a_one_way_source_does_not_start_over_when_its_process_dies():
    def source():
        yield [0]
        os._exit(9)

    with Loader(streaming(source, {"py_num_workers": 1}, parallel=True, cycle="no")) as loader:
        loop = iter(loader)
        assert next(loop).tolist() == [0]
        for message in "exited with status 9", "cannot be rewound":
            with pytest.raises(RuntimeError, match=message):
                next(loop)


def test_an_object_whose_call_generates_starts_again_each_epoch():
    class Source:
        def __call__(self):
            yield from range(4)

    loader = Loader(streaming(Source(), batch=False))
    assert lists(loader) == lists(loader) == [[0, 1, 2], [3]]


def test_a_name_is_not_taken_for_a_source_of_letters():
    with pytest.raises(GraphError, match="say name='images'"):
        streaming("images", batch=False)
