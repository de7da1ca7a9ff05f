"""Beta draws, choices, permutations and per-sample shapes. Seeds are fixed, so no test is flaky."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from pipeflow import GraphError, Pipeline, SampleError, fn, types
from qa.support.conformance import assert_same, run_on

ONE = [np.zeros(1)]


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.2, 0.2), (0.4, 3), (32, 32), (500, 2)])
def test_beta(alpha, beta):
    samples = run_on(lambda _: fn.random.beta(alpha=alpha, beta=beta, shape=500, dtype=types.FLOAT64), ONE * 40)
    assert stats.kstest(np.ravel(samples), stats.beta(alpha, beta).cdf).pvalue > 1e-3


def test_beta_with_tiny_parameters_is_a_weighted_coin():
    (values,) = run_on(lambda _: fn.random.beta(alpha=1e-4, beta=3e-4, shape=4000), ONE)
    assert values.dtype == np.float32 and values.mean() == pytest.approx(0.25, abs=0.025)


def test_choice_follows_each_samples_own_items_and_chances():
    items = [np.int16([5, 6, 7, 8]), np.int16([-1]), np.int16([1, 2, 3])]
    chances = [np.float32([0, 0.3, 0.7, 0]), np.float32([1]), np.float32([0.5, 0.1, 0.4])]
    results = run_on(lambda a, p: fn.random.choice(a, p=p, shape=(50, 80)), items, chances)
    for drawn, values, p in zip(results, items, chances, strict=True):
        shares = (drawn[..., None] == values).mean(axis=(0, 1))
        assert drawn.dtype == np.int16 and drawn.shape == (50, 80) and not shares[p == 0].any()
        np.testing.assert_allclose(shares, p, atol=0.025)


def test_choice_of_rows_and_below_a_number():
    rows = [np.arange(6.0).reshape(3, 2), np.arange(8.0).reshape(2, 4)]
    chosen, below = run_on(lambda a: (fn.random.choice(a, shape=60), fn.random.choice(4, a)), rows)
    assert_same([np.unique(sample, axis=0) for sample in chosen], rows)
    assert [sample.shape for sample in below] == [(3, 2), (2, 4)]
    assert set(np.concatenate(below, axis=None).tolist()) == {0, 1, 2, 3}


def permutations(size, count, **options):
    with Pipeline(batch_size=size, num_threads=1, seed=3) as pipe:
        pipe.set_outputs(fn.batch_permutation(**options))
    drawn = Counter(tuple(pipe.run()[0].as_array().tolist()) for _ in range(count))
    pipe.close()
    return drawn


@pytest.mark.parametrize(
    ("size", "repeats", "deranged", "outcomes"),
    [(3, False, False, 6), (4, False, True, 9), (2, True, False, 4), (3, True, True, 8)],
)
def test_every_permutation_is_as_likely(size, repeats, deranged, outcomes):
    drawn = permutations(size, 300, allow_repetitions=repeats, no_fixed_points=deranged)
    assert len(drawn) == outcomes and stats.chisquare(list(drawn.values())).pvalue > 1e-3
    assert repeats or all(sorted(order) == list(range(size)) for order in drawn)
    assert not deranged or (np.array(list(drawn)) != np.arange(size)).all()


def test_a_sample_alone_is_its_own_partner():
    assert set(permutations(1, 3, no_fixed_points=True)) == {(0,)}


def test_a_shape_node_draws_what_an_input_of_that_shape_would():
    shapes = [np.int32([2, 3]), np.int32([0, 4]), np.int32([5, 1])]

    def graph(shape, like):
        return fn.random.normal(shape=shape, ndim=2, seed=1), fn.random.normal(like, seed=1)

    assert_same(*run_on(graph, shapes, [np.zeros(shape) for shape in shapes]))


def test_the_length_of_a_shape_node_is_found_while_tracing():
    def graph(_):
        shape = fn.random.choice([1, 2, 5], shape=3)
        return shape, fn.uniform(shape=shape), fn.coin_flip(shape=fn.random.choice([4]))

    for shape, values, flips in zip(*run_on(graph, ONE * 5), strict=True):
        assert values.shape == tuple(shape) and flips.shape == (4,)


@pytest.mark.parametrize(
    ("graph", "error", "message"),
    [
        (lambda a: fn.random.uniform(shape=a), GraphError, "Give it as ndim"),
        (lambda a: fn.random.uniform(shape=a, ndim=2), SampleError, "no shape of 2 axes"),
        (lambda a: fn.random.beta(alpha=0), GraphError, "alpha must be positive and finite"),
        (lambda a: fn.random.beta(dtype=types.INT32), GraphError, "floating-point"),
        (lambda a: fn.random.choice([1, 2], p=(0.2, 0.2)), GraphError, "add up to 1"),
        (lambda a: fn.random.choice([1, 2], p=a), SampleError, "add up to 1"),
        (lambda a: fn.random.choice([]), GraphError, "from 0 values"),
        (lambda a: fn.random.choice(2.5), GraphError, "must be an integer"),
    ],
)
def test_mistakes(graph, error, message):
    with pytest.raises(error, match=message):
        run_on(graph, [np.int32([2, -1]), np.int32([1, 0])])
