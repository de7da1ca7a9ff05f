"""Building the nvJPEG double, and putting an emulated device behind pipeflow."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import pipeflow.cuda
from pipeflow.runtime.executor import Executor
from pipeflow_operators.codecs.jpeg import nvjpeg, nvjpeg_abi
from pipeflow_operators.codecs.jpeg.cuda import trial

EXACT_BUT_SLOW = trial.Trial(None, gpu_rate=1, thread_rate=1000)

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_ENQUEUE = ctypes.CFUNCTYPE(None, ctypes.c_int64, _WORK, ctypes.c_void_p)
_SETTINGS = {"status": 0, "batch_status": 0, "has_engine": 1, "misuses": 0, "single_images": 0, "batched_images": 0}


def include_flags():
    """For the headers in NVIDIA's wheels."""
    return [f"-I{path}" for path in sorted(Path(sysconfig.get_path("purelib"), "nvidia").glob("*/include"))]


@functools.cache
def _has_c_tools():
    probe = {"input": b"#include <cstdio>\n#include <jpeglib.h>\n", "capture_output": True}
    return shutil.which("c++") and not subprocess.run(["c++", "-fsyntax-only", "-x", "c++", "-"], **probe).returncode


def require_c_tools():
    """CI counts this skip as a failure."""
    if not _has_c_tools():
        pytest.skip("needs a C++ compiler and libjpeg-turbo's headers (Debian: g++ libjpeg-dev)")


@functools.cache
def _build():
    require_c_tools()
    directory = tempfile.TemporaryDirectory()
    source, target = Path(__file__).with_name("nvjpeg_double.c"), f"{directory.name}/double.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-Werror", *include_flags(), source, "-ljpeg", "-o", target], check=True)
    with mock.patch.dict(os.environ, {nvjpeg_abi.PATH_VARIABLE: target}):
        nvjpeg_abi.load.cache_clear()
        return nvjpeg_abi.load(), directory


class Double:
    """The double's settings and counters, as attributes."""

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(_build()[0], f"double_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(_build()[0], f"double_{name}").value = value


@contextlib.contextmanager
def _ending_pipelines():
    """The double is one for the process, so a thread that is still prefetching would count towards the next test."""
    executors, start = [], Executor.__init__

    def noting_start(executor, *arguments):
        start(executor, *arguments)
        executors.append(executor)

    with mock.patch.object(Executor, "__init__", noting_start):
        yield
    for executor in executors:
        executor.close()
        for thread in (*executor._lanes.threads, *executor._workers.threads):
            thread.join()


@contextlib.contextmanager
def emulating(device, verdict=EXACT_BUT_SLOW):
    """Pipelines built inside use `device` and the double, through the production executor, and end with it.

    `verdict` stands for the JPEG decoder's self-test, whose timing means nothing here. With None, that really runs.
    """
    double = device.nvjpeg = Double()
    for name, value in _SETTINGS.items():
        setattr(double, name, value)
    enqueue = _ENQUEUE(lambda stream, run, work: device.enqueue(stream, lambda: run(work)))
    ctypes.c_void_p.in_dll(_build()[0], "double_enqueue").value = ctypes.cast(enqueue, ctypes.c_void_p).value
    with (
        mock.patch.object(pipeflow.cuda, "obstacle", lambda: None),
        mock.patch.object(pipeflow.cuda, "open_device", lambda device_id: device),
        mock.patch.dict(nvjpeg._engines, clear=True),
        mock.patch.dict(trial._trials, clear=True),
        mock.patch.object(trial, "trial_on", (lambda device: verdict) if verdict else trial.trial_on),
        _ending_pipelines(),
    ):
        yield device
    assert not device.faults, device.faults
    assert not double.misuses, "nvJPEG was called out of order or with a bad window"
