"""Running the image kernels on memory that ends at a forbidden page.

Numba's bounds checks trust the lengths that a kernel gives its arrays, and see nothing of `memcpy`, zlib and libjpeg.
"""

import ctypes
import mmap

import numpy as np

from pipeflow import types
from pipeflow.core.ragged import address
from pipeflow.families.image.base import Window
from pipeflow.native.tasks import Chain, Task
from pipeflow_operators.codecs import png
from pipeflow_operators.codecs.jpeg import header, libjpeg
from pipeflow_operators.decoders import decode

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(size):
    """Bytes of which the one after the last kills the process when it is touched."""
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert _mprotect(address(memory) + end, mmap.PAGESIZE, 0) == 0
    return memory[end - size : end]


def decode_fenced(rng, content, max_pixels):
    """Read a file's header and decode a random window. Returns whether a compiled decoder took the file."""
    (data := fenced(len(content)))[:] = np.frombuffer(content, np.uint8)
    file = np.zeros(1, header.FILE)
    file["data"], file["size"] = address(data), len(data)
    _run(Task(header.read_header, file), 0)
    headers, files = file["header"], (file["data"], file["size"])
    (coding,), (channels,) = headers["coding"], headers["channels"]
    if coding == header.OTHER or headers["height"].item() * headers["width"].item() > max_pixels:
        return False
    reduction = np.array([rng.choice([1, 2, 4, 8]) if coding > 0 else 1])
    headers = decode._reduced(headers, reduction)
    edges = np.array([sorted(rng.sample(range(headers[side].item() + 1), 2)) for side in ("height", "width")])
    region, wanted = Window(edges[None, :, 0], np.diff(edges).T), np.array([rng.choice([3, channels])])
    if coding > 0:
        window, fast = decode._widened(region, headers, axes=(1,)), libjpeg.fast_huffman()
        _run(*libjpeg.decoding(files, headers, window, wanted, types.RGB, reduction=reduction, fast=fast))
    else:
        assert png.available()
        _run(*png.decoding(files, headers, region, wanted, 0, bgr=wanted[0] == 3 and rng.random() < 0.5, indices=False))
    return True


def _run(task, size):
    scratch = fenced(-(-size // 16) * 16 if task.kernel is libjpeg._decode else size)  # its state must be aligned
    Chain([task], np.zeros(1, np.int64)).run(address(scratch))
