import errno
import importlib
import sys
from pathlib import Path

import pytest
from numba.core import event

from pipeflow.native import cache
from qa.support.files import run_python, write_tree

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
    return bool(kernel.compiled.stats.cache_hits)


def test_only_the_first_use_compiles_and_says_so(fresh_kernel, caplog):
    assert not was_cached(fresh_kernel(2))
    assert "compiling kernels" in caplog.text
    caplog.clear()
    assert was_cached(fresh_kernel(2))
    assert caplog.text == ""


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


def test_an_unwritable_cache_costs_only_time(fresh_kernel, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file is in the way, which stops even root")
    assert fresh_kernel(2)(10) == 20
    assert "PIPEFLOW_CACHE_DIR" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: b"",
        lambda code: code[: len(code) // 2],
        lambda code: code[:512] + bytes(1024) + code[1536:],
        lambda code: code[:-99] + bytes([code[-99] ^ 1]) + code[-98:],
    ],
)
def test_a_damaged_cache_is_rebuilt(fresh_kernel, tmp_path, damage):
    fresh_kernel(2).load()
    (path,) = (tmp_path / "cache").rglob("code")
    path.write_bytes(damage(path.read_bytes()))
    kernel = fresh_kernel(2)
    assert kernel(10) == 20 and not was_cached(kernel)
    assert was_cached(fresh_kernel(2))


def test_another_kernels_file_is_not_taken(fresh_kernel, tmp_path):
    for factor in (2, 3):
        fresh_kernel(factor).load()
    first, second = (tmp_path / "cache").rglob("code")
    first.write_bytes(second.read_bytes())
    assert [fresh_kernel(factor)(10) for factor in (2, 3)] == [20, 30]


def test_a_cache_that_can_only_be_read_serves(fresh_kernel, monkeypatch):
    fresh_kernel(2).load()
    monkeypatch.setattr(cache.Entry, "is_writable", lambda entry: False)
    assert was_cached(fresh_kernel(2))


RECURSION = """
import numba

@numba.njit
def even(n):
    return True if n == 0 else odd(n - 1)

@numba.njit
def odd(n):
    return False if n == 0 else even(n - 1)
"""


def test_mutual_recursion_is_not_cached_as_it_would_crash_the_next_run(fresh_kernel, tmp_path):
    kernel = fresh_kernel(2, (RECURSION, "even"))
    assert [kernel(4), kernel(5)] == [True, False]
    assert not list(tmp_path.rglob("code"))


CLOSURES = """
from numba import types
from pipeflow.native.jit import compiled

def times(factor):
    return compiled(types.int64)(lambda x: x * factor)
"""


def no_space(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_disk_too_full_for_a_folder_never_mixes_kernels_up(fresh_kernel, tmp_path, monkeypatch, caplog):
    write_tree(tmp_path, {"cached_package/closures.py": CLOSURES})
    fresh_kernel(2)
    times = importlib.import_module("cached_package.closures").times
    monkeypatch.setattr(Path, "mkdir", no_space)
    assert [times(2)(10), times(3)(10)] == [20, 30]
    assert not list(tmp_path.rglob("code")) and "PIPEFLOW_CACHE_DIR" in caplog.text


def test_a_disk_too_full_for_a_file_costs_one_compilation_and_says_so(fresh_kernel, monkeypatch, caplog):
    with monkeypatch.context() as patch, event.install_recorder("numba:compile") as recorder:
        kernel = fresh_kernel(2)
        patch.setattr(Path, "write_bytes", no_space)
        assert kernel(10) == 20
    assert [e.data["dispatcher"].__name__ for _, e in recorder.buffer if e.is_start].count("kernel") == 1
    assert "PIPEFLOW_CACHE_DIR" in caplog.text
    assert [was_cached(fresh_kernel(2)) for _ in range(2)] == [False, True]


def test_machines_with_different_processors_share_no_cache_file(fresh_kernel, tmp_path, monkeypatch):
    fresh_kernel(2).load()
    monkeypatch.setattr(cache.llvm, "get_host_cpu_name", lambda: "another")
    fresh_kernel(2).load()
    assert len(list((tmp_path / "cache").rglob("code"))) == 2


def test_kernels_for_a_named_processor_serve_on_any_machine(monkeypatch):
    monkeypatch.setattr(cache.numba.config, "CPU_NAME", "x86-64-v3")
    monkeypatch.setattr(cache.numba.config, "CPU_FEATURES", "")
    assert cache.processor()[1:] == ("x86-64-v3", "")


def test_eight_ranks_compile_at_once_and_leave_a_sound_cache(tmp_path):
    write_tree(tmp_path, {"closures.py": CLOSURES})
    code = """
        import multiprocessing
        from closures import times

        def rank(number):
            barrier.wait()
            factors = [(number // 2 + n) % 4 for n in range(4)]
            assert [times(factor)(10) for factor in factors] == [10 * factor for factor in factors]

        times(9).load()  # so that the ranks need not each start Numba
        context = multiprocessing.get_context("fork")
        barrier, ranks = context.Barrier(8), [context.Process(target=rank, args=[n]) for n in range(8)]
        for process in ranks:
            process.start()
        assert [process.join() or process.exitcode for process in ranks] == [0] * 8
        print([(kernel(10), len(kernel.compiled.stats.cache_hits)) for kernel in map(times, range(4))])
    """
    output, _ = run_python(code, path=[tmp_path], PIPEFLOW_CACHE_DIR=tmp_path / "cache")
    assert output == "[(0, 1), (10, 1), (20, 1), (30, 1)]\n"
    assert sorted(path.name for path in (tmp_path / "cache").glob("*/*/*")) == ["code"] * 5 + ["lock"] * 5


TOGETHER = """
import atexit, os, signal
from closures import times
from pipeflow.native import jit

parent, make = os.getpid(), jit.Kernel._make
readable, writable = os.pipe()

def watched(kernel, code):
    if os.getpid() != parent:
        os.write(writable, b"x")
        {child}
    elif code is None:
        os.read(readable, 1), os.write(writable, b"x")  # so that the child has a turn however slowly it starts
    make(kernel, code)

jit.Kernel._make = watched
atexit.register(print, "exit")
kernels = [times(factor) for factor in range(4)]
with jit.compiling_together(2):
    for kernel in kernels:
        kernel.load()
    print(kernels[0](10))
print([kernel(10) for kernel in kernels], any(kernel.compiled.stats.cache_hits for kernel in kernels))
try:
    os.wait()
except ChildProcessError:
    print("no child is left")
"""


@pytest.mark.parametrize(("child", "helped"), [("pass", True), ("os.kill(os.getpid(), signal.SIGKILL)", False)])
def test_kernels_are_compiled_side_by_side_and_a_helper_may_die(tmp_path, child, helped):
    write_tree(tmp_path, {"closures.py": CLOSURES})
    output, _ = run_python(TOGETHER.format(child=child), path=[tmp_path], PIPEFLOW_CACHE_DIR=tmp_path / "cache")
    assert output == f"0\n[0, 10, 20, 30] {helped}\nno child is left\nexit\n"


def test_float16_is_exact_on_a_processor_without_instructions_for_it(tmp_path):
    code = """
        import numpy as np
        from pipeflow.native.intrinsics import from_half, to_half
        from pipeflow.native.jit import array_of, compiled

        def converted(values, convert, dtype):
            @compiled(array_of(values.dtype), array_of(dtype, writable=True))
            def kernel(source, target):
                for n in range(len(source)):
                    target[n] = convert(source[n])

            kernel(values, target := np.empty(len(values), dtype))
            return target

        def check(got, expected):
            assert ((got.view(f"u{got.itemsize}") == expected.view(f"u{got.itemsize}")) | np.isnan(expected)).all()
            assert (np.isnan(got) == np.isnan(expected)).all()

        halves = np.arange(1 << 16, dtype=np.uint16)
        check(converted(halves, from_half, np.float32), halves.view(np.float16).astype(np.float32))
        ties = np.arange(1 << 20, dtype=np.uint32) << 12
        floats = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
        with np.errstate(all="ignore"):
            check(converted(floats, to_half, np.uint16).view(np.float16), floats.astype(np.float16))
    """
    run_python(code, NUMBA_CPU_NAME="generic", PIPEFLOW_CACHE_DIR=tmp_path)


def test_a_child_forked_while_a_thread_compiles_can_compile(tmp_path):
    write_tree(tmp_path, {"closures.py": CLOSURES})
    code = """
        import os, signal, threading, time
        from numba.core.compiler_lock import global_compiler_lock
        from closures import times

        def compiling():
            with global_compiler_lock:
                begun.set()
                time.sleep(0.5)

        begun = threading.Event()
        threading.Thread(target=compiling).start()
        begun.wait()
        if not os.fork():
            signal.alarm(60)
            os._exit(times(2)(10))
        print(os.waitstatus_to_exitcode(os.wait()[1]), times(3)(10))
    """
    assert run_python(code, path=[tmp_path], PIPEFLOW_CACHE_DIR=tmp_path / "cache")[0] == "20 30\n"
