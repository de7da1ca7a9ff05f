"""Users can silence and redirect what the library says."""

import io
import logging
import sys
import threading

import pytest

from pipeflow.core import notices
from pipeflow.custom import log, progress
from pipeflow_operators.storage import Storage, disk, file_indexes
from qa.support.files import run_python

SAID = ["is not writable", "indexing", "unpacking", "100%"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(params=[Terminal, io.StringIO])
def work(request, tmp_path, monkeypatch):
    """Does work that has something to say, and gives what reached the standard streams."""
    monkeypatch.setattr(notices, "QUIET_SECONDS", 0)
    monkeypatch.setattr(disk, "cache_root", lambda: tmp_path / "file")
    monkeypatch.setattr(log, "propagate", False)  # pytest has handlers on the root logger
    ours = log.handlers[:1]
    (tmp_path / "file").write_text("content")

    def run(*handlers):
        with monkeypatch.context() as patch:
            patch.setattr(log, "handlers", [*ours, *handlers])
            patch.setattr(sys, "stderr", screen := request.param())
            patch.setattr(sys, "stdout", screen)
            file_indexes(Storage(), "test", [str(tmp_path / "file")], lambda path: {})
            Storage().copy(str(tmp_path / "file"), "unpacking", iter)
        return screen.getvalue()

    yield run
    log.setLevel(logging.INFO)


def test_notices_are_shown(work):
    shown = work()
    assert all(words in shown for words in SAID)


def test_notices_can_be_silenced(work):
    log.setLevel(logging.ERROR)
    assert work() == ""


def test_notices_can_be_redirected(work):
    assert work(logging.StreamHandler(file := io.StringIO())) == ""
    assert all(words in file.getvalue() for words in SAID)


def test_a_pause_without_steps_is_explained_while_it_lasts(monkeypatch):
    said, heard = [], threading.Event()
    monkeypatch.setattr(notices, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(log, "filters", [lambda record: said.append(record.getMessage()) or heard.set()])
    with progress("thinking"):
        assert heard.wait(60)
    assert said == ["thinking"]


def test_progress_leaves_the_process_as_it_was():
    code = """
        import multiprocessing, threading
        from pipeflow.custom import progress
        with progress("work", 1) as bar:
            bar.update()
        print(multiprocessing.get_start_method(allow_none=True), threading.active_count())
    """
    assert run_python(code)[0].split() == ["None", "1"]
