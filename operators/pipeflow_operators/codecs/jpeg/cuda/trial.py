"""Trying the decoder out on a card before it is relied on: are its pixels libjpeg's, and is it the faster route?"""

import functools
import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pipeflow import types
from pipeflow.custom import Ragged, Window, address, log
from pipeflow.custom.kernels import Chain
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg import libjpeg
from pipeflow_operators.codecs.jpeg.cuda import batch
from pipeflow_operators.codecs.jpeg.cuda.layout import DECODED
from pipeflow_operators.codecs.jpeg.header import BASELINE, HEADER

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_KINDS: list[dict[str, Any]] = [
    {"subsampling": "4:4:4", "quality": 92},  # like ImageNet's files, so this one is timed
    {"subsampling": "4:2:0", "quality": 75},
    {"subsampling": "4:2:2", "quality": 85, "restart_marker_rows": 1},
]
_HEIGHT, _WIDTH = 375, 500
_TOP, _LEFT, _ROWS, _COLUMNS = 53, 72, 263, 351  # about half, as training crops are
_LARGEST_BATCH = 256


@dataclass(frozen=True)
class Trial:
    fault: str | None  # why the decoder must not be used
    gpu_rate: float = 0  # images a second
    thread_rate: float = 0  # of one host thread

    def host_rate(self, device: "Gpu") -> float:
        return self.thread_rate * min(device.threads, device.batch_size)


_trials: dict[tuple[int, int], Trial] = {}


def trial_on(device: "Gpu") -> Trial:
    """Made once in a process for each card and batch size, because a small batch cannot keep a GPU busy."""
    key = device.id, min(device.batch_size, _LARGEST_BATCH)
    if key not in _trials:
        try:
            batch.prepare(device)
            _trials[key] = device.run_alone(functools.partial(_try_out, count=key[1]))
        except Exception as error:  # such as a compiler that does not know this card
            _trials[key] = Trial(f"it fails with {type(error).__name__}: {error}")
        if fault := _trials[key].fault:
            log.warning("JPEGs are not decoded by pipeflow's CUDA decoder on %s: %s", device.name, fault)
    return _trials[key]


def _try_out(queue: Any, count: int) -> Trial:
    files = [_encoded(kind) for kind in _KINDS]
    outcomes, output = _decoder(queue, files)()
    expected = [np.asarray(Image.open(io.BytesIO(file)))[_TOP:, _LEFT:][:_ROWS, :_COLUMNS] for file in files]
    if (outcomes != DECODED).any() or not np.array_equal(queue.download(output.data), np.ravel(expected)):
        return Trial("its pixels differ from libjpeg's")
    gpu_rate = count / _seconds(_decoder(queue, files[:1] * count))
    return Trial(None, gpu_rate, 1 / _seconds(functools.partial(_decode_on_host, files[0])))


def _encoded(options: dict[str, Any]) -> bytes:
    y, x, channel = np.ogrid[:_HEIGHT, :_WIDTH, :3]
    picture = (
        128
        + 110 * np.sin(y / 15 + channel) * np.cos(x / 23)
        + np.random.default_rng(0).normal(0, 9, (_HEIGHT, _WIDTH, 3))
    )
    Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", optimize=True, **options)
    return file.getvalue()


def _decoder(queue: Any, files: list[bytes]) -> Callable[[], tuple[Array, Ragged]]:
    data, count = queue.pinned(np.frombuffer(b"".join(files), np.uint8)), len(files)
    encoded, shapes = (
        Ragged.packed(data, np.array([[len(file)] for file in files])),
        np.tile([_ROWS, _COLUMNS, 3], (count, 1)),
    )
    output, window = (
        Ragged.packed(queue.allocate(count * _ROWS * _COLUMNS * 3), shapes),
        Window(np.tile([_TOP, _LEFT], (count, 1)), shapes[:, :2]),
    )
    return lambda: (batch.Decoding(queue, encoded, np.ones(count, bool), window, output, False).outcomes(), output)


def _decode_on_host(file: bytes) -> None:
    if libjpeg.obstacle():
        Image.open(io.BytesIO(file)).load()
        return
    data, headers = np.frombuffer(file, np.uint8), np.array([(_HEIGHT, _WIDTH, 3, 1, BASELINE, 8, 8)], HEADER)
    files, window = (
        (np.array([address(data)]), np.array([data.size])),
        Window(np.array([[_TOP, _LEFT]]), np.array([[_ROWS, _COLUMNS]])),
    )
    task, size = libjpeg.decoding(files, headers, window, np.array([3]), types.RGB, fast=libjpeg.fast_huffman())
    scratch = np.empty(size, np.uint8)
    Chain([task], np.zeros(1, np.int64)).run(address(scratch))


def _seconds(work: Callable[[], object]) -> float:
    """The best of a few runs. The first also allocates."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
