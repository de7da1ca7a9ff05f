import pytest

from qa.support.examples import run


@pytest.mark.slow
def test_mixed_captions():
    printed = run("mixed_captions.py")
    assert "each came exactly once: True" in printed and "100% of the captions" in printed
