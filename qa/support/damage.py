"""Small image and array files, damaged where their parsers look."""

import io
import re
import struct
import zlib

import numpy as np
from PIL import Image

from qa.support.conformance import picture
from qa.support.imaging import PNG_CHANNELS, encode, exif, png_file

EDGES = (0, 1, 2, 7, 8, 255, 256, 769, 65535, 65536, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 2**32 - 12, 2**32 - 1)


def scrambled(rng, original, places=None):
    """With a few bytes changed, added or removed: anywhere, or at one of `places()`."""
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 5]) if data else 0):
        at = min(rng.choice(places()) if places else rng.randrange(len(original)), len(data) - 1)
        byte = bytes([rng.choice([0, 1, 0x11, 0x22, 0xFF, rng.randrange(256)])])
        flip, marker = bytes([data[at] ^ 1 << rng.randrange(8)]), bytes([0xFF, rng.choice(b"\xd0\xd3\xd9\xc4\xff")])
        word = rng.choice(EDGES).to_bytes(4, rng.choice(["big", "little"]))
        size, new = rng.choice([(1, byte), (1, flip), (1, flip), (0, byte), (3, b""), (2, marker), (4, word)])
        data[at : at + size] = new
        data = data or bytearray(1)
    return bytes(data)


def _perhaps_cut(rng, data):
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def jpegs(rng, count):
    codings = [{}, {"optimize": True}, {"restart_marker_blocks": 5}, {"restart_marker_rows": 1}, {"progressive": True}]
    originals = [
        encode(picture(*size, channels), quality=96, subsampling=subsampling, exif=exif(rng.randint(1, 8)), **coding)
        for size in ((21, 30), (101, 123), (150, 90))
        for channels, subsampling in ((1, 0), (3, 0), (3, 1), (3, 2))
        for coding in codings
    ]
    return [_perhaps_cut(rng, _jpeg(rng, rng.choice(originals))) for _ in range(count)]


def _jpeg(rng, data):
    scan, frame = data.index(b"\xff\xda"), re.search(rb"\xff[\xc0\xc2]", data).start()
    markers = [found.start() for found in re.finditer(rb"\xff[^\0]", data)]
    if rng.random() < 0.1:  # a stretch between markers, dropped or repeated
        start, end = sorted(rng.sample(markers[1:], 2))
        return data[:start] + data[start:end] * rng.choice([0, 2]) + data[end:]

    def places():
        near_marker, in_exif = rng.choice(markers) + rng.randrange(20), data.index(b"Exif") + rng.randrange(32)
        in_tables, in_scan = rng.randrange(frame, scan), rng.randrange(scan, len(data))
        return [near_marker, frame + rng.randrange(19), in_exif, rng.randrange(scan), in_tables, in_scan, in_scan]

    return scrambled(rng, data, places)


def exif_block(rng, orientation):
    """A valid one, in either byte order, with its directory anywhere and other tags around the orientation."""
    order, gap = rng.choice("<>"), 2 * rng.randrange(9)
    tags = sorted([0x0112, *rng.sample([0x0100, 0x0101, 0x0106, 0x0128, 0x0213], rng.randrange(5))])
    values = [orientation if tag == 0x0112 else rng.randint(1, 8) for tag in tags]
    entries = [
        struct.pack(order + form, tag, kind, 1, value)
        for tag, value in zip(tags, values, strict=True)
        for form, kind in [rng.choice([("HHIH2x", 3), ("HHII", 4)])]
    ]
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI{gap}xH", 42, 8 + gap, len(tags))
    return head + b"".join(entries) + bytes(4)


def pngs(rng, count):
    return [_perhaps_cut(rng, _png(rng)) for _ in range(count)]


def _png(rng):
    """Most damage comes before the compression and the checksums, which would otherwise catch all of it."""
    colour, height, width = rng.choice(list(PNG_CHANNELS)), rng.randint(1, 20), rng.randint(1, 20)
    stage = rng.choice(["header", "size", "rows", "stream", "chunks", "file"])

    def perhaps(name, data):
        return scrambled(rng, data) if stage == name else data

    rows = b"".join(bytes([rng.randrange(5)]) + rng.randbytes(width * PNG_CHANNELS[colour]) for _ in range(height))
    stream = perhaps("stream", zlib.compress(perhaps("rows", rows)))
    if stage == "size":
        height, width = (rng.choice([side, side, side - 1, side + 1, rng.choice(EDGES)]) for side in (height, width))
    chunks = [(b"IHDR", perhaps("header", struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0)))]
    chunks += [(b"PLTE", rng.randbytes(rng.choice([768, 768, 30, 3])))] * (colour == 3)
    chunks += [*((b"IDAT", stream[at : at + 99]) for at in range(0, len(stream), 99)), (b"IEND", b"")]
    if stage == "chunks":
        kind = rng.choice(b"PLTE IDAT IEND tRNS eXIf acTL fdAT tEXt zTXt".split())
        new = rng.choice([[], [rng.choice(chunks)], [(kind, rng.randbytes(rng.choice([0, 1, 8, 13, 767, 769])))]])
        at = rng.randrange(1, len(chunks))
        chunks[at : at + rng.randrange(2)] = new
    return perhaps("file", png_file(chunks))


def other_images(rng, count):
    images = [Image.fromarray(picture(9, 13)).convert(mode) for mode in ("RGB", "L")]
    kinds = ("WEBP", "TIFF", "BMP", "PPM", "GIF", "JPEG2000")
    originals = [encode(image, kind, exif=exif(6)) for image in images for kind in kinds]
    files = (scrambled(rng, rng.choice(originals), lambda: range(2, 140)) for _ in range(count))
    return [_perhaps_cut(rng, data) for data in files]


_HEADER_VALUES = {
    "descr": [
        *("'|b1'", "'>i2'", "'<f2'", "'<f16'", "'O'", "'S0'", "'V2'", "'T'", "'<M8[0s]'", "'2i2'", "'i2,i2'", "''"),
        *("None", "7", "[]", "()", "{}", "('<i2', 2)", "('<i2', ())", "[('a', 'O')]", "[('', '|V9999999999')]"),
        *("('<i2', 99999999999999999999)", "('S', 99999999999999999999)", "'(1e999,)i2'", "'a2'", "'\\d'"),
    ],
    "fortran_order": ["True", "0", "None", "'False'", "[]"],
    "shape": [
        *("()", "(3, 2)", "(2L, 3L)", "(0, 3)", "(-2, -3)", "(2.0, 3)", "(True, 3)", "[2, 3]", "6", "None", "b'ab'"),
        *(f"({2**32}, {2**32})", f"(0, {2**59})", f"(0, {2**60 - 1})", f"(0, {2**63})", f"({'9' * 5000}, 1)"),
        *(f"({'1,' * 70})", "(" * 300, "-" * 5000 + "1", "2 ** 99", "{[]: 1}", f"{10**400} + 1j", "print('ran')"),
    ],
}


def npys(rng, count):
    """Mostly of rank 2."""
    return [_perhaps_cut(rng, _npy(rng)) for _ in range(count)]


def _npy(rng):
    if rng.random() < 0.5:
        array = np.arange(6).reshape(2, 3).astype(rng.choice(["u1", ">i2", "f8", "?"]), order=rng.choice("CF"))
        np.lib.format.write_array(file := io.BytesIO(), array, (rng.randint(1, 3), 0))
        return scrambled(rng, file.getvalue(), lambda: [rng.randrange(75), file.tell() - rng.randint(1, 6)])
    entries = {"descr": "'<i2'", "fortran_order": "False", "shape": "(2, 3)"}
    entries |= {key: rng.choice(_HEADER_VALUES[key]) for key in rng.sample(list(entries), rng.randint(1, 2))}
    header = ("{" + "".join(f"{key!r}: {value}, " for key, value in entries.items()) + "}\n").encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + rng.randbytes(rng.choice([12, 13, 48]))
