"""Random chains of image operators, and files to run them on."""

import numpy as np

from pipeflow import fn, types
from qa.support.conformance import picture
from qa.support.imaging import encode, exif

FILTERS = [types.INTERP_NN, types.INTERP_LINEAR, types.INTERP_CUBIC, types.INTERP_LANCZOS3]


def random_files(rng, count):
    """JPEGs and PNGs of any orientation, from one pixel up. `rng` is a `random.Random`."""
    files = []
    for n in range(count):
        height, width = (rng.choice([1, 2, 3, 16, 17, 40, 75, 110]) for _ in range(2))
        pixels, tags = picture(height, width, rng.choice([1, 3, 3]), seed=n), exif(rng.randint(1, 8))
        files.append(encode(pixels, rng.choice(["JPEG", "JPEG", "PNG"]), quality=95, exif=tags))
    return files


def random_step(rng, kinds=("crop", "pad", "flip", "resize", "region", "random", "normalize", "cast")):
    """An operator's name and its arguments. One that is a function makes a node when it is called."""
    size = rng.randint(1, 60), rng.randint(1, 60)
    place = {"crop_pos_y": rng.choice([0, 1, rng.random()]), "crop_pos_x": lambda: fn.random.uniform(range=(0, 1))}
    filters = {"interp_type": rng.choice(FILTERS), "antialias": rng.random() < 0.7}
    start, end = ((rng.uniform(-0.5, 1.5), rng.uniform(-0.5, 1.5)) for _ in range(2))
    return {
        "crop": ("crop", {"crop": size, "out_of_bounds_policy": "trim_to_shape", **place}),
        "pad": ("crop", {"crop": size, "out_of_bounds_policy": "pad", "fill_values": rng.randint(0, 255), **place}),
        "flip": ("flip", {"horizontal": fn.random.coin_flip, "vertical": fn.random.coin_flip}),
        "resize": ("resize", {"size": (size[0], size[1] * rng.choice([1, 1, -1])), **filters}),
        "region": ("resize", {"size": size, "roi_start": start, "roi_end": end, "roi_relative": True, **filters}),
        "random": ("random_resized_crop", {"size": size, **filters}),
        "normalize": (
            "crop_mirror_normalize",
            {
                "mean": rng.randint(-20, 60),
                "std": rng.choice([1, 1.3, 2]),  # no gain, so that one level stays one level
                "dtype": rng.choice([types.UINT8, types.FLOAT, types.FLOAT16]),
                "output_layout": rng.choice(["CHW", "HWC"]),
                "mirror": fn.random.coin_flip,
            },
        ),
        "cast": ("cast", {"dtype": rng.choice([types.UINT8, types.INT8, types.FLOAT])}),
    }[rng.choice(kinds)]


def apply_chain(steps, encoded):
    images = fn.decoders.image(encoded)
    for name, arguments in steps:
        images = getattr(fn, name)(images, **{key: v() if callable(v) else v for key, v in arguments.items()})
    return images


def largest_difference(first, second):
    assert (first.dtype, first.shape) == (second.dtype, second.shape)
    return np.abs(first.astype(float) - second).max(initial=0)
