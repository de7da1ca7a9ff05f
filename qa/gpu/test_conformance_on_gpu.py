"""The GPU against the CPU, and nvJPEG against libjpeg."""

import pytest

from qa.support import expressions
from qa.support.conformance import assert_same
from qa.support.gpu_checks import *  # noqa: F403


@pytest.mark.parametrize("name", expressions.GRAPHS)
def test_expressions_agree_with_the_cpu(name):
    ours, theirs = (expressions.run(expressions.GRAPHS[name], expressions.IMAGES, on) for on in ("gpu", "cpu"))
    assert_same(ours, theirs, tolerance=1e-5 * (ours[0].dtype.kind == "f"))
