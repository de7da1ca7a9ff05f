"""What must hold for every registered operator, checked on the examples in its docstring."""

import ast
import inspect

import numpy as np
import pytest

from pipeflow import DataNode, fn, types
from pipeflow.graph.registry import entries
from qa.support.conformance import FILES, assert_same, example_data, make_folder, run_example

BUILT_IN = {name: entry for name, entry in entries.items() if entry.function.__module__.startswith("pipeflow")}
EXAMPLES = [example for entry in BUILT_IN.values() for example in entry.examples]
MIXING = [example for entry in BUILT_IN.values() if entry.mixes for example in entry.examples]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("conformance"))


def per_sample_arguments(example):
    """The names of the arguments in an example that may be nodes."""
    call = ast.parse(example, mode="eval").body
    if not example.startswith("fn.") or not isinstance(call, ast.Call):
        return []
    parameters = inspect.signature(eval(ast.unparse(call.func), {"fn": fn})).parameters
    return [word.arg for word in call.keywords if "DataNode" in str(parameters[word.arg].annotation)]


def assert_outputs(actual, expected, tolerance=0):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs, tolerance)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_entry_has_an_example_of_itself(name):
    assert entries[name].summary
    assert any(f"fn.{name}(" in example for example in entries[name].examples)


@pytest.mark.parametrize("example", MIXING)
def test_a_mixed_batch_does_not_depend_on_the_threads(root, example):
    assert_outputs(run_example(example, root, num_threads=4), run_example(example, root, num_threads=1))


@pytest.mark.parametrize("example", [example for example in EXAMPLES if example not in MIXING])
def test_a_sample_depends_on_neither_its_ragged_batch_nor_the_threads(root, example):
    alone = run_example(example, root, batch_size=1, num_threads=1)
    assert alone and all(len(output) == len(FILES) for output in alone)
    assert all(sample.size and np.isfinite(sample).all() for output in alone for sample in output)
    for batch_size, threads in ((len(FILES), 1), (3, 4)):
        assert_outputs(run_example(example, root, batch_size=batch_size, num_threads=threads), alone)


@pytest.mark.parametrize("example", EXAMPLES)
def test_optimised_equals_plain(root, example):
    plain = run_example(example, root, optimize=False)
    assert_outputs(run_example(example, root), plain, 1 if plain[0][0].dtype == np.uint8 else 1e-3)


@pytest.mark.parametrize("example", [example for example in EXAMPLES if per_sample_arguments(example)])
def test_constant_equals_per_sample(root, example):
    tree = ast.parse(example, mode="eval")
    for word in tree.body.keywords:
        if word.arg in per_sample_arguments(example):
            word.value = ast.Call(ast.Name("as_node"), [word.value], [])

    def as_node(value):  # the cast keeps it from being folded back into a constant
        if isinstance(value, DataNode):
            return value
        array = np.array(value)
        return fn.cast(types.Constant(array, dtype=array.dtype), dtype=array.dtype)

    with_nodes = run_example(
        lambda names: eval(ast.unparse(tree), names | {"as_node": as_node, "data": example_data()}), root
    )
    assert_outputs(with_nodes, run_example(example, root))


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_unknown_argument_is_refused_by_name(root, name):
    example = entries[name].examples[0].removesuffix(")") + ", no_such_option=1)"
    with pytest.raises(TypeError, match="no_such_option"):
        run_example(example, root)
