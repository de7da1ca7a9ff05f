"""Promise 6, a batch is yours; and memory that stays bounded."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
from hypothesis import given, settings

from pipeflow import Loader
from pipeflow.core.pool import IDLE_BATCHES, Pool, map_pages
from pipeflow.runtime import executor
from qa.support.engine import apply, batch_sizes, lengths, numbers, rank_counts, rank_loaders, thread_counts


def filled(size):
    return lambda labels: apply(lambda label, generator: np.full(size(label), label), labels)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture
def mapped(monkeypatch):
    """How many bytes the pools hold. The cycle collector is off: it may not run for a long time in a real job."""
    blocks = weakref.WeakSet()

    def allocate(size):
        blocks.add(memory := map_pages(size))
        return memory

    monkeypatch.setattr(executor, "map_pages", allocate)
    gc.collect()
    gc.disable()
    yield lambda: sum(len(block) for reference in blocks.data.copy() if (block := reference()) is not None)
    gc.enable()


@settings(max_examples=50)
@given(lengths, batch_sizes, rank_counts, thread_counts)
def test_a_kept_view_never_changes(length, batch_size, ranks, threads):
    graph = filled(lambda label: 50 + label % 2)
    loader = rank_loaders(length, ranks, graph, batch_size=batch_size, threads=threads)[-1]
    kept = [(batch[-1][3::2], loader.info.indices[-1]) for _ in range(3) for batch in loader]
    for batch in loader:
        for sample in batch:
            sample[:] = -1
    loader.close()
    assert all((view == label).all() for view, label in kept)


def test_a_block_is_reused_only_after_its_last_view_dies():
    pool = Pool(map_pages)
    array = pool.host_array(10_000)
    address, view = array.ctypes.data, array.view(np.int16).reshape(50, 100)[3:].T
    del array
    other = pool.host_array(10_000)
    assert other.ctypes.data != address
    del view
    assert pool.host_array(9_000).ctypes.data == address


def test_an_impossible_allocation_is_a_memory_error():
    with pytest.raises(MemoryError, match="cannot allocate"):
        Pool(map_pages).host_array(1 << 62)


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_prefetching_stops_at_the_queue_depth(depth):
    calls = []
    pipe = numbers(100, lambda x: apply(lambda label, _: calls.append(label) or 0, x), prefetch_queue_depth=depth)
    pipe.run()
    assert eventually(lambda: len(calls) >= 4 * (1 + depth))
    time.sleep(0.2)
    assert sorted(calls) == list(range(4 * (1 + depth)))


def test_one_huge_sample_does_not_grow_the_pool_for_good(mapped):
    """With one lane, which lets go of the first batch before it makes the others."""
    pipe = numbers(1000, filled(lambda label: 1 << 20 if label == 0 else 100), prefetch_queue_depth=1)
    first = pipe.run()
    assert mapped() >= 8 << 20
    del first
    for _ in range(IDLE_BATCHES + 5):
        pipe.run()
    assert mapped() < 1 << 20


def test_loops_left_early_leak_neither_threads_nor_memory(mapped):
    def graph(labels):  # the second operator is where a batch is cancelled, while it holds the first one's output
        return apply(lambda label, generator: time.sleep(0.002) or label, filled(lambda label: 1 << 15)(labels))

    loader = Loader(numbers(100, graph))
    next(iter(loader))
    threads, peak = set(threading.enumerate()), 0
    for _ in range(100):
        next(iter(loader))
        time.sleep(0.003)
        peak = max(peak, mapped())
    assert set(threading.enumerate()) <= threads
    assert peak < 10 << 20  # a batch takes 1 MB, and two are in flight


@pytest.mark.parametrize("close", [True, False])
def test_closing_or_dropping_a_pipeline_frees_threads_and_memory(mapped, close):
    before = set(threading.enumerate())
    loader = Loader(numbers(100, filled(lambda label: 1000)))
    next(iter(loader))
    assert set(threading.enumerate()) - before and mapped()
    if close:
        loader.close()
    else:
        del loader
    assert eventually(lambda: set(threading.enumerate()) <= before and not mapped())
