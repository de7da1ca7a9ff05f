import numpy as np
import pytest

import pipeflow
from pipeflow import GraphError, Loader, fn, samplers
from qa.support.stored import cache, pipeline  # noqa: F401

TOKENS = [np.full(1 + n % 9, n, np.int32) for n in range(100)]


def tokens(**options):
    return fn.readers.dataset(TOKENS, **options)


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (lambda: fn.keep_if(ids := tokens(), ids[0] > 3), "keep_if .* drops samples"),
        (lambda: fn.interleave([tokens(), tokens()]), "interleave .* mixes data sets"),
        (lambda: fn.pack(tokens(sampler=samplers.Packed(list(map(len, TOKENS)), capacity=16))), "pack .* joins"),
    ],
)
def test_a_scan_refuses_what_leaves_no_entry_for_each_sample(graph, complaint):
    with pytest.raises(GraphError, match=complaint):
        pipeflow.scan(pipeline(graph))


def test_scanned_lengths_feed_packing_and_budgets():
    lengths = pipeflow.scan(pipeline(lambda: tokens(random_shuffle=True).shape()[0]))
    assert lengths.tolist() == list(map(len, TOKENS))
    with Loader(pipeline(lambda: fn.pack(tokens(sampler=samplers.Packed(lengths, capacity=16))))) as loader:
        assert sum(np.count_nonzero(segments) for _, segments, _ in loader) == lengths.sum()
    with Loader(pipeline(lambda: tokens(sampler=samplers.Budget(lengths, max_total=40)))) as loader:
        totals = [sum(map(len, batch)) for batch in loader]
    assert max(totals) <= 40 and sum(totals) == lengths.sum()
