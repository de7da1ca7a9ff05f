"""Imports point one way, operators use the authors' API, and the base install needs only its own libraries."""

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
# One layer for each folder and each top-level file, from the bottom up. A layer imports only from those before it.
ENGINE = """errors distributed core native cuda graph types sampling runtime tensors families building inspection
    external dali pipeline loader samplers custom compat"""
OPERATORS = """arguments slips storage tensor random image audio coordinates detection segmentation mixing auto_aug
    codecs decoders io readers text"""
ON_TOP = "fn eager math ops auto_aug recipes tfrecord testing scanning"
LAYERS = [
    *(f"pipeflow.{name}" for name in ENGINE.split()),
    "pipeflow",
    "pipeflow_operators",
    *(f"pipeflow_operators.{name}" for name in OPERATORS.split()),
    *(f"pipeflow.{name}" for name in ON_TOP.split()),
    *("pipeflow_plugins", "pipeflow.plugin", "pipeflow.cli", "pipeflow.__main__"),
]
# Lower layers name these in annotations only: an operator is run with a `Context`, and an order fits a `Dataset`.
NAMED_IN_ANNOTATIONS = {"pipeflow.runtime.context", "pipeflow.runtime.source"}
AUTHORS_API = {"pipeflow.custom", "pipeflow.custom.kernels", "pipeflow.errors", "pipeflow.types"}
BEYOND_THE_AUTHORS_API = {
    "pipeflow.graph.syntax": "only built-in operators may stand behind Python's syntax on nodes",
    "pipeflow.families.expression": "arithmetic builds the terms that the engine fuses; others write `a + b`",
    "pipeflow.native.foreign": "codecs and file reads call C libraries, where a mistake is a crash",
    "pipeflow.native.vector": "the Fourier transform needs vector types that follow LLVM's",
    "pipeflow.pipeline": "decoders.numpy runs its input once while tracing, to learn the arrays' type",
}
IMPORTERS = r"(importlib\.)?import_module|import_extra|__import__"
BASE_INSTALL = {"PIL", "charset_normalizer", "cloudpickle", "filelock", "llvmlite", "numba", "numpy", "platformdirs"}
BASE_INSTALL |= {"ml_dtypes", "tifffile", "tqdm", *sys.stdlib_module_names}


def imports(node, *, in_functions=True, for_annotations=False):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            names = (f"{child.module}.{alias.name}" for alias in child.names)
            yield from (name if name in MODULES else child.module for name in names)
        elif isinstance(child, ast.Call) and re.fullmatch(IMPORTERS, ast.unparse(child.func)):
            # A name that is put together may be any module that fits its fixed parts.
            name = child.args[0]
            parts = name.values if isinstance(name, ast.JoinedStr) else [name] * isinstance(name, ast.Constant)
            pattern = "".join(re.escape(part.value) if isinstance(part, ast.Constant) else r"\w+" for part in parts)
            yield from (
                module for module in MODULES if pattern.startswith("pipeflow") and re.fullmatch(pattern, module)
            )
        elif isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING" and not for_annotations:
            continue
        elif in_functions or not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield from imports(child, in_functions=in_functions, for_annotations=for_annotations)


def pairs(**which):
    return {(name, other) for name, tree in MODULES.items() for other in imports(tree, **which) if other in MODULES}


def layer(module):
    folder = ".".join(module.split(".")[:2])
    return LAYERS.index("pipeflow_plugins" if folder.startswith("pipeflow_plugins") else folder)


def upwards(found):
    # The package itself loads its upper modules, such as `fn`, when a user first names them.
    return sorted((name, other) for name, other in found if layer(other) > layer(name) and name != "pipeflow")


def test_imports_are_found_wherever_they_stand():
    source = "def f(name):\n    import pipeflow.ops\n    importlib.import_module(f'pipeflow.plugin.{name}')"
    assert {"pipeflow.ops", "pipeflow.plugin.jax"} <= set(imports(ast.parse(source)))


def test_every_folder_is_a_layer_and_imports_from_none_above_it():
    assert {layer(name) for name in MODULES} == set(range(len(LAYERS)))
    assert upwards(pairs()) == []
    assert {other for _, other in upwards(pairs(for_annotations=True))} == NAMED_IN_ANNOTATIONS


def test_operators_use_only_the_authors_api():
    used = {other for name, other in pairs(for_annotations=True) if name.startswith("pipeflow_operators")}
    assert {name for name in used if not name.startswith("pipeflow_operators")} - AUTHORS_API == set(
        BEYOND_THE_AUTHORS_API
    )
    assert len(BEYOND_THE_AUTHORS_API) <= 5


def test_the_documentation_uses_only_public_modules():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "docs").rglob("*.py")]
    used = {name for page in pages for name in re.findall(r"from (pipeflow[\w.]*) import", page.read_text())}
    private = r"pipeflow_.*|pipeflow\.(core|native|cuda|graph|sampling|runtime|families|building|inspection|external).*"
    assert "pipeflow.custom" in used and [name for name in used if re.fullmatch(private, name)] == []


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
