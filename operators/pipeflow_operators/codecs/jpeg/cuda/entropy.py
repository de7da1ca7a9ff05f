"""Huffman decoding in parallel, one thread for each chunk of the stream.

A decoder that starts at the wrong bit soon falls into step with the right one. So each thread first guesses the state
in which it enters its chunk, and in later rounds takes the state in which the one before it left. `walk` then makes
that exact whatever the rounds achieved, and only `write_coefficients` trusts what it reads, or finds fault with it.
"""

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
    LONG_CODES_START,
    SHORT_CODE_BITS,
    SLOW,
    TABLE_ENTRIES,
    arrays_of,
    component_of,
    i32,
    table_of,
    u32,
    u64,
)

ROUNDS = 9  # the guess, and eight repairs
_MOST_REPAIRS = 24  # by `walk`, which does them one after another

_CHUNK_BITS = 8 * CHUNK_BYTES
_MOST_STEPS = _CHUNK_BITS + CHUNK_BYTES + 2  # a symbol takes a bit at least, and a restart interval a byte
_SHORT_ENTRIES = 1 << SHORT_CODE_BITS
_END_OF_BLOCK, _INVALID = 64, 127  # as advances within a block
_BLOCK_IN_STATE = 0xFF00


@gpu_kernel(JOB, block=(1, 128))
def build_tables(image: int, table: int, n: int, jobs: Array) -> None:
    job = jobs[u32(image)]
    data, at = arrays_of(job).file, job.codes[u32(table)]
    if not at or n >= TABLE_ENTRIES:
        return
    code = n << (16 - SHORT_CODE_BITS) if n < _SHORT_ENTRIES else n - _SHORT_ENTRIES + LONG_CODES_START
    entry, first, index = _entry(15, 1, _INVALID), 0, at + 16
    for length in range(1, 17):
        count, offset = i32(data[u32(at + length - 1)]), (code >> (16 - length)) - first
        if offset < count:
            symbol = i32(data[u32(index + offset)])
            run, size = symbol >> 4, symbol & 15
            entry = _entry(length, size, _END_OF_BLOCK if table & 1 and size == 0 and run != 15 else run + 1)
            break
        first, index = (first + count) << 1, index + count
    arrays_of(job).tables[u32(table * TABLE_ENTRIES + n)] = entry


@gpu_kernel(JOB, block=(1, 64))
def synchronise(image: int, unused: int, n: int, jobs: Array) -> None:
    """One round. Rounds use a chunk's two exits in turn, so that none reads what it also writes."""
    job = jobs[u32(image)]
    if job.outcome != DECODED or n >= _chunk_count(job):
        return
    chunks = arrays_of(job).chunks
    chunk = chunks[u32(n)]
    number = chunk.rounds
    before, now, chunk.rounds = u32(~number & 1), u32(number & 1), number + 1
    entry = chunks[u32(n - 1)].exits[before] if number and n else _state(n * _CHUNK_BITS, 0, 0)
    chunk.exits[now] = chunk.exits[before] if number and _agree(job, entry, chunk.entry) else _skim(job, n, entry)


@gpu_kernel(JOB, block=(1, 32))
def walk(image: int, unused: int, thread: int, jobs: Array) -> None:
    """Give each chunk its true entry, the number of its first block, and the DC values there."""
    job = jobs[u32(image)]
    if thread or job.outcome != DECODED:
        return
    chunks, state, blocks, repairs = arrays_of(job).chunks, _state(0, 0, 0), i32(0), 0
    first = second = third = i32(0)
    for n in range(_chunk_count(job)):
        chunk = chunks[u32(n)]
        leaving = chunk.exits[(ROUNDS - 1) & 1]
        if not _agree(job, state, chunk.entry):
            repairs += 1
            if repairs > _MOST_REPAIRS:
                job.outcome = SLOW
                return
            leaving = _skim(job, n, state)
        a, b, c = chunk.dc[0], chunk.dc[1], chunk.dc[2]
        if job.is_uniform:  # the chunk may have taken each block for another component's
            block = i32(u32(blocks) % u32(3))
            lag = 0 if chunk.restarted else block - (chunk.entry >> 8 & 0xFF)
            a, b, c = (a, b, c) if lag == 0 else (c, a, b) if lag == 1 or lag == -2 else (b, c, a)
            state = state & ~_BLOCK_IN_STATE | np.int64(block) << 8
        chunk.entry, chunk.dc[0], chunk.dc[1], chunk.dc[2] = state, first, second, third
        first, second, third = (a, b, c) if chunk.restarted else (i32(first + a), i32(second + b), i32(third + c))
        chunk.blocks, blocks, state = blocks, i32(blocks + chunk.blocks), leaving
    if blocks < job.block_count:
        job.outcome = DAMAGED


@gpu_kernel(JOB, block=(1, 64))
def write_coefficients(image: int, unused: int, n: int, jobs: Array) -> None:
    """Decode every chunk once more. Those outside the window store nothing, but damage there would still move it."""
    job = jobs[u32(image)]
    if job.outcome == DECODED and n < _chunk_count(job):
        chunk = arrays_of(job).chunks[u32(n)]
        _decode_and_write(job, n, chunk.entry, chunk.blocks, (chunk.dc[0], chunk.dc[1], chunk.dc[2]))


@helper
def _skim(job: Row, n: int, entry: int) -> Any:
    """Note what a chunk holds if it is entered in this state, and return the state in which it is left."""
    leaving, blocks, dc, restarted = _decode(job, n, entry, i32(0), (i32(0), i32(0), i32(0)))
    chunk = arrays_of(job).chunks[u32(n)]
    chunk.entry, chunk.blocks, chunk.restarted = entry, blocks, restarted
    chunk.dc[0], chunk.dc[1], chunk.dc[2] = dc
    return leaving


def _decoder(writes: bool) -> Any:
    @helper
    def decode(job: Row, n: int, state: int, blocks: Any, dc: Any) -> Any:
        """From `state` to the first symbol that starts beyond chunk n. `k` is the next coefficient of the block."""
        words = array_at(job.memory + job.stream.start, job.stream.count, u32)
        tables, boundaries, coefficients = arrays_of(job).tables, arrays_of(job).boundaries, arrays_of(job).coefficients
        pattern, blocks_per_mcu, blocks_per_interval = job.pattern, job.blocks_per_mcu, job.blocks_per_interval
        position, block, k = i32(state >> 16), i32(state >> 8 & 0xFF), i32(state & 0xFF)
        interval, end, (first, second, third) = _interval_at(boundaries, position), i32((n + 1) * _CHUNK_BITS), dc
        boundary, word, window, restarted, sound = boundaries[u32(interval)], i32(-2), u64(0), False, True
        place, block_count = _place(job, blocks) if writes else i32(-1), job.block_count
        for _ in range(_MOST_STEPS):
            if position >= end or (writes and blocks >= block_count):
                break
            word, window = _slide(words, word, window, position)
            ahead = u32(window << u64(position & 31) >> u64(32))
            bits, size, advance = _look_up(tables, table_of(pattern, block, k > 0), ahead)
            due = i32((interval + 1) * blocks_per_interval)
            if position + bits > boundary:  # only padding is left. It is all ones, which no code is
                sound &= (k == 0) & (blocks == due) & (boundary - position < 8)
                position, block, k, restarted = boundary, i32(0), i32(0), True
                first = second = third = i32(0)
                interval = i32(interval + 1)
                if interval == len(boundaries):
                    break
                boundary = boundaries[u32(interval)]
                continue
            value = _value(ahead, bits, size)
            if k == 0:
                component = component_of(pattern, block)
                value = i32(value + (first if component == 0 else second if component == 1 else third))
                first, second = value if component == 0 else first, value if component == 1 else second
                third = value if component == 2 else third
            position, k = i32(position + bits), i32(k + advance)
            sound &= (blocks < due) & ((k <= 64) | (size == 0))
            if writes and place >= 0 and k <= 64 and value:
                coefficients[u32(place + k - 1)] = value
            if k >= 64:
                blocks, block, k = i32(blocks + 1), i32(block + 1 if block + 1 < blocks_per_mcu else 0), i32(0)
                place = _place(job, blocks) if writes else place
        if writes and not sound:
            job.outcome = DAMAGED
        return _state(position, block, k), blocks, (first, second, third), restarted

    return decode


_decode, _decode_and_write = _decoder(writes=False), _decoder(writes=True)


@helper
def _state(position: int, block: int, k: int) -> Any:
    """The next bit, the block within its MCU, and the coefficient within that."""
    return np.int64(position) << 16 | np.int64(block) << 8 | np.int64(k)


@helper
def _agree(job: Row, state: int, other: int) -> bool:
    return (state ^ other) & (~_BLOCK_IN_STATE if job.is_uniform else -1) == 0


@helper
def _chunk_count(job: Row) -> Any:
    return (arrays_of(job).boundaries[u32(job.boundaries.count - 1)] + _CHUNK_BITS - 1) // _CHUNK_BITS


@helper
def _interval_at(boundaries: Array, position: int) -> Any:
    """The first interval that does not end before a bit. One that ends right there still has its restart to come."""
    low, high = i32(0), i32(len(boundaries) - 1)
    while low < high:
        middle = i32((low + high) >> 1)
        low, high = (i32(middle + 1), high) if boundaries[u32(middle)] < position else (low, middle)
    return low


@helper
def _slide(words: Array, word: int, window: Any, position: int) -> tuple[Any, Any]:
    """The word that holds a bit, and it and the next as one number. Most symbols need no load for that."""
    wanted = i32(position >> 5)
    if wanted != word:
        first = window if wanted == word + 1 else u64(words[u32(wanted)])
        window = first << u64(32) | u64(words[u32(wanted + 1)])
    return wanted, window


@helper
def _entry(length: int, size: int, advance: int) -> int:
    """A symbol is a code of `length` bits and a value of `size` bits, and moves on by `advance` coefficients."""
    return advance << 9 | size << 5 | length + size


@helper
def _look_up(tables: Array, table: int, ahead: Any) -> tuple[Any, Any, Any]:
    """All the bits, the size and the advance of the symbol that `ahead` starts with."""
    code = i32(ahead >> u32(16))
    index = code >> (16 - SHORT_CODE_BITS) if code < LONG_CODES_START else code - LONG_CODES_START + _SHORT_ENTRIES
    entry = i32(tables[u32(table * TABLE_ENTRIES + index)])
    return i32(entry & 31), i32(entry >> 5 & 15), i32(entry >> 9)


@helper
def _value(ahead: Any, bits: int, size: int) -> Any:
    """The symbol's last `size` bits. If the first of them is 0, they stand for a negative number."""
    ones = i32((1 << size) - 1)
    raw = i32(ahead >> u32(32 - bits)) & ones
    return i32(raw if raw > ones >> 1 else raw - ones)


@helper
def _place(job: Row, number: int) -> Any:
    """Where a block's coefficients go, or -1 if the window does not need them."""
    mcu = u32(number) // max(u32(job.blocks_per_mcu), u32(1))
    row = u32(mcu) // max(u32(job.mcus_per_row), u32(1))
    y, x = i32(i32(row) - job.first_mcu.y), i32(i32(mcu) - i32(row) * job.mcus_per_row - job.first_mcu.x)
    block = (y * job.mcus.x + x - i32(mcu)) * job.blocks_per_mcu + number
    return i32(64 * block if 0 <= y < job.mcus.y and 0 <= x < job.mcus.x else -1)
