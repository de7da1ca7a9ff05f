"""A faster Huffman stage for libjpeg, for baseline JPEGs in one scan.

Huffman decoding is most of a JPEG's cost, and libjpeg spends most of that on mispredicted branches. Here one table
look-up, without a branch, mostly gives two coefficients, and those of blocks outside the crop are not even stored.
At the first sign of damage it sets `lost`, and the caller starts again with libjpeg's own stage.
"""

from typing import Any

import numba
import numpy as np

from pipeflow.custom import Row, helper, record
from pipeflow.custom.kernels import array_at
from pipeflow.native.foreign import INT, LONG, POINTER, big_endian, c_function, callback
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg import libjpeg_abi as abi

u64 = np.uint64

_DC_PEEK, _PEEK = 8, 10  # the bits that index a table; a code that fills them is rare, and is searched for
_END_OF_BLOCK = 64
# `bits` are consumed in all, and the position in the block moves on by `advance`. The index includes the value's sign,
# so the value is those bits, read as a number, plus `offset`. The index's first `telling` bits decide all of that.
_SYMBOL = record(bits=np.uint8, advance=np.uint8, offset=np.int16, telling=np.int32)
# The same for two symbols, valid while the position is below `limit`: beyond it the first would end the block. Where
# only one fits, the first is a zero that the second overwrites.
_PAIR = record(
    bits=np.uint8, advance=np.uint8, offset=np.int16, limit=np.uint8, first_advance=np.uint8, first_value=np.int16
)
_TABLE = record(
    codes=np.int64,  # the address of libjpeg's table
    symbols=np.int64,
    pairs=np.int64,  # only for AC coefficients
    is_ac=np.int64,
    long_code=np.int64,  # the first that is searched for, and its number
    long_index=np.int64,
)
_SYMBOLS_OFFSET = _TABLE.itemsize
_PAIRS_OFFSET = _SYMBOLS_OFFSET + (_SYMBOL.itemsize << _PEEK)
_TABLE_BYTES = _PAIRS_OFFSET + (_PAIR.itemsize << _PEEK)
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
    tables=(np.int64, 2 * abi.D_MAX_BLOCKS_IN_MCU),  # for each block of an MCU, its DC and AC `_TABLE`
)
MEMORY_BYTES = 8 * _TABLE_BYTES + _OVERRUN  # plus the file's size

_STATE, _TABLE_TYPE, _SYMBOL_TYPE, _PAIR_TYPE = map(numba.from_dtype, (STATE, _TABLE, _SYMBOL, _PAIR))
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
        state.tables[n] = memory + slot * _TABLE_BYTES
        if not built >> slot & 1:
            built |= 1 << slot
            _build(state.tables[n], info.ac_huff_tbl_ptrs[number] if is_ac else info.dc_huff_tbl_ptrs[number], is_ac)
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
        dc, ac = array_at(state.tables[2 * n], 1, _TABLE_TYPE)[0], array_at(state.tables[2 * n + 1], 1, _TABLE_TYPE)[0]
        bits, _, offset = _symbol(state, dc, buffer, _DC_PEEK)
        component, pairs, k = info.MCU_membership[n], array_at(ac.pairs, 1 << _PEEK, _PAIR_TYPE), u64(0)
        state.previous_dc[component] += _value(buffer, bits, offset)
        peeked, buffer, count, at = _consume(data, buffer, count, at, bits)
        block = array_at(array_at(blocks, info.blocks_in_MCU, np.int64)[n] if wanted else 0, 64, np.int16)
        if wanted:
            block[0] = state.previous_dc[component]
        if wanted and not (state.flat_luma and component == 0):
            while k < u64(63):
                pair = pairs[peeked]
                if k < pair.limit:
                    bits, advance, offset = u64(pair.bits), u64(pair.advance), pair.offset
                    block[_ZIGZAG[k + pair.first_advance]] = pair.first_value
                else:
                    bits, advance, offset = _symbol(state, ac, buffer, _PEEK)
                k += advance
                block[_ZIGZAG[k]] = _value(buffer, bits, offset)
                peeked, buffer, count, at = _consume(data, buffer, count, at, bits)
        while k < u64(63):
            pair = pairs[peeked]
            bits, advance = u64(pair.bits), u64(pair.advance)
            if k >= pair.limit:
                bits, advance, _ = _symbol(state, ac, buffer, _PEEK)
            k += advance
            peeked, buffer, count, at = _consume(data, buffer, count, at, bits)
    state.position = 8 * at - np.int64(count)
    state.lost |= state.position > 8 * state.segment_size
    return True


@helper
def _consume(data: Array, buffer: Any, count: Any, at: Any, bits: Any) -> tuple[Any, Any, Any, Any]:
    """Drop some bits, and top the buffer up to 56 or more. The next table index does not wait for that."""
    buffer, count = buffer << bits, count - bits
    topped_up = buffer | big_endian(data, at) >> count
    return buffer >> u64(64 - _PEEK), topped_up, count | u64(56), at + np.int64((u64(63) - count) >> u64(3))


@helper
def _value(buffer: Any, bits: Any, offset: Any) -> Any:
    return np.int16(np.int64(buffer >> (u64(64) - bits)) + offset)


@helper
def _symbol(state: Row, table: Row, buffer: Any, peek: int) -> tuple[Any, Any, Any]:
    """The bits, the advance and the offset of the symbol at the top of the buffer."""
    entry = array_at(table.symbols, 1 << peek, _SYMBOL_TYPE)[buffer >> u64(64 - peek)]
    if entry.bits:
        return u64(entry.bits), u64(entry.advance), entry.offset
    codes, first, index = array_at(table.codes, 1, _CODES)[0], table.long_code, table.long_index
    for length in range(peek, 17):
        signed_code = np.int64(buffer >> u64(63 - length))
        if (signed_code >> 1) - first < codes.bits[length]:
            return _meaning(codes.huffval[index + (signed_code >> 1) - first], table.is_ac, length, signed_code)
        first, index = (first + codes.bits[length]) << 1, index + codes.bits[length]
    state.lost = 1
    return u64(1), u64(_END_OF_BLOCK), np.int16(0)


@helper
def _meaning(symbol: Any, is_ac: int, length: int, signed_code: Any) -> tuple[Any, Any, Any]:
    """The same for a code, which is given with the bit after it. That bit is 0 if the value is negative."""
    run, size = np.int64(symbol) >> 4, np.int64(symbol) & 15
    advance = _END_OF_BLOCK if is_ac and size == 0 and run != 15 else run + 1
    offset = -(signed_code >> 1 << size) - (~signed_code & 1) * ((1 << size) - 1)
    return u64(length + size), u64(advance), np.int16(offset)


@helper
def _build(memory: int, address: int, is_ac: int) -> None:
    """Make a `_TABLE` at `memory` from one of libjpeg's."""
    table, codes = array_at(memory, 1, _TABLE_TYPE)[0], array_at(address, 1, _CODES)[0]
    table.codes, table.symbols, table.pairs = address, memory + _SYMBOLS_OFFSET, memory + _PAIRS_OFFSET
    table.is_ac, peek = is_ac, _PEEK if is_ac else _DC_PEEK
    symbols, code, index = array_at(table.symbols, 1 << peek, _SYMBOL_TYPE), 0, 0
    for length in range(1, peek):
        spare = peek - 1 - length
        for signed_code in range(2 * code, 2 * (code + codes.bits[length])):
            symbol = codes.huffval[index + (signed_code >> 1) - code]
            bits, advance, offset = _meaning(symbol, is_ac, length, signed_code)
            for n in range(signed_code << spare, signed_code + 1 << spare):
                entry = symbols[u64(n)]
                entry.bits, entry.advance, entry.offset = bits, advance, offset
                entry.telling = length + (np.int64(bits) > length)
        code, index = (code + codes.bits[length]) << 1, index + codes.bits[length]
    table.long_code, table.long_index = code, index
    for n in range(code, 1 << peek):
        symbols[u64(n)].bits, symbols[u64(n)].telling = 0, _PEEK + 1
    if is_ac:
        _pair_up(symbols, array_at(table.pairs, 1 << _PEEK, _PAIR_TYPE))


@helper
def _pair_up(symbols: Array, pairs: Array) -> None:
    for peeked in range(1 << _PEEK):
        first, pair = symbols[u64(peeked)], pairs[u64(peeked)]
        second = symbols[u64(peeked << first.bits & (1 << _PEEK) - 1)]
        if first.bits and first.bits + second.telling <= _PEEK and first.advance < _END_OF_BLOCK:
            consumed = peeked >> _PEEK - first.bits
            pair.bits, pair.advance = first.bits + second.bits, first.advance + second.advance
            pair.offset, pair.limit = second.offset - (consumed << second.bits), 63 - first.advance
            pair.first_value = consumed + first.offset
        else:
            pair.bits, pair.advance, pair.offset = first.bits, first.advance, first.offset
            pair.limit, pair.first_value = 63 * (first.bits > 0), 0
        pair.first_advance = first.advance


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
