"""Compiled code stays inside its buffers, whatever a file claims or a chain asks for. qa/TL3_fuzz runs longer."""

import signal

from qa.support.files import start_python
from qa.support.fuzz import fuzz


def test_damaged_files():
    fates = fuzz(1, jpegs=1000, pngs=1000, exifs=300, npys=1000, raws=300)
    assert all(fates[target]["refused"] > 50 for target in ("jpegs", "pngs", "npys", "raws"))
    assert all(fates[target]["fenced"] > 50 for target in ("jpegs", "pngs", "exifs"))


def test_chains():
    assert fuzz(1, chains=120) == {"chains": {"compared": 120}}


def test_a_fence_stops_one_byte_too_many():
    process = start_python("""
        import ctypes, resource
        from qa.support.fences import fenced

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        memory = fenced(100)
        for size in (100, 101):
            ctypes.memset(memory.ctypes.data, 1, size)
            print(size, flush=True)
    """)
    assert process.communicate()[0] == "100\n" and -process.returncode in (signal.SIGSEGV, signal.SIGBUS)
