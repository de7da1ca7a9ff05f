"""The CPU resamples four rows, four columns and four channels at a time. These sizes leave every remainder."""

import itertools
from functools import partial

import numpy as np
import pytest

from pipeflow import fn, types
from pipeflow.core.ragged import address
from pipeflow.families.image import cpu
from pipeflow.native.tasks import Chain
from qa.support import reference
from qa.support.imaging import run_array


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 9])
def test_every_remainder_follows_the_formula_within_its_scratch_memory(monkeypatch, channels):
    image, render = np.random.default_rng(channels).integers(0, 256, (9, 14, channels), np.uint8), cpu.render

    def render_on_leftovers(*arguments):
        """The workers then find nothing to do, so the output is that of this run."""
        task, size = render(*arguments)
        scratch = np.full(size + 4096, 0xFF, np.uint8)  # as floats, NaNs
        Chain([task], np.zeros(1, np.int64)).run(address(scratch))
        assert (scratch[size:] == 0xFF).all()
        task.table["image"]["channels"] = 0
        return task, size

    monkeypatch.setattr(cpu, "render", render_on_leftovers)
    for size in itertools.product((1, 6, 7, 8), (1, 2, 3, 4, 5, 14, 31)):
        ours = run_array(image, partial(fn.resize, size=size, dtype=types.FLOAT))
        np.testing.assert_allclose(ours, reference.resize(image, size), rtol=0, atol=2e-3)
