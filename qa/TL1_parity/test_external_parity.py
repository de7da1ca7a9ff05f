"""The same Python sources and functions under DALI and pipeflow."""

import numpy as np
import pytest

import pipeflow
from pipeflow import samplers
from qa.support.external import END

dali = pytest.importorskip("nvidia.dali")


def six():
    yield from map(np.array, range(6))


def sample(info):
    if info.idx_in_epoch == 6:
        raise StopIteration
    return np.int16([info.idx_in_epoch, info.idx_in_batch, info.iteration, info.epoch_idx])


def batch(info):
    if info.iteration == 2:
        raise StopIteration
    return [np.ones((n, 2), "f4") * info.epoch_idx for n in (1, 2)], np.uint8([info.iteration] * 2)


def numbers(fn):
    return fn.external_source(sample, batch=False, layout="X")


GRAPHS = {
    "samples": numbers,
    "batches": lambda fn: tuple(fn.external_source(batch, 2, batch_info=True, layout=["HW", ""])),
    "iteration": lambda fn: fn.external_source(lambda iteration: np.full((3, 1), iteration)),
    "one of one": lambda fn: tuple(fn.external_source(lambda: [np.ones(2)], num_outputs=1)),
    **{
        f"{kind} {cycle}": lambda fn, source=source, cycle=cycle: fn.external_source(
            source, batch=source is not six, cycle=cycle
        )
        for kind, source in {"generator": six, "list": [np.arange(3), np.arange(2)]}.items()
        for cycle in ("raise", "quiet", "no", True, False)
    },
    "function": lambda fn: fn.python_function(numbers(fn), function=lambda x: x[::-1] / 2),
    "functions": lambda fn: tuple(
        fn.python_function(numbers(fn), function=lambda x: (x[None], x > 1), num_outputs=2, output_layouts=["AB", "C"])
    ),
    "batch function": lambda fn: fn.python_function(numbers(fn), function=lambda x: x[::-1], batch_processing=True),
}


def described(outputs):
    return [(int(part.dtype), part.layout(), [np.array(item).tolist() for item in part]) for part in outputs]


def pipeline(library, graph, **settings):
    return library.pipeline_def(lambda: graph(library.fn), batch_size=3, num_threads=1, device_id=None, **settings)()


@pytest.mark.parametrize("name", GRAPHS)
def test_outputs_and_ends_of_epochs(name):
    def results(library):
        pipe = pipeline(library, GRAPHS[name])
        for _ in range(8):
            try:
                yield described(pipe.run())
            except StopIteration:
                yield END
                pipe.reset()

    assert list(results(pipeflow)) == list(results(dali))


def test_feeding():
    def results(library):
        pipe = pipeline(library, lambda fn: fn.flip(fn.external_source(name="x")), prefetch_queue_depth=1)
        pipe.build()
        for n in (1, 3, 2):
            pipe.feed_input("x", np.arange(n * 12, dtype=np.uint8).reshape(n, 2, 3, 2), layout="CHW")
            yield described(pipe.run())

    assert list(results(pipeflow)) == list(results(dali))


@pytest.mark.parametrize("rank", range(4))
def test_contiguous_shards(rank):
    def reader(fn, **options):
        return fn.readers.file(files=[__file__] * 14, shard_id=rank, num_shards=4, stick_to_shard=True, **options)[1]

    ours, theirs = (
        pipeline(pipeflow, lambda fn: reader(fn, sampler=samplers.ContiguousShards())),
        pipeline(dali, reader),
    )
    shard = {int(label) for _ in range(2) for label in theirs.run()[0].as_array()[:, 0]}
    assert {int(label) for _ in range(2) for label in ours.run()[0].as_array()[:, 0]} == shard
