import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import ErrorBudgetExceeded, Loader, Pipeline, SampleError, fn, samplers
from qa.support.engine import apply, batch_sizes, flat, lengths, numbers, rank_counts, rank_loaders, valid_labels
from qa.support.mixing import Numbers, mixed, rows_of


@settings(max_examples=25)
@given(lengths, batch_sizes, rank_counts, st.integers(2, 40), st.sampled_from(["partial", "pad"]))
def test_what_passes_comes_once_and_ranks_stay_in_step(length, batch_size, ranks, every, last_batch):
    def graph(labels):
        return fn.keep_if(labels, labels % every == 0)

    seen = []
    for loader in rank_loaders(
        length, ranks, graph, batch_size=batch_size, threads=1, last_batch=last_batch, error_budget=0
    ):
        batches = [(batch[:, 0], loader.info) for batch in loader]
        assert len(batches) == len(loader) and not loader.pipe.failures
        for labels, info in batches:
            assert len(labels) == (batch_size if last_batch == "pad" else max(info.valid, 1))
            assert not (labels % every).any() and labels.tolist() == info.indices.tolist()
            seen += labels[: info.valid].tolist()
    assert sorted(seen) == list(range(0, length, every))


def test_no_other_operator_sees_a_dropped_sample():
    def graph(labels):
        early = apply(lambda label, _: 1 / (label % 2), labels)
        labels = fn.keep_if(labels, labels % 2)
        labels = fn.keep_if(labels, apply(lambda label, _: 1 / (label % 2) * (label % 3), labels))
        return early + fn.python_function(
            labels, function=lambda label: 6 // int(label[0] % 2 * label[0] % 3) * 0 + label
        )

    assert flat(valid_labels(Loader(numbers(12, graph)))) == [2, 6, 8, 12]


def test_the_samples_that_pass_keep_their_draws():
    def graph(filters):
        return lambda labels: apply(lambda _, rng: rng.random(), fn.keep_if(labels, labels % 2) if filters else labels)

    assert rows_of(Loader(numbers(12, graph(True)))) == rows_of(Loader(numbers(12, graph(False))))[1::2]


def test_a_filter_in_one_source_leaves_the_others_alone():
    conditions = iter([lambda: fn.random.coin_flip(probability=0), lambda: True])
    rows = rows_of(Loader(mixed([9, 9], lambda numbers: fn.keep_if(numbers, next(conditions)()))))
    assert sorted(flat(rows)) == list(range(1000, 1009))


def test_a_filter_in_a_branch_drops_only_there():
    def graph(labels):
        return fn.cond(labels < 4, lambda x: fn.keep_if(x, x % 2), lambda x: x, labels)

    assert flat(valid_labels(Loader(numbers(7, graph)))) == [1, 3, 4, 5, 6]


def test_an_external_source_leaves_out_a_batch_that_is_dropped_whole():
    with Pipeline(2, 1) as pipe:
        values = fn.external_source([np.array([[1], [5]]), np.array([[2], [3]]), np.array([[6], [7]])])
        pipe.set_outputs(fn.keep_if(values, values > 4))
    assert [batch[:, 0].tolist() for batch in Loader(pipe)] == [[5], [6, 7]]


def test_a_filter_that_passes_nothing_is_an_error():
    with pytest.raises(ErrorBudgetExceeded, match="keep_if left nothing"):
        list(Loader(numbers(9, lambda labels: fn.keep_if(labels, labels < 0))))


@pytest.mark.parametrize("packs", [False, True])
def test_a_random_condition_may_drop_a_whole_batch(packs):
    def loader(filters):
        def graph(labels):
            coin = fn.random.coin_flip(probability=0.3, seed=1)
            labels = fn.keep_if(labels, coin) if filters else labels
            return fn.pack(labels)[0] if packs else labels, coin

        reader = {"sampler": samplers.Packed([1] * 12, capacity=1)} if packs else {}
        return Loader(numbers(12, graph, batch_size=1, reader=reader))

    expected, filtered = [labels.item() for labels, coin in loader(False) if coin], loader(True)
    batches = [(labels.item(), coin.item(), filtered.info.valid) for labels, coin in filtered]
    assert [label for label, _, valid in batches if valid] == expected and 0 < len(expected) < 12
    assert [coin for _, coin, _ in batches] == [1] * 12


def test_a_condition_that_always_fails_is_reported_without_trying_the_whole_data_set():
    seen = []

    def graph(labels):
        return fn.keep_if(labels, apply(lambda label, _: seen.append(label) or 1 / 0, labels))

    with pytest.raises(SampleError, match="division by zero"):
        next(iter(Loader(numbers(1000, graph, prefetch_queue_depth=0))))
    assert len(seen) < 200


def test_a_source_may_be_filtered_by_a_reader_that_is_paired_with_it():
    with Pipeline(4, 1, seed=0) as pipe:
        first, scores, second = (fn.readers.dataset(Numbers(*own)) for own in [(6, 0), (6, 50), (2, 10)])
        pipe.set_outputs(fn.interleave([second, fn.keep_if(first, scores > 52)]))
    assert sorted(flat(rows_of(Loader(pipe)))) == [3, 4, 5, 10, 11]


def test_a_filter_after_interleaving_spares_the_operators_of_each_source():
    with Pipeline(4, 1, seed=0) as pipe:
        readers = [fn.readers.dataset(Numbers(4, first)) for first in (0, 10)]
        sources = [(apply(lambda number, _: number / (number % 2), numbers), numbers % 2) for numbers in readers]
        decoded, score = fn.interleave(sources)
        decoded = fn.keep_if(decoded, fn.random.coin_flip(probability=1))
        pipe.set_outputs(fn.keep_if(decoded, score))
    assert sorted(flat(rows_of(Loader(pipe)))) == [1, 3, 11, 13]
