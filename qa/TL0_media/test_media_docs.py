"""The code in the pages on audio and video runs, and gives what they say."""

import re

import pytest

from qa.support import ROOT
from qa.support.conformance import example_data


@pytest.fixture
def run_page(monkeypatch):
    def run(page):
        names = {}
        monkeypatch.chdir(example_data())
        exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)), names)
        return names

    return run


def test_audio(run_page):
    batch = run_page("audio.md")["batch"]
    assert batch["mel"].shape == (3, 80, max(batch["frames"])) and min(batch["frames"]) < max(batch["frames"])
    for mel, frames, text in zip(batch["mel"], batch["frames"], batch["text"], strict=True):
        assert (mel[:, frames:] == -80).all() and -80 < mel.max() <= 0 and bytes(text).startswith(b"number")


def test_video(run_page, capsys):
    run_page("video.md")
    assert capsys.readouterr().out.splitlines() == ["(4, 3, 3, 112, 112) (4, 1)"] * 3 + ["(2, 3, 3, 112, 112) (2, 1)"]
