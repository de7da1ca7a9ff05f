"""Running the examples in the operators' docstrings, on either device."""

from pathlib import Path

import numpy as np
from PIL import Image

from pipeflow import Loader, fn, pipeline_def, types

# Height, width and format. The largest JPEG is big enough for pipeflow's own Huffman stage.
FILES = [
    (37, 53, "jpg"),
    (1, 1, "png"),
    (120, 97, "jpg"),
    (2, 61, "png"),
    (1, 1, "jpg"),
    (45, 3, "jpg"),
    (24, 24, "bmp"),
]


def picture(height, width, channels=3, seed=0, noise=40):
    """Waves with noise on top: no two pixels' surroundings are alike, and the values reach both 0 and 255."""
    rng = np.random.default_rng([seed, height, width])
    y, x, c = np.ogrid[:height, :width, :channels]
    waves = 128 + 110 * np.sin(y / 5 + c + seed) * np.cos(x / 7 - 2 * c)
    return (waves + rng.normal(0, noise, waves.shape)).clip(0, 255).astype(np.uint8)


def make_folder(path):
    """Fill `path` with three class folders of small images that differ in size, and return it."""
    for n, (height, width, extension) in enumerate(FILES):
        folder = Path(path) / f"class{n // 3}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(height, width, seed=n)).save(folder / f"{n}.{extension}", quality=95)
    return path


def one_epoch(pipe):
    """For each output, its samples as NumPy arrays. Closes the pipeline."""
    with Loader(pipe) as loader:
        batches = list(loader)
    return [[np.array(sample) for batch in output for sample in batch] for output in zip(*batches, strict=True)]


def run_example(expression, root, device="cpu", **pipeline_settings):
    """One epoch of an expression over a folder: a list of outputs, each a list of NumPy samples.

    `expression` is source text, or a function from the dict of names to nodes. Images are always decoded on the CPU,
    so that both devices start from the same pixels.
    """

    @pipeline_def(**{"batch_size": 4, "num_threads": 2, "seed": 7, **pipeline_settings})
    def example():
        encoded, host_labels = fn.readers.file(file_root=root)
        images, labels = fn.decoders.image(encoded), host_labels
        if device == "gpu":
            images, labels = images.gpu(), labels.gpu()
        names = {"fn": fn, "types": types, "root": root, "device": device}
        names |= {"encoded": encoded, "labels": labels, "images": images}
        outputs = expression(names) if callable(expression) else eval(expression, names)
        # The labels give an epoch to examples that read nothing.
        return host_labels, *(outputs if isinstance(outputs, tuple | list) else [outputs])

    return one_epoch(example())[1:]


def assert_same(actual, expected, tolerance=0.0):
    """Compare two lists of samples: their count, dtypes, shapes and values."""
    assert len(actual) == len(expected)
    for n, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"sample {n}"
        if tolerance:
            np.testing.assert_allclose(ours.astype(float), theirs, rtol=0, atol=tolerance, err_msg=f"sample {n}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"sample {n}")
