"""Promise 3: every draw is a pure function of the seed, the operator, the epoch and the position."""

import hashlib
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import Loader, fn, pipeline_def
from pipeflow.sampling import random
from qa.support.engine import apply, batch_sizes, lengths, numbers, rank_counts, rank_loaders, thread_counts
from qa.support.files import jpeg, write_tree


def splitmix64(state):
    """Vigna's generator, step by step."""
    while True:
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def outputs(state, count):
    return list(itertools.islice(splitmix64(state), count))


def reference_draws(key, epoch, position, count):
    stream = outputs(outputs(key, epoch + 1)[-1], position + 1)[-1]
    return [(value >> 11) / 2**53 for value in outputs(stream, count)]


def reference_order(key, epoch, length):
    """An eight-round Feistel network with cycle walking."""
    half = 2 ** max(4, -(-(length - 1).bit_length() // 2))
    table = outputs(outputs(key, epoch + 1)[-1], half * 8)

    def walk(value):
        while True:
            left, right = divmod(value, half)
            for step in range(8):
                left, right = right, left ^ table[right * 8 + step] % half
            if (value := left * half + right) < length:
                return value

    return [walk(position) for position in range(length)]


def reference_key(text):
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def test_the_reference_gives_splitmix64s_known_outputs():
    assert outputs(0, 3) == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@given(st.integers(0, 2**64 - 1), st.integers(0, 50), st.integers(0, 50))
def test_draws_are_pinned(key, epoch, position):
    draws = random.uniform(key, np.array([epoch, 0]), np.array([position, 1]), np.array([3, 2]))
    assert draws.tolist() == reference_draws(key, epoch, position, 3) + reference_draws(key, 0, 1, 2)


@pytest.mark.parametrize("length", [1, 2, 17, 256, 257, 1024, 1025])
def test_permutations_are_pinned(length):
    order = random.permute(2**63 + 5, np.full(length, 3), np.arange(length), length).tolist()
    assert order == reference_order(2**63 + 5, 3, length)
    assert sorted(order) == list(range(length))


def test_what_a_seed_gives_is_pinned():
    def graph(labels):
        return labels, fn.random.uniform(range=(0, 1), dtype=np.float64, name="u")

    loader = Loader(numbers(10, graph, batch_size=10, seed=7, reader={"random_shuffle": True}))
    loader.set_epoch(2)
    ((labels, draws),) = loader
    assert labels[:, 0].tolist() == reference_order(reference_key(b"('order', 7)"), 2, 10)
    assert draws.tolist() == [reference_draws(reference_key(b"(7, 'name:u')"), 2, n, 1)[0] for n in range(10)]


def test_all_orders_of_a_small_set_are_equally_likely():
    orders = random.permute(1, np.arange(12000).repeat(4), np.tile(np.arange(4), 12000), 4).reshape(-1, 4)
    counts = Counter(map(tuple, orders.tolist()))
    assert set(counts) == set(itertools.permutations(range(4)))
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 58  # 23 degrees of freedom: p < 1e-4


def drawing(labels):
    return labels, fn.random.uniform(shape=2), apply(lambda label, generator: generator.random(), labels)


def drawing_more(labels):
    unrelated = fn.random.normal(), fn.random.uniform(name="other")
    return *drawing(labels), *unrelated


def draws_by_sample(loaders):
    return {
        (epoch, int(labels[i, 0])): (*compiled[i].tolist(), *python[i].tolist())
        for epoch in range(2)
        for loader in loaders
        for labels, compiled, python, *_ in loader
        for i in range(loader.info.valid)
    }


@settings(max_examples=50)
@given(lengths, batch_sizes, rank_counts, thread_counts)
def test_draws_depend_on_neither_batching_nor_other_operators(length, batch_size, ranks, threads):
    reader = {"seed": 3}
    expected = draws_by_sample(rank_loaders(length, 1, drawing, batch_size=length, threads=1, reader=reader))
    loaders = rank_loaders(length, ranks, drawing_more, batch_size=batch_size, threads=threads, reader=reader)
    assert draws_by_sample(loaders) == expected
    assert len({draws[2] for draws in expected.values()}) == len({draws[:2] for draws in expected.values()})
    assert len({draws[2] for draws in expected.values()}) == 2 * length


def test_only_an_operators_own_seed_overrides_the_pipelines():
    def graph(labels):
        return fn.random.uniform(), fn.random.uniform(), fn.random.uniform(seed=5)

    one, two = ([batch.as_array().tolist() for batch in numbers(8, graph, seed=seed).run()] for seed in (1, 2))
    assert one[1] != one[0] != two[0]
    assert one[2] == two[2]


@pytest.mark.parametrize(("batch_size", "ranks", "threads"), [(1, 1, 3), (3, 2, 2), (2, 4, 1)])
def test_pixels_depend_on_neither_threads_nor_batching(tmp_path, batch_size, ranks, threads):
    paths = write_tree(tmp_path, {f"{n}.jpg": jpeg(n, (40 + n, 60)) for n in range(9)})

    @pipeline_def(seed=1)
    def training(**shard):
        jpegs, labels = fn.readers.file(files=paths, random_shuffle=True, seed=2, **shard)
        images = fn.resize(fn.decoders.image_random_crop(jpegs), size=(16, 16))
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip()), labels

    def pixels(batch_size, ranks, threads):
        shards = [{"shard_id": rank, "num_shards": ranks} for rank in range(ranks)]
        loaders = [Loader(training(batch_size=batch_size, num_threads=threads, **shard)) for shard in shards]
        kept = [(epoch, batch) for epoch in range(2) for loader in loaders for batch in loader]
        return {(e, label[0]): image.tobytes() for e, batch in kept for image, label in zip(*batch, strict=True)}

    expected = pixels(9, 1, 1)
    assert len(set(expected.values())) == 18
    assert pixels(batch_size, ranks, threads) == expected
