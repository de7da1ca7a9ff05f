"""Seeded fuzzing of the decoders: `NUMBA_BOUNDSCHECK=1 python -m qa.support.fuzz SEED TARGET=COUNT...`.

A target returns how many inputs met each fate. Round n of a run is also the first round of the seed SEED + n.
"""

import faulthandler
import io
import json
import math
import os
import random
import resource
import subprocess
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np

from pipeflow import fn, types
from qa.support import ROOT, damage
from qa.support.chains import apply_chain, largest_difference, random_files, random_step
from qa.support.conformance import picture
from qa.support.fences import decode_fenced
from qa.support.imaging import UPRIGHT, encode, run_files, survivors, window_of, with_pillow

MAX_PIXELS = 500_000
ROUND, ROUND_SECONDS, MEMORY_BYTES = 1000, 300, 2 << 30


def fuzz(seed, **counts):
    """Run targets in a process of their own, with bounds checks, and return their results."""
    command = [sys.executable, "-m", __name__, str(seed), *(f"{name}={count}" for name, count in counts.items())]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")
    # An exception in a C callback is only printed.
    assert result.returncode == 0 and "Exception ignored" not in result.stderr, result.stderr[-20_000:]
    return json.loads(result.stdout)


def decoded(files, graph):
    """The good samples by position. The others must have been refused, not have run out of memory."""
    good, bad = survivors(files, graph, batch_size=64)
    assert sorted([*good, *bad]) == list(range(len(files)))
    assert not (greedy := [files[n] for n, error in bad.items() if isinstance(error.__cause__, MemoryError)]), greedy[0]
    return good


def images(make, rng, count):
    """What both we and Pillow decode is the same, and a window is a part of the whole."""
    files, options = make(rng, count), {"max_pixels": MAX_PIXELS, "adjust_orientation": False}
    start, end = np.array([0.375, 0.25]), np.array([0.75, 0.625])
    whole = decoded(files, partial(fn.decoders.image, **options))
    windows = decoded(files, partial(fn.decoders.image_slice, rel_start=start, rel_end=end, **options))
    shortcuts = {"max_pixels": MAX_PIXELS, "reduced_scale": True, "cache_size": 0.5}
    decoded(files, lambda encoded: fn.resize(fn.decoders.image_random_crop(encoded, **shortcuts), size=9))
    decoded(files, fn.peek_image_shape)
    fates = Counter(refused=count - len(whole), fenced=sum(decode_fenced(rng, data, MAX_PIXELS) for data in files))
    for n, image in whole.items():
        assert n not in windows or np.array_equal(windows[n], window_of(image, start, end)), (n, "window")
        try:
            expected = with_pillow(files[n], upright=False)
        except Exception:
            fates["only ours"] += 1
        else:
            fates["compared"] += 1
            turns = UPRIGHT.values() if files[n].startswith(b"II") else [UPRIGHT[1]]  # Pillow turns every TIFF
            assert any(np.array_equal(turn(image), expected) for turn in turns), (n, files[n][:2000])
    return fates


def exifs(rng, count):
    """Valid EXIF is followed, and damaged EXIF at worst turns the image: it never costs the sample."""
    stored = {kind: with_pillow(encode(picture(5, 7), kind)) for kind in ("JPEG", "PNG", "WEBP")}
    cases = [(rng.choice(["JPEG", *stored]), rng.randint(1, 8), rng.random() < 0.3) for _ in range(count)]
    files = []
    for kind, orientation, valid in cases:
        block = damage.exif_block(rng, orientation)
        block = block if valid else damage.scrambled(rng, block)[: rng.choice([None, rng.randrange(len(block))])]
        files.append(encode(picture(5, 7), kind, exif=b"Exif\0\0" + block))
    good = decoded(files, fn.decoders.image)
    for n, (kind, orientation, valid) in enumerate(cases):
        turns = [UPRIGHT[orientation]] if valid else UPRIGHT.values()
        assert n in good and any(np.array_equal(good[n], turn(stored[kind])) for turn in turns), (n, files[n])
    return Counter(compared=count, fenced=sum(decode_fenced(rng, data, MAX_PIXELS) for data in files))


def npys(rng, count):
    files = damage.npys(rng, count)
    good = decoded(files, partial(fn.decoders.numpy, dtype=types.FLOAT64, ndim=2))
    fates = Counter(refused=count - len(good))
    for n, array in good.items():
        try:
            expected = np.load(io.BytesIO(files[n]))
        except Exception:
            fates["only ours"] += 1
        else:
            fates["compared"] += 1
            assert np.array_equal(array, expected, equal_nan=True), (n, files[n])
    return fates


def raws(rng, count):
    """A file holds a claimed shape, and then the pixels. It is decoded if, and only if, the two agree."""
    dtype = np.dtype(rng.choice(["u1", "u2", "f4"]))
    true = [[rng.randint(1, 4) for _ in range(3)] for _ in range(count)]
    wrong = [-1, -2, 2**16, 2**31 - 1, -(2**31), *range(5)]
    claims = [[rng.choice(wrong) if rng.random() < 0.2 else side for side in shape] for shape in true]
    bodies = [rng.randbytes(math.prod(shape) * dtype.itemsize * (rng.random() < 0.9)) for shape in true]

    def graph(data):
        shape = fn.reinterpret(data[:12], dtype=types.INT32)
        return fn.decoders.image_raw(data[12:], height=shape[0], width=shape[1], channels=shape[2], dtype=dtype)

    good = decoded([np.int32(shape).tobytes() + body for shape, body in zip(claims, bodies, strict=True)], graph)
    assert {n: (list(image.shape), image.tobytes()) for n, image in good.items()} == {
        n: (shape, body)
        for n, (shape, body) in enumerate(zip(claims, bodies, strict=True))
        if min(shape) > 0 and math.prod(shape) * dtype.itemsize == len(body)
    }
    return Counter(compared=len(good), refused=count - len(good))


def chains(rng, count):
    for _ in range(count):
        kinds = ("crop", "pad", "flip", "resize", "region", "random")
        steps, files = [random_step(rng, kinds) for _ in range(rng.randint(1, 5))], random_files(rng, 6)
        fused, plain = (run_files(files, partial(apply_chain, steps), optimize=flag) for flag in (True, False))
        assert max(map(largest_difference, fused, plain)) <= 1, steps
    return Counter(compared=count)


TARGETS = {make.__name__: partial(images, make) for make in (damage.jpegs, damage.pngs, damage.other_images)}
TARGETS |= {target.__name__: target for target in (exifs, npys, raws, chains)}


def run(target, seed, count):
    fates = Counter()
    for number, done in enumerate(range(0, count, ROUND), seed):
        print(f"{target}, seed {number}", file=sys.stderr)
        faulthandler.dump_traceback_later(ROUND_SECONDS, exit=True)
        fates += TARGETS[target](random.Random(number), min(ROUND, count - done))
    assert fates["compared"] > count // 20, f"too little gets past the first checks: {fates}"
    return fates


if __name__ == "__main__":
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    warnings.simplefilter("ignore")  # about damaged metadata
    plan = (word.split("=") for word in sys.argv[2:])
    print(json.dumps({target: run(target, int(sys.argv[1]), int(count)) for target, count in plan}))
