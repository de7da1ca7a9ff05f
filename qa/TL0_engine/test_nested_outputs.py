"""Outputs in nested dicts, lists and tuples."""

from collections import namedtuple

import pytest

from pipeflow import GraphError, Loader
from pipeflow.building.structure import map_leaves
from qa.support.engine import numbers

Pair = namedtuple("Pair", "left right")


def nested(x):
    return {"views": [x, x + 1], "target": {"pair": Pair(x + 2, (x + 3,)), "none": {}}}


def test_every_way_out_keeps_the_nesting():
    pipe = numbers(8, nested)
    for outputs in (
        map_leaves(lambda array: int(array[1, 0]), next(iter(Loader(pipe)))),
        map_leaves(lambda batch: int(batch.at(1)[0]), pipe.run()),
        map_leaves(lambda array: int(array[0]), pipe.sample(1)),
    ):
        assert outputs == nested(1) and type(outputs["target"]["pair"]) is Pair


def test_the_outermost_list_is_a_tuple_and_a_list_of_numbers_is_a_constant():
    outputs = next(iter(Loader(numbers(4, lambda x: [[x, x], [[1, 2]]]))))
    assert type(outputs) is tuple and type(outputs[0]) is list and outputs[1].tolist() == [[[1, 2]]] * 4


@pytest.mark.parametrize("graph", [lambda x: {"a": [x, None]}, lambda x: ([], {})])
def test_outputs_that_are_none_or_missing(graph):
    with pytest.raises(GraphError, match="outputs are nodes"):
        numbers(4, graph)
