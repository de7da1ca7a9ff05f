"""Optimised equals plain, 1 thread equals 8, and resumed equals uninterrupted, on 1,000 random graphs."""

import pytest

from qa.support.conformance import make_folder
from qa.support.graphs import check_many, examples

PACKAGES = {"all": (), "fusing": ("image", "colour", "warps", "decoders.image", "tensor.cast")}
MAGNIFYING_SEED = 205


@pytest.mark.parametrize("first", range(0, 500, 20))
@pytest.mark.parametrize("operators", PACKAGES)
def test_random_graphs(tmp_path, operators, first):
    seeds = [seed for seed in range(first, first + 20) if (operators, seed) != ("all", MAGNIFYING_SEED)]
    check_many(seeds, make_folder(tmp_path), examples(*PACKAGES[operators]))


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="equalize makes 3 levels of a fused resize's 1")
def test_a_graph_that_magnifies_rounding(tmp_path):
    check_many([MAGNIFYING_SEED], make_folder(tmp_path), examples())
