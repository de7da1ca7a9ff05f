"""Optimised equals plain, 1 thread equals 8, and resumed equals uninterrupted, on 1,000 random graphs."""

import pytest

from qa.support.conformance import make_folder
from qa.support.graphs import check_many, examples

PACKAGES = {"all": (), "fusing": ("image", "colour", "warps", "decoders.image", "tensor.cast")}


@pytest.mark.parametrize("first", range(0, 500, 20))
@pytest.mark.parametrize("operators", PACKAGES)
def test_random_graphs(tmp_path, operators, first):
    check_many(range(first, first + 20), make_folder(tmp_path), examples(*PACKAGES[operators]))
