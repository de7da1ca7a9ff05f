"""Where the cache directory is, and how processes share it."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import pytest

from pipeflow.custom import cache_root
from pipeflow_operators.storage import disk
from pipeflow_operators.storage.copies import Copies
from pipeflow_operators.storage.sample_cache import KeptSamples
from qa.support.files import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own places")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "/home/a/.cache/pipeflow"),
        ({"XDG_CACHE_HOME": ""}, "/home/a/.cache/pipeflow"),
        ({"XDG_CACHE_HOME": "/fast"}, "/fast/pipeflow"),
        ({"XDG_CACHE_HOME": "/fast", "PIPEFLOW_CACHE_DIR": ""}, "/fast/pipeflow"),
        ({"XDG_CACHE_HOME": "/fast", "PIPEFLOW_CACHE_DIR": "mine"}, "mine"),
    ],
)
def test_the_location(variables, expected, monkeypatch):
    for name in ("XDG_CACHE_HOME", "PIPEFLOW_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "/home/a", **variables}.items():
        monkeypatch.setenv(name, value)
    assert cache_root() == Path(expected)


def test_one_maker_at_a_time(tmp_path):
    with disk.making(tmp_path / "a") as first:
        for _ in range(2):
            with disk.making(tmp_path / "a", wait=False) as second:
                assert first and not second
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # of other tests' garbage
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(code, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with disk.making(tmp_path / "a") as first, disk.making(tmp_path / "a", wait=False) as second:
        assert first and second
    (samples := KeptSamples(tmp_path, 1 << 20)).put("abc", disk.digest(1), b"sample")
    assert samples.get("abc").data == b"sample"
    copy = (user := Copies(15)).obtain("a", "1", lambda: [bytes(10)])
    with pytest.raises(OSError, match="in use"):
        Copies(15).obtain("b", "1", lambda: [bytes(10)])
    assert user.obtain("a", "1", list) == copy and copy.read_bytes() == bytes(10)


def test_a_lock_file_that_cannot_be_made_stops_nobody(tmp_path):
    (tmp_path / "file").touch()
    with disk.making(tmp_path / "file" / "a", wait=False) as granted:
        assert granted


def test_a_forked_child_neither_ends_nor_prolongs_its_parents_locks(tmp_path):
    code = f"""
        import os, sys, pathlib, pytest
        from pipeflow_operators.storage import disk
        from pipeflow_operators.storage.copies import Copies
        disk.cache_root = lambda: pathlib.Path("{tmp_path}")
        (user := Copies(15)).obtain("a", "1", lambda: [bytes(10)])
        wait, go = os.pipe()
        with disk.locked(lock := pathlib.Path("{tmp_path}/lock")):
            child = os.fork()
            if child == 0:
                os.close(go)
                os.read(wait, 1)
                del user
                sys.exit()
        with disk.locked(lock, wait=False) as granted:
            os.close(go)
            assert granted and os.waitpid(child, 0)[1] == 0
            with disk.locked(lock, wait=False) as again:
                assert not again
        with pytest.raises(OSError, match="in use"):
            Copies(15).obtain("b", "1", lambda: [bytes(10)])
        del user
        print(Copies(15).obtain("b", "1", lambda: [bytes(10)]).stat().st_size)
    """
    assert run_python(code)[0] == "10\n"
