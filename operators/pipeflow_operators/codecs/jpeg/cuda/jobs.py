"""The host's part: from a file's header to its job. It accepts only headers that libjpeg takes without a murmur."""

from typing import Any

import numba
import numpy as np

from pipeflow.custom import Row, helper, record
from pipeflow.custom.kernels import array_at, array_of, compiled
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg.cuda.layout import (
    CHUNK,
    CHUNK_BYTES,
    DECODED,
    JOB,
    LONG_CODES_START,
    PIECE,
    SHORT_CODE_BITS,
    TABLE_ENTRIES,
    UNSUPPORTED,
    pattern_byte,
)

MOST_MEMORY = 1 << 30  # for the images that are decoded together
LONGEST_SCAN = 16 << 20  # two kernels go through an image's chunks one by one
_LONGEST_SIDE = 65_500  # libjpeg's limit
_USUAL_TURNS, _MOST_TURNS = 8, 1024  # pixels for each thread, in an image of the mean size and in the largest
_PIECE_BYTES, _CHUNK_BYTES = PIECE.itemsize, CHUNK.itemsize

_BASELINE, _EXTENDED, _HUFFMAN, _SCAN, _QUANTISERS, _RESTARTS = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_APP0, _APP14, _APP15, _COMMENT = 0xE0, 0xEE, 0xEF, 0xFE
_JFIF, _ADOBE, _RGB = (int.from_bytes(text) for text in (b"JFIF\0", b"Adobe", b"RGB"))
# What the segments before the scan have defined. Tables and the frame are places in the file, or 0.
SEGMENTS = record(
    frame=np.int64,
    quantisers=(np.int64, 4),
    codes=(np.int64, 8),
    restart_interval=np.int64,
    has_jfif=np.int64,
    adobe_transform=np.int64,
)


@compiled(array_of(JOB, writable=True), array_of(SEGMENTS, writable=True), *[array_of(np.int64, 2)] * 2, nogil=True)
def complete(jobs: Array, segments: Array, starts: Array, shapes: Array) -> None:
    """Fill in the jobs, whose `file` is still on the host, or give them up. `segments` are zeros to work in."""
    for n in range(len(jobs)):
        job, found = jobs[n], segments[n]
        job.start.y, job.start.x = starts[n, 0], starts[n, 1]
        job.size.y, job.size.x, job.channels = shapes[n, 0], shapes[n, 1], shapes[n, 2]
        data = array_at(job.file, job.file_size, np.uint8)
        scan = _read_segments(data, found)
        usable = scan and found.frame and _read_frame(data, found, job) and _read_scan(data, scan, found, job)
        job.outcome = DECODED if usable and _lay_out(job, found.restart_interval) else UNSUPPORTED


@compiled(array_of(JOB))
def measure(jobs: Array) -> tuple[int, int, int, int, int]:
    """The span of the files, the working memory of all, the most chunks, and the threads that each is to get."""
    first, end, memory, chunks, pixels, largest = jobs[0].file, 0, 0, 0, 0, 0
    for job in jobs:
        first, end, memory = min(first, job.file), max(end, job.file + job.file_size), memory + job.memory_size
        area = job.size.y * job.size.x
        chunks, pixels, largest = max(chunks, job.chunks.count), pixels + area, max(largest, area)
    return first, end, memory, chunks, max(pixels // len(jobs) // _USUAL_TURNS, largest // _MOST_TURNS, 32)


@compiled(array_of(JOB, writable=True), numba.int64, numba.int64, numba.int64)
def place(jobs: Array, files_moved_by: int, memory: int, threads: int) -> None:
    for job in jobs:
        job.file, job.memory, job.threads = job.file + files_moved_by, memory, threads
        memory += job.memory_size


@helper
def _read_segments(data: Array, found: Row) -> int:
    """Returns where the scan's header starts, or 0."""
    at, found.adobe_transform = 2, -1
    while at + 4 <= min(len(data), 1 << 30) and data[at] == 0xFF:
        marker, start, end = data[at + 1], at + 4, at + 2 + _number(data, at + 2, 2)
        if marker == 0xFF:  # a fill byte
            at += 1
            continue
        if not start <= end <= len(data):
            return 0
        if marker == _SCAN:
            return start if end > start and end - start == 4 + 2 * data[start] else 0
        if not _read_segment(data, marker, start, end, found):
            return 0
        at = end
    return 0


@helper
def _read_segment(data: Array, marker: int, at: int, end: int, found: Row) -> bool:
    if marker == _QUANTISERS:
        while at < end and data[at] & 0xEC == 0:
            found.quantisers[data[at] & 3] = at
            at += 1 + (64 << (data[at] >> 4))
    elif marker == _HUFFMAN:
        while at + 17 <= end and data[at] & 0xEC == 0 and _symbol_count(data, at + 1) <= 256:
            found.codes[data[at] >> 2 | data[at] & 3] = at + 1
            at += 17 + _symbol_count(data, at + 1)
    elif marker == _RESTARTS and end - at == 2:
        found.restart_interval, at = _number(data, at, 2), end
    elif marker in (_BASELINE, _EXTENDED) and not found.frame and end - at > 6:
        found.frame, at = at, at + 6 + 3 * data[at + 5]
    elif _APP0 <= marker <= _APP15 or marker == _COMMENT:
        found.has_jfif |= marker == _APP0 and end - at >= 14 and _number(data, at, 5) == _JFIF
        if marker == _APP14 and end - at >= 12 and _number(data, at, 5) == _ADOBE:
            found.adobe_transform = data[at + 11]
        at = end
    else:
        return False
    return at == end


@helper
def _read_frame(data: Array, found: Row, job: Row) -> bool:
    frame = data[found.frame :]
    job.extent.y, job.extent.x, job.components = _number(frame, 1, 2), _number(frame, 3, 2), frame[5]
    if frame[0] != 8 or job.components not in (1, 3) or max(job.extent.y, job.extent.x) > _LONGEST_SIDE:
        return False
    for component in range(job.components):
        sampling, number = frame[7 + 3 * component], frame[8 + 3 * component]
        if number > 3 or not found.quantisers[number] or sampling not in (0x11, 0x12, 0x21, 0x22):
            return False
        job.quantisers[component] = found.quantisers[number] + 1
        job.quantiser_bytes[component] = 1 + (data[found.quantisers[number]] >> 4)
    if job.components == 1:  # its blocks are coded one by one, whatever its sampling
        job.luma.y = job.luma.x = job.chroma.y = job.chroma.x = job.blocks_per_mcu = 1
        return True
    job.luma.y, job.luma.x, job.chroma.y, job.chroma.x = frame[7] & 15, frame[7] >> 4, frame[10] & 15, frame[10] >> 4
    job.blocks_per_mcu = job.luma.y * job.luma.x + 2 * job.chroma.y * job.chroma.x
    first, second, third = np.int64(frame[6]), np.int64(frame[9]), np.int64(frame[12])
    named_rgb = found.adobe_transform < 0 and first << 16 | second << 8 | third == _RGB
    job.is_rgb = not found.has_jfif and (found.adobe_transform == 0 or named_rgb)
    distinct = first != second and second != third and first != third
    regular = frame[10] == frame[13] and job.chroma.y <= job.luma.y and job.chroma.x <= job.luma.x
    return bool(distinct and regular and job.blocks_per_mcu <= 8 and not (job.is_rgb and job.channels == 1))


@helper
def _read_scan(data: Array, at: int, found: Row, job: Row) -> bool:
    job.scan, block = at + 4 + 2 * job.components, 0
    if data[at] != job.components or _number(data, job.scan - 3, 3) != 0x003F00:  # all 64 coefficients, in full
        return False
    for component in range(job.components):
        name, tables = data[at + 1 + 2 * component], data[at + 2 + 2 * component]
        if name != data[found.frame + 6 + 3 * component] or tables & 0xCC:
            return False
        dc = _table_number(data, found.codes[tables >> 4], False, job)
        ac = _table_number(data, found.codes[4 + (tables & 3)], True, job)
        if dc < 0 or ac < 0:
            return False
        for _ in range(job.chroma.y * job.chroma.x if component else job.luma.y * job.luma.x):
            job.pattern |= np.uint64(pattern_byte(component, dc, ac)) << np.uint64(8 * block)
            block += 1
    job.is_uniform = block == 3 and not job.codes[2] and not job.codes[3]
    return True


@helper
def _table_number(data: Array, at: int, is_ac: bool, job: Row) -> int:
    """Where a Huffman table is among the job's: at even places for DC, and odd ones for AC. -1 if it is unusable."""
    if not at:
        return -1
    size, end = 16 + _symbol_count(data, at), 0
    for length in range(1, 17):
        if length > SHORT_CODE_BITS and data[at + length - 1] and end < LONG_CODES_START:
            return -1
        end += data[at + length - 1] * (1 << 16 - length)
    for symbol in range(16, 0 if is_ac else size):
        if data[at + symbol] > 15:
            return -1
    number = 1 if is_ac else 0
    while job.codes[number] and not _are_equal(data, at, job.codes[number], size):
        number += 2
    job.codes[number] = at
    return number if end < 1 << 16 else -1  # no code may be all ones


@helper
def _lay_out(job: Row, restart_interval: int) -> bool:
    mcu_height, mcu_width = 8 * job.luma.y, 8 * job.luma.x
    job.mcus_per_row = -(-job.extent.x // mcu_width)
    mcus = job.mcus_per_row * -(-job.extent.y // mcu_height)
    job.block_count, job.blocks_per_interval = (
        mcus * job.blocks_per_mcu,
        (restart_interval or mcus) * job.blocks_per_mcu,
    )
    job.first_mcu.y, job.mcus.y = _cover(job.start.y, job.size.y, job.extent.y, mcu_height, job.luma.y > job.chroma.y)
    job.first_mcu.x, job.mcus.x = _cover(job.start.x, job.size.x, job.extent.x, mcu_width, job.luma.x > job.chroma.x)
    scan_bytes, values = job.file_size - job.scan, 64 * job.mcus.y * job.mcus.x * job.blocks_per_mcu
    inside = job.start.y + job.size.y <= job.extent.y and job.start.x + job.size.x <= job.extent.x
    if not (inside and mcus and 2 < scan_bytes <= LONGEST_SCAN and values < MOST_MEMORY // 3):
        return False
    chunks, tables = -(-scan_bytes // CHUNK_BYTES), 6 if job.codes[4] or job.codes[5] else 4
    _reserve(job, job.pieces, chunks, _PIECE_BYTES)
    _reserve(job, job.stream, scan_bytes // 4 + 3, 4)  # the decoder looks two words ahead
    _reserve(job, job.boundaries, -(-job.block_count // job.blocks_per_interval), 4)
    _reserve(job, job.tables, tables * TABLE_ENTRIES, 2)
    _reserve(job, job.chunks, chunks, _CHUNK_BYTES)
    _reserve(job, job.coefficients, values, 2)
    _reserve(job, job.samples, values, 1)
    return bool(job.memory_size <= MOST_MEMORY)


@helper
def _cover(start: int, size: int, extent: int, mcu: int, is_subsampled: bool) -> tuple[int, int]:
    """The first MCU and the number of them along one axis. Upsampling reads the chroma of the next pixel too."""
    first = max(start - is_subsampled, 0) // mcu
    return first, -(-min(start + size + is_subsampled, extent) // mcu) - first


@helper
def _reserve(job: Row, span: Row, count: int, itemsize: int) -> None:
    span.start, span.count = job.memory_size, count
    job.memory_size += -(-count * itemsize // 128) * 128


@helper
def _symbol_count(data: Array, at: int) -> Any:
    total = np.int64(0)
    for length in range(16):
        total += np.int64(data[at + length])
    return total


@helper
def _are_equal(data: Array, first: int, second: int, size: int) -> bool:
    same = 0
    while same < size and data[first + same] == data[second + same]:
        same += 1
    return same == size


@helper
def _number(data: Array, at: int, size: int) -> Any:
    value = np.int64(0)
    for n in range(size):
        value = value << 8 | np.int64(data[at + n])
    return value
