"""A faster Huffman stage for libjpeg, for baseline JPEGs in one scan.

Huffman decoding is most of a JPEG's cost, and libjpeg spends most of that on mispredicted branches. Here a coefficient
takes one table look-up and no branch, and blocks outside the crop are passed over several coefficients at a time.
At the first sign of damage it sets `lost`, and the caller starts again with libjpeg's own stage.
"""

from typing import Any

import numba
import numpy as np

from pipeflow.custom import Row, helper, record
from pipeflow.custom.kernels import array_at
from pipeflow.native.foreign import INT, LONG, POINTER, address_of, big_endian, c_function, callback
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg import libjpeg_abi as abi

u64 = np.uint64

_PEEK = 11  # the bits that index a table; longer codes are rare, and are searched for
_PEEK_SHIFT = u64(64 - _PEEK)
_END_OF_BLOCK = 64
# `bits` are consumed in all, and the position in the block moves on by `advance`. The last `size` bits are the value.
_SYMBOL = record(bits=np.uint8, advance=np.uint8, length=np.uint8, size=np.uint8)
# Several symbols at once, valid while the position is below `limit`: beyond it the block could end among them.
_LEAP = record(bits=np.uint8, advance=np.uint8, limit=np.uint8, unused=np.uint8)
_TABLE_BYTES = (_SYMBOL.itemsize + _LEAP.itemsize) << _PEEK
_OVERRUN = 4096  # more than one MCU can consume, so the end of the data is tested for only between MCUs

STATE = record(
    lost=np.int64,
    source=np.int64,  # the file's data that is not yet in `segment`
    source_end=np.int64,
    segment=np.int64,  # the data up to the next marker, without its stuffed zeros
    segment_size=np.int64,
    position=np.int64,  # in `segment`, in bits
    mcu=np.int64,
    first_column=np.int64,  # the MCUs of each row that the crop needs
    end_column=np.int64,
    flat_luma=np.int64,  # at an eighth of the size, a luma block is just its mean
    previous_dc=(np.int64, 4),
    codes=(np.int64, 2 * abi.D_MAX_BLOCKS_IN_MCU),  # for each block of an MCU, libjpeg's DC and AC tables
    tables=(np.int64, 2 * abi.D_MAX_BLOCKS_IN_MCU),  # and ours
)
MEMORY_BYTES = 8 * _TABLE_BYTES + _OVERRUN  # plus the file's size

_STATE, _SYMBOL_TYPE, _LEAP_TYPE = map(numba.from_dtype, (STATE, _SYMBOL, _LEAP))
_SOURCE, _COMPONENT, _CODES = map(numba.from_dtype, (abi.SOURCE, abi.COMPONENT, abi.HUFFMAN_TABLE))
# Where each coefficient goes in its block. Like libjpeg, put any overshoot in the last place.
_ZIGZAG = np.array(
    sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8)) + [63] * 64, np.uint8
)

_memchr = c_function("memchr", POINTER, POINTER, INT, LONG)
_memcpy = c_function("memcpy", POINTER, POINTER, POINTER, LONG)


@helper
def begin(state: Row, info: Row, memory: int) -> None:
    """Prepare a zeroed state for a scan that libjpeg has started, and whose tables it has therefore validated."""
    built = 0
    for n in range(2 * info.blocks_in_MCU):
        component = array_at(info.cur_comp_info[info.MCU_membership[n // 2]], 1, _COMPONENT)[0]
        is_ac = n % 2
        number = (component.ac_tbl_no if is_ac else component.dc_tbl_no) & 3
        slot = 2 * number + is_ac
        state.codes[n] = info.ac_huff_tbl_ptrs[number] if is_ac else info.dc_huff_tbl_ptrs[number]
        state.tables[n] = memory + slot * _TABLE_BYTES
        if not built >> slot & 1:
            built |= 1 << slot
            _build(state.codes[n], state.tables[n], is_ac)
    source = array_at(info.src, 1, _SOURCE)[0]
    state.source, state.source_end = source.next_input_byte, source.next_input_byte + source.bytes_in_buffer
    state.segment = memory + 8 * _TABLE_BYTES
    _load_segment(state)


@callback(abi.DECOMPRESS, np.int64)
def decode_mcu(info: Row, blocks: int) -> bool:
    """Fill one MCU's zeroed blocks, or pass over it if `blocks` is null. `client_data` points at the state."""
    state = array_at(info.client_data, 1, _STATE)[0]
    if info.restart_interval and state.mcu and state.mcu % info.restart_interval == 0:
        _restart(state, (state.mcu // info.restart_interval - 1) % 8)
    if state.lost:
        return True
    wanted = blocks != 0 and state.first_column <= state.mcu % info.MCUs_per_row < state.end_column
    state.mcu += 1
    data = array_at(state.segment, state.segment_size + _OVERRUN, np.uint8)
    # `buffer` holds `count` bits at its top; `at` is the first byte that is not wholly among them.
    at, spent = (state.position >> 3) + 7, u64(state.position & 7)
    buffer, count = big_endian(data, at - 7) << spent, u64(56) - spent
    for n in range(info.blocks_in_MCU):
        bits, _, value = _symbol(state, 2 * n, array_at(state.tables[2 * n], 1 << _PEEK, _SYMBOL_TYPE), buffer)
        buffer, count, at = _consume(data, buffer, count, at, bits)
        state.previous_dc[info.MCU_membership[n]] += value
        symbols, k = array_at(state.tables[2 * n + 1], 1 << _PEEK, _SYMBOL_TYPE), u64(0)
        if wanted:
            array_at(array_at(blocks, info.blocks_in_MCU, np.int64)[n], 1, np.int16)[0] = state.previous_dc[
                info.MCU_membership[n]
            ]
        if wanted and not (state.flat_luma and info.MCU_membership[n] == 0):
            block = array_at(array_at(blocks, info.blocks_in_MCU, np.int64)[n], 64, np.int16)
            while k < u64(63):
                bits, advance, value = _symbol(state, 2 * n + 1, symbols, buffer)
                buffer, count, at = _consume(data, buffer, count, at, bits)
                k += advance
                block[_ZIGZAG[k]] = value
        else:
            leaps = array_at(address_of(symbols) + (4 << _PEEK), 1 << _PEEK, _LEAP_TYPE)
            while k < u64(63):
                leap = leaps[buffer >> _PEEK_SHIFT]
                bits, advance = u64(leap.bits), u64(leap.advance)
                if k >= leap.limit:
                    bits, advance, _ = _symbol(state, 2 * n + 1, symbols, buffer)
                buffer, count, at = _consume(data, buffer, count, at, bits)
                k += advance
    state.position = 8 * at - np.int64(count)
    state.lost |= state.position > 8 * state.segment_size
    return True


@helper
def _consume(data: Array, buffer: Any, count: Any, at: Any, bits: Any) -> tuple[Any, Any, Any]:
    """Drop some bits, and top the buffer up to 56 or more."""
    count -= bits
    buffer = buffer << bits | big_endian(data, at) >> count
    return buffer, count | u64(56), at + np.int64((u64(63) - count) >> u64(3))


@helper
def _symbol(state: Row, table: int, symbols: Array, buffer: Any) -> tuple[Any, Any, Any]:
    """The bits, the advance and the value of the symbol at the top of the buffer."""
    entry = symbols[buffer >> _PEEK_SHIFT]
    bits, advance, length, size = u64(entry.bits), u64(entry.advance), u64(entry.length), u64(entry.size)
    if bits == 0:
        length, code = _search(state, state.codes[table], buffer)
        advance, size = _meaning(code, table % 2)
        bits = length + size
    raw = buffer << length
    magnitude = np.int64(raw >> u64(1) >> (u64(63) - size))
    negative = ~np.int64(raw) >> 63  # all ones if the value's first bit is 0
    return bits, advance, magnitude - (negative & ((1 << np.int64(size)) - 1))


@helper
def _meaning(code: Any, is_ac: int) -> tuple[Any, Any]:
    """The advance and the size that a Huffman code stands for."""
    run, size = code >> 4, code & 15
    return u64(_END_OF_BLOCK if is_ac and size == 0 and run != 15 else run + 1), u64(size)


@helper
def _search(state: Row, address: int, buffer: Any) -> tuple[Any, Any]:
    """The length and the meaning of a code of any length."""
    codes = array_at(address, 1, _CODES)[0]
    first = index = 0
    for length in range(1, 17):
        offset = np.int64(buffer >> u64(64 - length)) - first
        if offset < codes.bits[length]:
            return u64(length), np.int64(codes.huffval[index + offset])
        first, index = (first + codes.bits[length]) << 1, index + codes.bits[length]
    state.lost = 1
    return u64(1), np.int64(0)


@helper
def _build(address: int, memory: int, is_ac: int) -> None:
    codes, symbols = array_at(address, 1, _CODES)[0], array_at(memory, 1 << _PEEK, _SYMBOL_TYPE)
    filled = index = 0
    for length in range(1, _PEEK + 1):
        for _ in range(codes.bits[length]):
            advance, size = _meaning(np.int64(codes.huffval[index]), is_ac)
            for entry in symbols[filled : filled + (1 << _PEEK - length)]:
                entry.bits, entry.advance, entry.length, entry.size = u64(length) + size, advance, length, size
            filled, index = filled + (1 << _PEEK - length), index + 1
    for entry in symbols[filled:]:
        entry.bits = 0
    leaps = array_at(memory + (4 << _PEEK), is_ac << _PEEK, _LEAP_TYPE)
    for peeked in range(len(leaps)):
        bits = total = limit = 0
        while bits < _PEEK and total < 63:
            entry = symbols[u64(peeked << bits & (1 << _PEEK) - 1)]
            if entry.bits == 0 or bits + entry.length > _PEEK:
                break
            bits, total, limit = bits + entry.bits, total + entry.advance, 63 - total
        leaps[peeked].bits, leaps[peeked].advance, leaps[peeked].limit = bits, total, limit


@helper
def _load_segment(state: Row) -> None:
    """Copy the data up to the next marker, dropping the zero that follows each 0xFF."""
    state.segment_size = state.position = 0
    while True:
        found = _memchr(state.source, 0xFF, state.source_end - state.source)
        stuffed = found != 0 and found + 1 < state.source_end and array_at(found, 2, np.uint8)[1] == 0
        size = (found or state.source_end) - state.source + stuffed
        _memcpy(state.segment + state.segment_size, state.source, size)
        state.source, state.segment_size = state.source + size + stuffed, state.segment_size + size
        if not stuffed:
            return


@helper
def _restart(state: Row, number: int) -> None:
    marker = array_at(state.source, state.source_end - state.source, np.uint8)
    if len(marker) < 2 or marker[1] != 0xD0 + number:
        state.lost = 1
        return
    state.source += 2
    for component in range(4):
        state.previous_dc[component] = 0
    _load_segment(state)
