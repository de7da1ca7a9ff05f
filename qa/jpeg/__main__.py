"""Decode every JPEG below a folder with the production kernels, whole and in a random crop, and compare with Pillow.

It uses a GPU if there is one, and otherwise the test device, which runs the kernels' bodies on the host.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from pipeflow import cuda
from qa.support.jpeg import decode_each, pillow_pixels

BATCH_SIZE = 16


def is_jpeg(path):
    with path.open("rb") as file:
        return file.read(2) == b"\xff\xd8"


def device():
    if cuda.obstacle() is None:
        return contextlib.nullcontext()
    from qa.support.emulator.device import EmulatedDevice
    from qa.support.emulator.nvjpeg import emulating

    return emulating(EmulatedDevice())


def verdict(path, whole, crop):
    """The word "exact", or a complaint. A file that Pillow refuses must be refused."""
    try:
        expected = pillow_pixels(path.read_bytes())
    except Exception:
        return "exact" if whole.error else "Pillow refuses it, but it was decoded"
    if error := whole.error or crop.error:
        return f"it was refused: {error}"
    (top, left), (height, width) = crop.start, crop.pixels.shape[:2]
    if not np.array_equal(whole.pixels, expected):
        return "the whole image differs"
    return (
        "exact" if np.array_equal(crop.pixels, expected[top : top + height, left : left + width]) else "a crop differs"
    )


def main():
    parser = argparse.ArgumentParser(prog="qa/run jpeg", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (paths := sorted(path for path in folder.rglob("*") if path.is_file() and is_jpeg(path))):
        sys.exit(f"there is no JPEG below {folder}")
    if obstacle := cuda.obstacle():
        print(f"The kernels run on the test device, because {obstacle}.")
    Image.MAX_IMAGE_PIXELS, exact, on_host = None, 0, 0
    for first in range(0, len(paths), BATCH_SIZE):
        chosen = paths[first : first + BATCH_SIZE]
        with device():  # a new one each time, since the test device never frees its memory
            wholes, crops = (decode_each([p.read_bytes() for p in chosen], crop_seed=seed) for seed in (None, first))
        for path, whole, crop in zip(chosen, wholes, crops, strict=True):
            found = verdict(path, whole, crop)
            exact, on_host = exact + (found == "exact"), on_host + (whole.on_host or crop.on_host)
            if found != "exact" or whole.on_host or crop.on_host:
                print(f"{path}: {found}{', on the host' * (whole.on_host or crop.on_host)}")
    print(f"{exact}/{len(paths)} exact, {on_host} left to the host")
    return exact < len(paths)


sys.exit(main())
