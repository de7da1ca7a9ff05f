"""`Buckets` keeps different ids apart."""

import numpy as np
import pytest

from pipeflow import samplers


def buckets(keys, **options):
    return samplers.Buckets(keys, **options).bound(range(len(keys))).buckets(np.arange(len(keys)))


@pytest.mark.parametrize("first", [0, -3, 2**60])
@pytest.mark.parametrize("options", [{}, {"num_buckets": 4}, {"num_buckets": 20}])
def test_rare_and_huge_ids_get_their_own_buckets(first, options):
    ids = np.repeat([0, 1, 2, 3], [90, 2, 1, 7])
    assert np.array_equal(np.unique(buckets(ids + first, **options), return_inverse=True)[1], ids)


def test_huge_boundaries_are_exact():
    assert buckets(2**60 + np.arange(4), boundaries=[2**60 + 1, 2**60 + 3]).tolist() == [0, 1, 1, 2]


def test_more_ids_than_the_default_buckets_are_said():
    ids = np.arange(100) % 20
    with pytest.warns(UserWarning, match="num_buckets=20"):
        assert len(set(buckets(ids))) == 8
    assert len(set(buckets(ids, num_buckets=20))) == 20
