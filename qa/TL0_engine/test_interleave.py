import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import DatasetError, GraphError, Loader, SampleError, StateError, fn, pipeline_def, samplers
from pipeflow.sampling.mix import Mix
from pipeflow.sampling.order import Order
from qa.support.engine import apply, batch_sizes, flat, rank_counts
from qa.support.mixing import Numbers, mixed, resumed_again_and_again, rows_of

sizes = st.lists(st.integers(1, 25), min_size=1, max_size=4)
layouts = st.tuples(batch_sizes, rank_counts)
ORDERS = {
    "shuffled": lambda n: None,
    "shards": lambda n: samplers.ShardShuffle(2, shard_sizes=np.bincount(np.arange(n) // 3)),
    "buckets": lambda n: samplers.Buckets(np.arange(n) % 3, boundaries=[1]),
    "packed": lambda n: samplers.Packed(np.arange(n) % 5, capacity=6, within=samplers.BlockShuffle(2, 2)),
    "budget": lambda n: samplers.Budget(np.arange(n) % 5, max_total=6),
}


def test_an_epoch_has_the_exact_shares_spread_evenly():
    loader = Loader(mixed([50, 700, 9], weights=[7, 2, 1], num_samples=1000, batch_size=100))
    for _ in range(2):
        sources = np.array(rows_of(loader))[:, 0] // 1000
        counts = (sources[:, None] == np.arange(3)).cumsum(axis=0)
        assert counts[-1].tolist() == [700, 200, 100]
        assert abs(counts - np.arange(1, 1001)[:, None] * [0.7, 0.2, 0.1]).max() < 2


def test_by_default_an_epoch_has_every_sample_once():
    assert sorted(row[0] for row in rows_of(Loader(mixed([7, 12])))) == [*range(7), *range(1000, 1012)]


def test_a_source_repeats_nothing_before_it_is_used_up_and_carries_on_in_the_next_epoch():
    loader = Loader(mixed([7, 30], weights=[1, 1], num_samples=20))
    seen = [row[0] for _ in range(6) for row in rows_of(loader)]
    for first, size in ((0, 7), (1000, 30)):
        own = [number for number in seen if number // 1000 == first // 1000]
        passes = [own[start : start + size] for start in range(0, len(own) - size + 1, size)]
        assert all(sorted(one) == list(range(first, first + size)) for one in passes) and passes[0] != passes[1]


def test_every_rank_sees_every_source():
    for rank in range(2):
        rows = rows_of(Loader(mixed([200, 200], rank=rank, ranks=2, batch_size=50)))
        assert 70 < sum(row[0] < 1000 for row in rows) < 130


@pytest.mark.parametrize("kind", ORDERS)
@settings(max_examples=12)
@given(sizes, st.lists(st.tuples(layouts, st.integers(0, 4)), min_size=1, max_size=2), layouts, st.booleans())
def test_resuming_on_other_ranks_repeats_and_misses_nothing(kind, sizes, runs, last, filters):
    def make(batch_size, ranks, rank):
        def process(numbers):
            numbers = fn.keep_if(numbers, numbers % 3 != 1) if filters else numbers
            return apply(lambda number, generator: [number, generator.random()], numbers)

        shares = {"weights": range(1, len(sizes) + 1), "num_samples": 40}
        return Loader(mixed(sizes, process, ORDERS[kind], **shares, batch_size=batch_size, rank=rank, ranks=ranks))

    alone = make(64, 1, 0)
    alone.set_epoch(1)
    assert sorted(resumed_again_and_again(make, [*runs, (last, None)], epoch=1)) == sorted(rows_of(alone))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=7).filter(any), st.integers(0, 3))
def test_each_source_counts_up_through_its_positions(quotas, epoch):
    mix = Mix(tuple(Order(5, True, 1) for _ in quotas), tuple(quotas))
    sources, counts = mix.locate(np.full(mix.length, epoch), np.arange(mix.length))
    for source, quota in enumerate(quotas):
        assert counts[sources == source].tolist() == list(range(epoch * quota, (epoch + 1) * quota))


def test_an_epoch_may_be_longer_than_products_of_64_bits_allow():
    mix = Mix((Order(5, True, 1),) * 2, (7 * 10**11, 3 * 10**11))
    sources, counts = mix.locate(np.zeros(10, int), np.arange(10**12 - 10, 10**12))
    assert counts[sources == 1].tolist() == [3 * 10**11 - n for n in (3, 2, 1)]


def test_a_rank_reads_only_a_run_of_each_sources_shards():
    def order(n):
        return samplers.ShardShuffle(3, shard_sizes=[10] * (n // 10))

    ranks = [rows_of(Loader(mixed([280, 120], order=order, rank=rank, ranks=3, batch_size=16))) for rank in range(3)]
    assert sum(len({row[0] // 10 for row in rows}) for rows in ranks) <= 40 + 2 * 2  # one in common at each border
    assert all(abs(sum(row[0] < 1000 for row in rows) - 280 / 3) < 3 for rows in ranks)


def test_operators_see_only_their_sources_samples_and_info_names_the_source():
    seen = [[], []]

    @pipeline_def(batch_size=5, num_threads=1, seed=0, prefetch_queue_depth=0)
    def define():
        def source(n):
            numbers = fn.readers.dataset(Numbers(10, 1000 * n))
            doubled = fn.cond(fn.random.coin_flip(), lambda x: x + x, lambda x: x * 2, numbers)
            return {"value": apply(lambda number, _: seen[n].append(number) or number, doubled), "id": n}

        return fn.interleave([source(0), source(1)])

    loader = Loader(define())
    for batch in loader:
        assert batch["id"].tolist() == loader.info.source_ids.tolist()
        assert batch["value"][:, 0].tolist() == (2 * (1000 * batch["id"] + loader.info.indices)).tolist()
    assert seen == [list(range(0, 20, 2)), list(range(2000, 2020, 2))]


def test_errors_and_names_are_those_of_the_samples_own_source(tmp_path):
    @pipeline_def(batch_size=4, num_threads=1, seed=0)
    def define():
        sources = []
        for name in "ab":
            (tmp_path / name).write_text(name)
            sources.append(fn.readers.file(files=[str(tmp_path / name)] * 2)[0])
        data = fn.interleave(sources)
        return apply(lambda byte, _: 1 / (byte - ord("b") * fails), data), fn.as_text(data.source_info())

    fails = False
    loader = Loader(define())
    ((values, names),) = loader
    assert names == loader.info.sources == [str(tmp_path / chr(round(1 / value))) for value in values[:, 0]]
    fails = True
    with pytest.raises(SampleError) as caught:
        list(Loader(define()))
    assert caught.value.source == str(tmp_path / "b")


@pytest.mark.filterwarnings("ignore::pipeflow.SampleWarning")
@pytest.mark.parametrize("kind", ["shuffled", "shards"])
def test_a_replacement_is_from_the_same_source(kind):
    def process(numbers):
        return apply(lambda number, _: number + 0 / (number % 4), numbers)

    rows = rows_of(Loader(mixed([12, 60], process, ORDERS[kind], weights=[1, 1], on_error="replace")))
    assert Counter(row[0] // 1000 for row in rows) == {0: 36, 1: 36} and all(row[0] % 4 for row in rows)


def test_run_goes_on_through_the_epochs():
    pipe = mixed([3, 4], batch_size=5)
    numbers = flat(pipe.run()[0].as_array()[:, 0].tolist() for _ in range(7))
    assert set(Counter(numbers).values()) == {5}


def test_slow_storage_hears_of_its_own_samples_only(monkeypatch):
    pipe, heard = mixed([40, 10], prefetch_queue_depth=1), [[], []]
    for dataset, own in zip(pipe.program.datasets.values(), heard, strict=True):
        monkeypatch.setattr(dataset, "lookahead", 4, raising=False)
        monkeypatch.setattr(dataset, "anticipate", own.extend, raising=False)
    later = [row[0] for row in rows_of(Loader(pipe))][4:]
    for source, own in enumerate(heard):
        expected = [number % 1000 for number in later if number // 1000 == source]
        assert own[: len(expected)] == expected


def test_a_state_with_other_shares_is_refused():
    states = [Loader(mixed([5, 5], weights=weights)).state_dict() for weights in ([1, 1], [4, 1])]
    with pytest.raises(StateError, match="other interleaved shares"):
        Loader(mixed([5, 5])).load_state_dict(json.loads(json.dumps(states[1])))


def read(sampler=None):
    return fn.readers.dataset(Numbers(6), sampler=sampler)


def text():
    return fn.readers.dataset(["é".encode()])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda: fn.interleave([]), "one or more"),
        (lambda: fn.interleave([read(), read()], weights=[1]), "2 sources, but 1 weights"),
        (lambda: fn.interleave([read(), read()], weights=[1, -1]), "not negative"),
        (lambda: fn.interleave([read(), read()], weights=[1, 1e-3]), "source 1 would get none"),
        (lambda: fn.interleave([read(), (read(), read())]), "same kind of result"),
        (lambda: fn.interleave([read(), read() * 0.5]), "must agree in type"),
        (lambda: fn.interleave([read(), fn.random.uniform()]), "must come from a reader"),
        (lambda: fn.interleave([a := read(), a + a]), "its own reader"),
        (lambda: fn.interleave([a := read(), a], num_samples=3), "its own reader"),
        (lambda: fn.interleave([read(), read()], weights={0: 3, 1: 1}), "must be a list"),
        (lambda: fn.interleave([fn.interleave([read(), read()]), read()]), "in one call"),
        (lambda: (fn.interleave([a := read(), read()]), a), "only the samples of source 0"),
        (lambda: fn.interleave([a := read(), read()]) + a, "combines all samples with"),
        (lambda: (fn.interleave([read(), read()]), read()), "none of the sources"),
        (lambda: fn.interleave([read(samplers.Distributed()), read()]), "cannot order a source"),
        (lambda: fn.interleave([read(samplers.Budget([1] * 6, max_total=2)), read()]), "all must"),
        (lambda: fn.interleave([fn.as_text(text(), encoding="latin-1"), fn.as_text(text())]), "differ in fn.as_text"),
        (lambda: fn.interleave([text(), fn.as_text(text())]), "differ in fn.as_text"),
        (lambda: fn.keep_if(fn.interleave([a := read(), read()]), a), "combines all samples with"),
        (lambda: fn.interleave(fn.keep_if([read(), read()], fn.random.coin_flip())), "Filter each by itself"),
    ],
)
def test_mistakes_are_explained(graph, message):
    with pytest.raises((GraphError, DatasetError), match=message):
        next(itertools.islice(Loader(pipeline_def(graph, batch_size=2, num_threads=1)()), 1))


@pytest.mark.filterwarnings("ignore::pipeflow.SampleWarning")
def test_sources_that_name_their_samples_alike_are_told_apart():
    pipe = mixed([3, 3], lambda numbers: apply(lambda number, _: 1 / (number % 1000), numbers), on_error="skip")
    list(Loader(pipe))
    assert sorted(error.source for error in pipe.failures) == ["Numbers[0] of source 0", "Numbers[0] of source 1"]


def test_sources_may_all_end_in_the_same_text():
    pipe = pipeline_def(lambda: fn.interleave([fn.as_text(text()), fn.as_text(text())]), batch_size=2, num_threads=1)()
    assert list(Loader(pipe)) == [["é", "é"]]
