import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import DatasetError, GraphError, Loader, Pipeline, SampleError, fn, samplers
from pipeflow.runtime.source import Dataset
from pipeflow.sampling.order import Order
from pipeflow.sampling.sampler import Sampler
from qa.support.engine import batch_sizes, flat, numbers, rank_counts, rank_loaders, valid_labels
from qa.support.mixing import resumed_again_and_again

CAPACITY = 10
layouts = st.tuples(batch_sizes, rank_counts)
quiet = pytest.mark.filterwarnings("ignore::pipeflow.SampleWarning")


def texts(lengths):
    """Sample i has the tokens 100 (i + 1), 100 (i + 1) + 1 and so on."""
    return [(100 * (i + 1) + np.arange(length), i) for i, length in enumerate(lengths)]


def packed(
    lengths, batch_size=3, ranks=1, rank=0, *, stated=None, graph=None, last_batch="partial", within=None, **settings
):
    sampler = samplers.Packed(stated or lengths, capacity=CAPACITY, **({"within": within} if within else {}))
    with Pipeline(batch_size, 1, seed=0, **settings) as pipe:
        reader = {"sampler": sampler, "random_shuffle": True, "shard_id": rank, "num_shards": ranks}
        tokens, ids = fn.readers.dataset(texts(lengths), shuffle_after_epoch_seed=1, **reader)
        pipe.set_outputs(*(graph(tokens, ids) if graph else (*fn.pack(tokens), ids)))
    return Loader(pipe, last_batch)


def unpacked(loader, lengths, steps=None):
    """The ids in each row that is not padding. Every row is checked against the samples that it should hold."""
    rows = []
    for *outputs, ids in itertools.islice(loader, steps):
        info = loader.info
        assert (
            ids.tolist() == info.indices.tolist() and len(outputs[0]) == info.rows[-1] + 1 <= loader.pipe.max_batch_size
        )
        for number, row in enumerate(zip(*outputs, strict=True)):
            own = ids[info.rows == number].tolist()
            expected = [(100 * (i + 1) + n, segment, n) for segment, i in enumerate(own, 1) for n in range(lengths[i])]
            assert list(zip(*row, strict=True)) == expected + [(0, 0, 0)] * (CAPACITY - len(expected))
            rows += [own] if number in info.rows[: info.valid] else []
        assert info.valid_rows == len(set(info.rows[: info.valid]))
        assert info.valid == len(ids) or info.rows[info.valid] not in info.rows[: info.valid]
    return rows


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, CAPACITY), min_size=1, max_size=40),
    st.lists(st.tuples(layouts, st.integers(0, 3)), max_size=2),
    layouts,
    st.sampled_from(["partial", "pad"]),
    st.sampled_from([None, samplers.BlockShuffle(3, 2)]),
)
def test_rows_hold_every_sample_once_on_any_ranks(lengths, runs, last, last_batch, within):
    def make(*layout):
        return packed(lengths, *layout, last_batch=last_batch, within=within)

    rows = resumed_again_and_again(make, [*runs, (last, None)], lambda loader, steps: unpacked(loader, lengths, steps))
    assert sorted(flat(rows)) == list(range(len(lengths)))
    assert sorted(rows) == sorted(unpacked(make(50), lengths))


def deal(sampler, size, batch_size, ranks=1):
    return Sampler(size, batch_size, 0, ranks, "partial", 0, (Order(size, True, 0, sampler),))


@pytest.mark.parametrize("within", [samplers.Ordering(), samplers.ShardShuffle(4, shard_sizes=[100] * 200)])
def test_natural_lengths_leave_under_two_percent_of_padding(within):
    lengths = np.random.default_rng(0).lognormal(5, 1, 20_000).astype(int).clip(1, 2048)
    sampler = deal(samplers.Packed(lengths, capacity=2048, within=within), len(lengths), 1)
    assert 0.98 < lengths.sum() / (sampler.steps * 2048) <= 1


def test_all_epochs_have_as_many_steps_but_other_companions():
    lengths = np.random.default_rng(0).integers(1, 50, 3000)
    for ordering in samplers.Packed(lengths, capacity=200), samplers.Budget(lengths, max_total=200):
        sampler = deal(ordering, 3000, 1 if isinstance(ordering, samplers.Packed) else 64)
        assert len({sampler.steps_in(epoch) for epoch in range(20)}) == 1
        assert len({tuple(sampler.indices(sampler.step(epoch).samples(), 0)) for epoch in range(5)}) == 5


@pytest.mark.parametrize("lengths", [np.array([[3], [5], [2]], np.uint8), np.array([3, 5, 2], np.float32), (3, 5, 2)])
def test_lengths_may_be_a_column_or_whole_floats(lengths):
    assert samplers.Packed(lengths, capacity=8).fingerprint() == samplers.Packed([3, 5, 2], capacity=8).fingerprint()


def test_a_budget_fills_each_batch_in_order():
    sampler = samplers.Budget([2.5, 2, 1, 4, 1, 1, 1, 1, 5], max_total=5)
    assert valid_labels(Loader(numbers(9, batch_size=3, reader={"sampler": sampler}))) == [
        [0, 1],
        [2, 3],
        [4, 5, 6],
        [7],
        [8],
    ]


@quiet
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_budget_holds_with_bad_samples(on_error):
    lengths = np.arange(60) % 9 + 1 + 50 * (np.arange(60) % 20 == 7)
    reader = {"sampler": samplers.Budget(lengths, max_total=20)}
    batches = flat(
        valid_labels(loader) for loader in rank_loaders(60, 2, batch_size=30, reader=reader, on_error=on_error)
    )
    assert max(lengths[batch].sum() for batch in batches) <= 20
    assert len(flat(batches)) == (57 if on_error == "skip" else 60) and len(set(flat(batches))) == 57


@quiet
@pytest.mark.parametrize("last_batch", ["partial", "pad"])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_sample_that_is_too_long_or_not_as_stated_follows_on_error(on_error, last_batch):
    lengths, stated = [1, 12, 10, 4, 5, 9, 2, 3, 7, 6], [1, 12, 10, 4, 3, 10, 2, 3, 7, 6]
    loader = packed(lengths, 2, stated=stated, on_error=on_error, last_batch=last_batch)
    seen = flat(unpacked(loader, lengths))
    assert set(seen) == {0, 2, 3, 6, 7, 8, 9} and len(seen) == (7 if on_error == "skip" else 10)
    assert {error.index: error.reason for error in loader.pipe.failures} == {
        1: "its length, 12, is more than the sampler's capacity of 10",
        4: "its length is 5, but the sampler has 3",
        5: "its length is 9, but the sampler has 10",
    }
    assert last_batch == "partial" or all(len(batch[0]) == 2 for batch in loader)


def test_by_default_a_sample_that_is_too_long_raises():
    with pytest.raises(SampleError, match="more than the sampler's capacity"):
        list(packed([3, 11]))


@quiet
def test_a_sample_that_fails_or_is_dropped_is_in_no_row():
    def graph(tokens, ids):
        outputs = fn.pack(fn.keep_if(tokens, ids != 5))
        shorter = fn.cond(ids == 2, lambda: tokens[1:], lambda: tokens)
        return outputs[0] + 0 * fn.pack(shorter)[0], *outputs[1:], ids

    lengths = [3, 4, 2, 5, 3, 3, 1]
    assert sorted(flat(unpacked(packed(lengths, graph=graph, on_error="skip"), lengths))) == [0, 1, 3, 4, 6]


@quiet
def test_a_row_that_fails_takes_all_its_samples_with_it():
    def refuse(row):
        assert 200 not in row
        return row

    def graph(tokens, ids):
        return fn.python_function(fn.pack(tokens)[0], function=refuse, output_dtypes=np.int64, output_ndims=1), ids

    loader = packed([6, 4, 7, 3], graph=graph, on_error="skip")
    ((rows, ids),) = loader
    lost = sorted(error.index for error in loader.pipe.failures)
    assert (len(rows), sorted(ids.tolist()), lost) == (1, [2, 3], [0, 1])


def test_rows_go_through_further_operators_and_may_have_more_axes():
    def graph(tokens, ids):
        rows, segments, _ = fn.pack(fn.stack(tokens, -tokens, axis=1), fill_value=-100)
        return rows[1:], segments > 0

    ((rows, mask),) = packed([8], graph=graph)
    assert rows.tolist() == [[[n, -n] for n in range(101, 108)] + [[-100, -100]] * 2] and mask.sum() == 8


def test_interleaved_sources_share_their_rows():
    lengths = [[6] * 10, [4] * 10]
    with Pipeline(4, 1, seed=0) as pipe:
        readers = [fn.readers.dataset(texts(own), sampler=samplers.Packed(own, capacity=CAPACITY)) for own in lengths]
        pipe.set_outputs(fn.pack(fn.interleave(readers)[0])[1])
    segments = np.concatenate(list(Loader(pipe)))
    assert segments.shape == (10, CAPACITY) and segments.all()


def test_a_loop_that_takes_a_longer_epoch_for_the_first_is_warned():
    sampler = samplers.Packed([10] * 4 + [1] * 4, capacity=10, within=samplers.Weighted([1] * 8))
    loader = Loader(numbers(8, batch_size=1, reader={"sampler": sampler}))
    first = len(loader)
    next(epoch for epoch in range(99) if loader.set_epoch(epoch) or len(loader) > first)
    list(itertools.islice(loader, first))
    with pytest.warns(UserWarning, match="as many as the first has"):
        iter(loader)


@pytest.mark.parametrize("lookahead", [0, 5])
def test_a_later_epoch_of_which_dropping_leaves_nothing_is_an_empty_loop(lookahead, monkeypatch):
    monkeypatch.setattr(Dataset, "lookahead", lookahead)
    with Pipeline(2, 1, seed=0) as pipe:  # every other epoch has two short samples, which fill only one row
        reader = fn.readers.dataset([0, 1, 2, 3], sampler=samplers.Packed([9, 9, 1, 1], capacity=CAPACITY))
        pipe.set_outputs(fn.interleave([reader], num_samples=2))
    loader = Loader(pipe, "drop")
    for epoch in (1, 3):
        assert [batch.tolist() for batch in loader] == [[0, 1]]
        loader.load_state_dict(loader.state_dict())
        assert (loader.epoch, len(loader), loader.peek()) == (epoch, 0, [])
        with pytest.warns(UserWarning, match=f"leaves nothing of epoch {epoch}") as caught:
            assert not list(loader)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Loader(numbers(3, fn.pack)), "needs its reader to have sampler"),
        (lambda: packed([3], graph=lambda tokens, ids: [fn.pack(tokens)[0] + ids]), "combines packed rows with"),
        (lambda: packed([3], graph=lambda tokens, ids: fn.pack(ids)), "is a scalar"),
        (lambda: packed([3], stated=[3, 4]), "2 lengths, but the data set has 1"),
        (lambda: samplers.Packed([1.5], capacity=4), "integers"),
        (lambda: samplers.Packed([5], capacity=4), "no sample fits"),
        (lambda: samplers.Budget([1, np.nan], max_total=4), "NaN"),
        (lambda: samplers.Budget([1], max_total=0), "positive number"),
        (lambda: samplers.Budget([1], max_total=2, within=samplers.Buckets([1])), "within cannot be Buckets"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((GraphError, DatasetError, ValueError), match=message):
        make()


def test_a_single_sample_comes_with_the_row_that_it_is_in():
    pipe = packed([3, 4, 2, 5, 3, 3, 9], graph=lambda tokens, ids: (fn.pack(fn.keep_if(tokens, ids != 2))[0], ids)).pipe
    for index in (0, 1, 3, 4, 5, 6):
        row, own = pipe.sample(index)
        assert 100 * (index + 1) in row and own == index
    with pytest.raises(IndexError, match="sample 2 is dropped"):
        pipe.sample(2)
