"""A release that removes a private name which we use costs speed, says so once, and gives the same results."""

import functools
import io
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest

from pipeflow import fn, pipeline_def, types
from pipeflow.custom import record
from pipeflow.external import decorator
from pipeflow.native import cache, private
from pipeflow_operators.codecs.audio import sndfile
from qa.support.files import run_python, write_tree

KERNELS = """
import numpy as np
from pipeflow.native.jit import array_of, compiled, record
from pipeflow.native.rgb import as_rgb

ROW = record(channels=np.int64, value=np.int64)

def times(factor):
    return compiled(array_of(ROW))(lambda rows: as_rgb(rows[0]).channels * as_rgb(rows[0]).value * factor)
"""


@pytest.mark.parametrize(
    ("owner", "name", "notice"),
    [
        ("core.compiler.CompileResult", "_rebuild", "compiled anew"),
        ("core.codegen.CPUCodeLibrary", "_optimize_functions", "compiled anew"),
        ("core.compiler_lock", "global_compiler_lock", "compiled anew"),
        ("extending.models", "RecordModel", "RGB images are slower"),
    ],
)
def test_kernels_run_without_a_private_name_of_numba(tmp_path, owner, name, notice):
    write_tree(tmp_path, {"closures.py": KERNELS})
    code = f"""
        import numba.extending, numpy as np
        removed = numba.{owner}.{name}
        for holder in getattr(numba.{owner}, "__mro__", [numba.{owner}]):
            if "{name}" in vars(holder):
                delattr(holder, "{name}")
        from closures import ROW, times
        numba.{owner}.{name} = removed  # this release itself still needs it
        print([times(factor)(np.array([(3, 10)], ROW)) for factor in (2, 3)])
    """
    output, notices = run_python(code, path=[tmp_path], PIPEFLOW_CACHE_DIR=tmp_path / "cache")
    assert output == "[60, 90]\n" and notices.count(notice) == 1


def test_with_this_numba_the_channels_are_a_constant():
    from pipeflow.native.rgb import as_rgb

    rows = np.array([(7, 10)], record(channels=np.int64, value=np.int64))
    assert numba.njit(lambda rows: (as_rgb(rows[0]).channels, as_rgb(rows[0]).value))(rows) == (3, 10)
    assert private.obstacle is None


def test_a_numba_function_that_cannot_be_inspected_keeps_the_gil(monkeypatch, caplog):
    function = numba.njit(lambda x: x + 1)
    assert decorator._without_gil(function).targetoptions["nogil"]
    cache.announce_fallback.cache_clear()
    monkeypatch.setattr(type(function), "_can_compile", property(lambda self: self.removed), raising=False)
    assert decorator._without_gil(function) is decorator._without_gil(function) is function
    assert caplog.text.count("nogil=True") == 1


def test_the_gpu_compiler_starts_without_a_private_name_of_numba_cuda(monkeypatch, caplog):
    pytest.importorskip("numba_cuda")
    from pipeflow.cuda import compiler
    from pipeflow.runtime.copy_kernels import on_gpu

    with compiler.compiling(on_gpu(1), (8, 0)) as (cuda, _, expected):
        monkeypatch.setattr(cuda, "dispatcher", SimpleNamespace())
    cache.announce_fallback.cache_clear()
    with compiler.compiling(on_gpu(1), (8, 0)) as (_, _, signature):
        assert signature == expected
    assert caplog.text.count("device 0") == 1


@pytest.mark.parametrize(("kept", "kind"), [("_ffi", "WAV"), ("_snd", "FLAC")])
def test_audio_is_decoded_without_a_private_name_of_soundfile(monkeypatch, caplog, kept, kind):
    soundfile, _ = pytest.importorskip("soundfile"), pytest.importorskip("av")
    samples, file = (np.arange(4000) * 37 % 20_000 - 10_000).astype(np.int16), io.BytesIO()
    soundfile.write(file, samples, 8000, format=kind)
    monkeypatch.setitem(sys.modules, "soundfile", SimpleNamespace(**{kept: getattr(soundfile, kept)}))
    monkeypatch.setattr(sndfile, "available", functools.cache(sndfile.available.__wrapped__))

    @pipeline_def(batch_size=2)
    def define():
        encoded = types.Constant(np.frombuffer(file.getvalue(), np.uint8))
        return fn.decoders.audio(encoded, dtype=types.INT16, downmix=True)

    audio, rates = define().run()
    np.testing.assert_array_equal(audio.at(1), samples)
    assert rates.at(1) == 8000 and caplog.text.count("FFmpeg decodes all audio") == 1
