"""Optimised equals plain, 1 thread equals 8, resumed equals uninterrupted. qa/TL3_soak tries all operators."""

from qa.support.conformance import make_folder
from qa.support.graphs import check_many, examples, inputs_of


def test_graphs_of_operators_that_fuse(tmp_path):
    on_images = [example for example in examples("image", "colour") if inputs_of(example) == ["images"]]
    check_many(range(12), make_folder(tmp_path), on_images)
