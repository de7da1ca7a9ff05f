"""Seeded fuzzing of the compiled code: `NUMBA_BOUNDSCHECK=1 python -m qa.support.fuzz jpegs|chains SEED COUNT`."""

import random
import re
import sys
import warnings
from functools import partial

import numpy as np

from pipeflow import fn
from qa.support.chains import apply_chain, largest_difference, random_files, random_step
from qa.support.conformance import picture
from qa.support.imaging import encode, exif, run_files, survivors, window_of, with_pillow

MAX_PIXELS = 500_000


def mutated(rng, original):
    data, scan = bytearray(original), original.index(b"\xff\xda")
    markers = [found.start() for found in re.finditer(rb"\xff[^\0]", original)]
    for _ in range(rng.choice([1, 1, 2, 5])):
        near_marker = rng.choice(markers) + rng.randrange(20)
        in_frame = re.search(rb"\xff[\xc0\xc2]", original).start() + rng.randrange(19)
        in_exif, in_scan = original.index(b"Exif") + rng.randrange(32), rng.randrange(scan, len(data))
        at = min(rng.choice([near_marker, in_frame, in_exif, rng.randrange(scan), in_scan, in_scan]), len(data) - 1)
        byte, marker = (
            bytes([rng.choice([0, 1, 0x11, 0x22, 0xFF, rng.randrange(256)])]),
            rng.choice(b"\xd0\xd3\xd9\xc4\xff"),
        )
        flip = bytes([data[at] ^ 1 << rng.randrange(8)])
        size, new = rng.choice([(1, byte), (1, flip), (1, flip), (0, byte), (3, b""), (2, bytes([0xFF, marker]))])
        data[at : at + size] = new
    return bytes(data)


def jpegs(rng, count):
    codings = [{}, {"optimize": True}, {"restart_marker_blocks": 5}, {"restart_marker_rows": 1}, {"progressive": True}]
    originals = [
        encode(picture(*size, channels), quality=96, subsampling=subsampling, exif=exif(rng.randint(1, 8)), **coding)
        for size in ((21, 30), (101, 123), (150, 90))
        for channels, subsampling in ((1, 0), (3, 0), (3, 1), (3, 2))
        for coding in codings
    ]
    files = [mutated(rng, rng.choice(originals)) for _ in range(count)]
    options = {"max_pixels": MAX_PIXELS, "adjust_orientation": False}
    start, end = np.array([0.375, 0.25]), np.array([0.75, 0.625])
    whole, _ = survivors(files, partial(fn.decoders.image, **options))
    windows, _ = survivors(files, partial(fn.decoders.image_slice, rel_start=start, rel_end=end, **options))
    survivors(files, lambda e: fn.resize(fn.decoders.image_random_crop(e, max_pixels=MAX_PIXELS), size=9))
    compared, wrong = 0, []
    for n in sorted(whole.keys() & windows.keys()):
        try:
            expected = with_pillow(files[n], upright=False)
        except Exception:
            continue
        compared += 1
        if not np.array_equal(whole[n], expected):
            wrong.append((n, "whole"))
        elif not np.array_equal(windows[n], window_of(expected, start, end)):
            wrong.append((n, "window"))
    assert not wrong, wrong
    assert count // 3 < compared < count


def chains(rng, count):
    for _ in range(count):
        kinds = ("crop", "pad", "flip", "resize", "region", "random")
        steps, files = [random_step(rng, kinds) for _ in range(rng.randint(1, 5))], random_files(rng, 6)
        fused, plain = (run_files(files, partial(apply_chain, steps), optimize=flag) for flag in (True, False))
        assert max(map(largest_difference, fused, plain)) <= 1, steps


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="PIL")  # about damaged metadata
    {"jpegs": jpegs, "chains": chains}[sys.argv[1]](random.Random(int(sys.argv[2])), int(sys.argv[3]))
