"""The values that the idioms state, and the recorded signatures, are DALI's."""

import contextvars
import json

import numpy as np
import pytest

from qa.support import dali_signatures
from qa.support.dali_idioms import IDIOMS, Library

pytest.importorskip("nvidia.dali")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("library", ["nvidia.dali", "pipeflow"])
@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name, library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    idiom, expected = IDIOMS[name]
    assert contextvars.Context().run(idiom, Library(library)) == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("algorithm", ["bilinear_ocv", "edgeaware_ocv", "gray_ocv"])
def test_debayer(algorithm, dtype):
    clip = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 8, 10), dtype)

    def colours(lib):
        frames, tiles = lib.types.Constant(clip, layout="FHW"), map(list, np.ndindex(2, 2))
        return lib.first(lambda: tuple(lib.fn.debayer(frames, blue_position=at, algorithm=algorithm) for at in tiles))

    theirs, ours = (np.array(colours(Library(name))) for name in ("nvidia.dali", "pipeflow"))
    assert abs(ours - theirs).max() <= (algorithm == "gray_ocv") * np.dtype(dtype).itemsize ** 2


def test_the_recorded_signatures_are_current():
    assert json.loads(dali_signatures.RECORDED.read_text()) == dali_signatures.read_from_dali()
