"""From a file's scan to a plain stream of bits, without stuffed zeros and restart markers: count, sum, then copy."""

from typing import Any

import numpy as np

from pipeflow.custom import Row, helper
from pipeflow.custom.kernels import array_at, gpu_kernel
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg.cuda.layout import (
    CHUNK_BYTES,
    DAMAGED,
    DECODED,
    JOB,
    arrays_of,
    i32,
    u32,
)

_FIRST_RESTART = 0xD0
_DATA, _FILLER, _RESTART, _END = range(4)


@gpu_kernel(JOB, block=(1, 64))
def count_bytes(image: int, unused: int, n: int, jobs: Array) -> None:
    job = jobs[u32(image)]
    if n >= job.pieces.count:
        return
    data, data_bytes, restarts, kind = arrays_of(job).file, i32(0), i32(0), _DATA
    at, end = _bounds(job, n)
    while at < end and kind != _END:
        kind = _kind(data, at)
        at, data_bytes, restarts = i32(at + 1), i32(data_bytes + (kind == _DATA)), i32(restarts + (kind == _RESTART))
    piece = arrays_of(job).pieces[u32(n)]
    piece.data_bytes, piece.restarts, piece.is_last = data_bytes, restarts, kind == _END


@gpu_kernel(JOB, block=(1, 32))
def sum_bytes(image: int, unused: int, thread: int, jobs: Array) -> None:
    if thread:
        return
    job = jobs[u32(image)]
    pieces, boundaries, data_bytes, restarts = arrays_of(job).pieces, arrays_of(job).boundaries, i32(0), i32(0)
    for n in range(len(pieces)):
        piece = pieces[u32(n)]
        piece.data_bytes, data_bytes = data_bytes, i32(data_bytes + piece.data_bytes)
        piece.restarts, restarts = restarts, i32(restarts + piece.restarts)
        if piece.is_last:
            job.pieces.count = n + 1  # what follows, such as a second image, is not ours
            break
    if restarts < len(boundaries) - 1:
        job.outcome = DAMAGED
    elif restarts < len(boundaries):  # or else a needless last marker ends the last interval
        boundaries[u32(restarts)] = 8 * data_bytes


@gpu_kernel(JOB, block=(1, 64))
def copy_bytes(image: int, unused: int, n: int, jobs: Array) -> None:
    job = jobs[u32(image)]
    if n >= job.pieces.count or job.outcome != DECODED:
        return
    data, boundaries, piece = arrays_of(job).file, arrays_of(job).boundaries, arrays_of(job).pieces[u32(n)]
    stream = array_at(job.memory + job.stream.start, 4 * job.stream.count, np.uint8)
    arrays_of(job).chunks[u32(n)].rounds = 0  # no image has more chunks than pieces
    to, restarts, kind = piece.data_bytes, piece.restarts, _DATA
    at, end = _bounds(job, n)
    while at < end and kind != _END:
        kind = _kind(data, at)
        if kind == _DATA:
            stream[u32(to ^ 3)], to = data[u32(at)], i32(to + 1)  # so that an aligned word has its first bit on top
        elif kind == _RESTART and restarts < len(boundaries):
            if data[u32(at)] != _FIRST_RESTART + (restarts & 7):
                job.outcome = DAMAGED
            boundaries[u32(restarts)], restarts = 8 * to, i32(restarts + 1)
        at = i32(at + 1)


@helper
def _bounds(job: Row, n: int) -> tuple[Any, Any]:
    """The file's last byte is left out. It cannot be data, and `_kind` looks one ahead."""
    start = job.scan + n * CHUNK_BYTES
    return i32(start), i32(min(start + CHUNK_BYTES, job.file_size - 1))


@helper
def _kind(data: Array, at: int) -> int:
    """0xFF is data only before a zero. Otherwise it starts a marker, or pads before one."""
    byte = data[u32(at)]
    if byte == 0xFF:
        return _DATA if data[u32(at + 1)] == 0 else _FILLER
    if data[u32(at - 1)] != 0xFF:
        return _DATA
    return _FILLER if byte == 0 else _RESTART if byte & 0xF8 == _FIRST_RESTART else _END
