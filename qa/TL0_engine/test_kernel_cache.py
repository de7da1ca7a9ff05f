import importlib
import sys

import pytest

from pipeflow.native import cache
from qa.support.files import write_tree

HELPER = "import numba\nfrom pipeflow.native.jit import helper\n\n@{}\ndef scale(x):\n    return x * {}\n"
KERNEL = """
from numba import types
from pipeflow.native.jit import compiled
{}

@compiled(types.int64)
def kernel(x):
    return {}(x)
"""
DIRECT = "from cached_package.helpers import scale", "scale"


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Writes a kernel and its helper, and imports them as a new process would."""

    def forget():
        cache._source.cache_clear()
        cache.announce_compilation.cache_clear()
        for name in [name for name in sys.modules if name.startswith("cached_package")]:
            del sys.modules[name]

    def load(factor, usage=DIRECT, decorator="helper"):
        forget()
        write_tree(tmp_path / "cached_package", {"__init__.py": "", "helpers.py": HELPER.format(decorator, factor)})
        if not (path := tmp_path / "cached_package/kernels.py").exists():
            path.write_text(KERNEL.format(*usage))
        importlib.invalidate_caches()
        return importlib.import_module("cached_package.kernels").kernel

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PIPEFLOW_CACHE_DIR", str(tmp_path / "cache"))
    yield load
    forget()


def was_cached(kernel):
    return bool(kernel.load().stats.cache_hits)


def test_only_the_first_use_compiles_and_says_so(fresh_kernel, capsys):
    assert not was_cached(fresh_kernel(2))
    assert "compiling kernels" in capsys.readouterr().err
    assert was_cached(fresh_kernel(2))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("usage", "decorator"),
    [
        (DIRECT, "helper"),
        (DIRECT, "numba.njit"),
        (("from cached_package import helpers", "helpers.scale"), "helper"),
        (("import cached_package.helpers", "cached_package.helpers.scale"), "helper"),
    ],
)
def test_editing_a_helper_in_another_file_recompiles(fresh_kernel, usage, decorator):
    assert [fresh_kernel(factor, usage, decorator)(10) for factor in (2, 3)] == [20, 30]


def test_an_edit_between_import_and_first_use_does_not_poison_the_cache(fresh_kernel, tmp_path):
    running = fresh_kernel(2)
    (tmp_path / "cached_package/helpers.py").write_text(HELPER.format("helper", 3))
    assert [running(10), fresh_kernel(3)(10)] == [20, 30]


def test_an_unwritable_cache_costs_only_time(fresh_kernel, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file is in the way, which stops even root")
    assert fresh_kernel(2)(10) == 20
    assert "PIPEFLOW_CACHE_DIR" in capsys.readouterr().err


def test_a_damaged_cache_is_rebuilt(fresh_kernel, tmp_path):
    fresh_kernel(2).load()
    for path in (tmp_path / "cache").rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:20])
    assert [fresh_kernel(2)(10), fresh_kernel(2)(10)] == [20, 20]
    assert was_cached(fresh_kernel(2))
