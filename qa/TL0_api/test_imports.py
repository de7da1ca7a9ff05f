"""Imports point one way, and the base install needs only its three libraries."""

import ast
import graphlib
import re
import sys

import pytest

from qa.support import ROOT

PACKAGES = ROOT / "pipeflow", ROOT / "operators" / "pipeflow_operators", ROOT / "plugins" / "pipeflow_plugins"
MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for package in PACKAGES
    for path in package.rglob("*.py")
}
# From the bottom up. A module is in the last layer that matches, and imports from that layer and those before it.
LAYERS = {
    "engine": r"pipeflow\b.*",
    "operators": r"pipeflow_operators\b.*",
    "operator re-exports": r"pipeflow\.(auto_aug|custom|fn|math|ops|recipes)\b.*",
    "plugins": r"pipeflow_plugins\b.*",
    "entry points": r"pipeflow\.(__main__|cli|plugin)\b.*",
}
BASE_INSTALL = {"PIL", "llvmlite", "numba", "numpy", *sys.stdlib_module_names}


def imports(node, *, in_functions):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            names = (f"{child.module}.{alias.name}" for alias in child.names)
            yield from (name if name in MODULES else child.module for name in names)
        elif isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING":
            continue
        elif in_functions or not isinstance(child, ast.FunctionDef):
            yield from imports(child, in_functions=in_functions)


def layer(module):
    return max(n for n, pattern in enumerate(LAYERS.values()) if re.fullmatch(pattern, module))


def test_no_module_imports_from_a_layer_above_it():
    pairs = [(name, other) for name, tree in MODULES.items() for other in imports(tree, in_functions=True)]
    own = [(name, other) for name, other in pairs if other in MODULES]
    assert {layer(name) for name, _ in own} == set(range(len(LAYERS)))
    assert [(name, other) for name, other in own if layer(other) > layer(name)] == []


def test_importing_runs_in_no_circle():
    graph = {name: set(imports(tree, in_functions=False)) & MODULES.keys() - {name} for name, tree in MODULES.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_optional_libraries_are_imported_only_when_used():
    reached, pending, foreign = set(), [name for name in MODULES if re.fullmatch(r"pipeflow(\.cli)?(\.\w+)?", name)], []
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            for other in imports(MODULES[name], in_functions=False):
                if other in MODULES:
                    pending.append(other)
                elif other.partition(".")[0] not in BASE_INSTALL:
                    foreign.append((name, other))
    assert "pipeflow_operators.readers.tables.parquet" in reached
    assert foreign == []
