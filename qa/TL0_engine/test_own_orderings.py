"""Subclasses of `Ordering` that leave something out."""

import pytest

from pipeflow import Loader, samplers
from qa.support.engine import epoch_labels, numbers


def test_a_longer_epoch_goes_through_the_data_set_again():
    class Longer(samplers.Ordering):
        def length(self, size):
            return size + 2

    assert epoch_labels([Loader(numbers(3, reader={"sampler": Longer()}))]) == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("method", ["buckets", "shard_keys"])
def test_a_method_that_would_be_ignored_is_said(method):
    with pytest.warns(UserWarning, match=f"Mine.{method} .* deals = True"):
        type("Mine", (samplers.Ordering,), {method: lambda self, indices: indices % 2})
