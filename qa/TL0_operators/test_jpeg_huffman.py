"""Valid Huffman tables and blocks that no common encoder writes, in files that are coded here."""

import struct

import numpy as np
import pytest

from qa.support.conformance import assert_same
from qa.support.imaging import random_window, run_files, window_of, with_pillow
from qa.TL0_operators.test_jpeg_windows import padded, watching_huffman

END, ZEROS = 0x00, 0xF0
SIDE = 4  # blocks


def code_lengths(rng, count):
    """Ascending, from 1 to 16, and leaving the code of all ones unused, as a table must."""
    lengths, room, longest = [], 2**16 - 1, rng.integers(1, 17)
    for left in reversed(range(count)):
        length = rng.integers(1, longest + 1)
        while 2 ** (16 - length) > room - left:
            length += 1
        lengths.append(length)
        room -= 2 ** (16 - length)
    return sorted(lengths)


def table(rng, kind, symbols):
    """Its segment, and each symbol with its code."""
    lengths = code_lengths(rng, len(symbols))
    firsts = np.cumsum([0, *(2 ** (16 - length) for length in lengths[:-1])])
    codes = [f"{first:016b}"[:length] for first, length in zip(firsts, lengths, strict=True)]
    counts = np.bincount(lengths, minlength=17)[1:].tolist()
    return segment(0xC4, bytes([kind, *counts, *symbols])), list(zip(symbols, codes, strict=True))


def segment(marker, contents):
    return struct.pack(">BBH", 0xFF, marker, len(contents) + 2) + contents


def coded(rng, codes):
    """A random symbol, and its bits with those of a random value."""
    symbol, code = codes[rng.integers(len(codes))]
    return symbol, code + f"{rng.integers(2**16):016b}"[: symbol % 16]


def random_file(rng, dc_symbols, ac_symbols):
    """Grey. Its last run may go beyond a block, which libjpeg takes without complaint."""
    (dc_segment, dc), (ac_segment, ac), bits = table(rng, 0x00, dc_symbols), table(rng, 0x10, ac_symbols), ""
    for _ in range(SIDE**2):
        bits, position = bits + coded(rng, dc)[1], 0
        while position < 63:
            symbol, more = coded(rng, ac)
            bits, position = bits + more, position + (symbol // 16 + 1 if symbol % 16 or symbol == ZEROS else 64)
    bits += "1" * (-len(bits) % 8)
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    frame = segment(0xC0, struct.pack(">BHHBBBB", 8, 8 * SIDE, 8 * SIDE, 1, 1, 0x11, 0))
    head = segment(0xDB, bytes([0, *[3] * 64])) + frame + dc_segment + ac_segment
    return padded(b"\xff\xd8" + head + segment(0xDA, bytes([1, 1, 0, 0, 63, 0])) + scan + b"\xff\xd9")


KINDS = {
    "one code": ([0], [0x02]),
    "only ends": ([3], [END]),
    "only zeros": ([0, 4], [ZEROS]),
    "no ends": ([0, 1, 2], [0x01, 0x02, 0x11, 0x23, ZEROS]),
    "ends with a run": ([2], [0x01, 0x03, 0x04, 0x30, 0xE0]),
    "the same twice": ([1, 1, 5, 1], [0x03, 0x03, 0x12, 0x03, END, 0x12]),
    "the largest values": ([*range(16)], [0x0F, 0x0E, 0x1B, 0xFF, 0x01, 0x0A]),
    "all": ([*range(8)], [END, ZEROS, *(16 * run + size for run in range(16) for size in range(1, 7))]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_unusual_tables(kind):
    rng = np.random.default_rng(0)
    files = [random_file(rng, *(rng.permutation(symbols).tolist() for symbols in KINDS[kind])) for _ in range(12)]
    expected = [with_pillow(data) for data in files]
    with watching_huffman():
        assert_same(run_files(files), expected)
        windows, *corners = run_files(files, random_window)
    assert_same(windows, list(map(window_of, expected, *corners)))
