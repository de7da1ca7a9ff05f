"""Other systems, launchers, terminals and image builds, and the suite's own rule on skips."""

import os
import shutil

import pytest

from pipeflow import DatasetError, GraphError, distributed, fn, pipeline_def
from pipeflow.errors import DataWarning
from qa.support import ROOT
from qa.support.files import run_python, start_python, write_tree

OTHER_SYSTEM = """
import mmap, os, sys, time
import numba, numpy, platformdirs, tqdm, PIL.Image  # these have their own branches for each system
sys.platform = {platform!r}
for module, names in {missing}:
    for name in names.split():
        delattr(module, name)
"""


def test_on_windows_the_import_says_what_to_do():
    missing = '[(os, "fork register_at_fork pread O_CLOEXEC"), (time, "CLOCK_MONOTONIC"), (mmap, "MAP_PRIVATE")]'
    code = OTHER_SYSTEM.format(platform="win32", missing=missing)
    errors = start_python(f"{code}\nsys.modules.update(fcntl=None, resource=None)\nimport pipeflow").communicate()[1]
    assert errors.splitlines()[-1].startswith("ImportError: pipeflow does not run on Windows itself")


def test_a_pipeline_runs_without_the_calls_that_only_linux_has():
    missing = '[(os, "sched_getaffinity memfd_create posix_fadvise O_DIRECT"), (mmap, "MADV_HUGEPAGE")]'
    code = OTHER_SYSTEM.format(platform="darwin", missing=missing)
    use = "from qa.support.engine import numbers\nprint(numbers(4, threads=None).run()[0].as_array().ravel())"
    assert run_python(f"{code}\n{use}")[0] == "[0 1 2 3]\n"


@pytest.mark.parametrize(("selected", "device"), [("4", 4), ("", 1)])
def test_paddles_launcher_selects_the_gpu(monkeypatch, selected, device):
    variables = {"PADDLE_TRAINER_ID": "1", "PADDLE_TRAINERS_NUM": "2", "PADDLE_LOCAL_RANK": "1"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables | {"FLAGS_selected_gpus": selected})
        assert distributed.world().device_id == device


def test_names_cannot_steer_the_terminal(tmp_path):
    write_tree(tmp_path, {"\x1b[31m\nFAKE.npy": b"junk" * 99})
    with pytest.raises(DatasetError) as raised:
        pipeline_def(lambda: fn.readers.numpy(file_root=tmp_path), batch_size=1)().build()
    assert r"\x1b[31m\nFAKE.npy" in str(raised.value)
    assert str(DataWarning("é\x1b\n")) == str(GraphError("é\x1b\n")) == r"é\x1b\n"


@pytest.mark.slow
def test_a_warmed_cache_leaves_nothing_to_compile_even_in_another_place(tmp_path):
    script = "from pipeflow import fn, pipeline_def\ndraws = pipeline_def(lambda: fn.random.uniform(), batch_size=2)"
    write_tree(tmp_path, {"train.py": script})
    portable = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    warm = f"from pipeflow.cli import main; raise SystemExit(main(['warm', '{tmp_path}/train.py:draws']))"
    output, notices = run_python(warm, PIPEFLOW_CACHE_DIR=tmp_path / "built", **portable)
    assert "x86-64-v2" in output and "compiling" in notices
    moved = (tmp_path / "built").rename(tmp_path / "moved")
    assert run_python(f"{script}\ndraws().run()", PIPEFLOW_CACHE_DIR=moved, **portable)[1] == ""


def test_a_skip_that_nobody_would_see_is_a_failure(tmp_path):
    tests = {
        "test_a.py": "import pytest\ndef test_a(): pytest.skip('why not')\ndef test_b(): pytest.skip('there is a GPU')",
        "test_b.py": "import pytest\npytest.importorskip('no_such_library')",
    }
    write_tree(tmp_path, tests)
    shutil.copy(ROOT / "qa/conftest.py", tmp_path)
    code = f"import pytest; pytest.main(['-q', '--continue-on-collection-errors', '{tmp_path}'])"
    assert "1 failed, 1 skipped, 1 error" in run_python(code, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)[0]
