"""The compiled PNG path against Pillow: every colour type and row filter, any window, and damaged files."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from pipeflow import SampleError, fn, types
from pipeflow_operators.codecs import pillow
from qa.support.conformance import assert_same, run_on
from qa.support.imaging import PNG_CHANNELS, png_file


def random_png(colour, height, width, seed=0):
    """Random filtered bytes are a valid image whatever the filters, and small ones make Paeth's ties common."""
    rng = np.random.default_rng([colour, seed])
    rows = rng.choice(np.uint8([0, 1, 2, 255, 254, 77, 180]), (height, 1 + width * PNG_CHANNELS[colour]))
    rows[:, 0] = rng.integers(0, 5, height)
    stream, header = zlib.compress(rows.tobytes()), struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0)
    parts = [(b"IHDR", header), (b"tEXt", b"Title\0noise"), *[(b"PLTE", rng.bytes(768))] * (colour == 3)]
    parts += [(b"IDAT", stream[at : at + 100]) for at in range(0, len(stream), 100)]
    return png_file([*parts, (b"IEND", b"")])


def decoded(files, graph):
    return run_on(graph, [np.frombuffer(data, np.uint8) for data in files])


def with_pillow(data, mode=None):
    image = Image.open(io.BytesIO(data))
    return np.atleast_3d(image.convert(mode) if mode else image)


@pytest.fixture
def no_pillow(monkeypatch):
    monkeypatch.setattr(pillow, "open_image", None)


@pytest.mark.parametrize("colour", PNG_CHANNELS)
def test_every_output_type(colour, no_pillow):
    files = [random_png(colour, *size) for size in ((60, 70), (1, 1), (40, 1), (1, 33))]
    rgb = [with_pillow(data, "RGB") for data in files]
    assert_same(decoded(files, fn.decoders.image), rgb)
    assert_same(decoded(files, lambda x: fn.decoders.image(x, output_type=types.BGR)), [x[..., ::-1] for x in rgb])
    stored = list(map(with_pillow, files))
    assert_same(
        decoded(files, lambda x: fn.decoders.image(x, output_type=types.ANY_DATA)), rgb if colour == 3 else stored
    )
    if PNG_CHANNELS[colour] == 1:
        assert_same(decoded(files, lambda x: fn.decoders.image(x, palette_indices=True)), stored)


def test_windows_in_a_batch_with_jpegs():
    jpeg = io.BytesIO()
    Image.open(io.BytesIO(random_png(2, 50, 40))).save(jpeg, "JPEG")
    files = [jpeg.getvalue(), *(random_png(colour, 30, 45, seed) for colour in PNG_CHANNELS for seed in range(8))]
    whole = run_on(lambda x: fn.random_crop(x, seed=1), [with_pillow(data, "RGB") for data in files])
    assert_same(decoded(files, lambda x: fn.random_crop(fn.decoders.image(x), seed=1)), whole)


@pytest.mark.parametrize("colour", [2, 3])
def test_a_damaged_file_fails_or_gives_its_true_pixels(colour):
    good, rng, failures = random_png(colour, 12, 9), random.Random(0), 0
    for _ in range(150):
        data, at = bytearray(good), rng.randrange(1, len(good))
        data[at] ^= 1 << rng.randrange(8)
        data = data if rng.random() < 0.8 else data[:at]
        try:
            _, actual = decoded([good, bytes(data)], lambda x: fn.decoders.image(x, max_pixels=10**6))
            assert_same([actual], [with_pillow(good, "RGB")])
        except SampleError:
            failures += 1
    assert failures > 100


def test_a_partial_or_late_palette_gives_what_pillow_gives():
    header, end = (b"IHDR", struct.pack(">IIBBBBB", 2, 1, 8, 3, 0, 0, 0)), (b"IEND", b"")
    pixels, palette = (b"IDAT", zlib.compress(b"\0\0\1")), (b"PLTE", b"abcdef")
    orders = (
        [(b"PLTE", b"abcde"), pixels],
        [palette, pixels, (b"PLTE", b"uvwxyz")],
        [palette, (b"PLTE", b"xyz"), pixels],
    )
    files = [png_file([header, *chunks, end]) for chunks in orders]
    assert_same(decoded(files, fn.decoders.image), [with_pillow(data, "RGB") for data in files])
