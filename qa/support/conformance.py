"""Running the examples in the operators' docstrings, on either device."""

import atexit
import functools
import importlib
import pkgutil
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import pipeflow
from pipeflow import Loader, Pipeline, fn, pipeline_def, types
from pipeflow.core.spec import Spec
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit
from qa.support import datasets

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


def _boxes(n):
    corners = np.random.default_rng(n).uniform(0.05, 0.45, (n % 3 + 1, 4))
    return (corners + np.array([0, 0, 0.5, 0.5])).astype(np.float32)


def _audio(n):
    t = np.arange(1500 + 311 * n)
    return (0.5 * np.sin(t * (0.05 + t * 1e-4 * n)) + np.random.default_rng(n).normal(0, 0.02, len(t))).astype("f4")


# What examples may name beside `encoded`, `labels` and `images`: the layout, and sample n. Boxes are relative ltrb.
MADE_UP = {
    "squares": ("HWC", lambda n: picture(16, 16, seed=n)),
    "masks": ("HW", lambda n: picture(*FILES[n][:2], 1, n, noise=0)[..., 0] // 100),
    "clips": ("FHWC", lambda n: np.stack([picture(9 + n, 14 - n, seed=9 * n + f) for f in range(2 + n % 3)])),
    "volumes": ("DHWC", lambda n: np.stack([picture(8 + n, 12 - n, 2, seed=9 * n + d) for d in range(4 + n % 3)])),
    "audio": ("", _audio),
    "boxes": ("", _boxes),
    "box_labels": ("", lambda n: np.arange(1, n % 3 + 2, dtype=np.int32)),
    "points": ("", lambda n: _boxes(n).reshape(-1, 2)),
}


@dataclass(frozen=True)
class Given(Operator):
    """Sample n of an epoch is `make(n)`."""

    layout: str
    make: Callable

    def infer(self, *inputs):
        return Spec(self.make(0).dtype, self.make(0).ndim, self.layout)

    def run_cpu(self, ctx, *inputs):
        return ctx.stack([self.make(n) for n in ctx.samples.picks.tolist()])


def made_up(labels):
    return {name: emit(Given(*recipe), labels) for name, recipe in MADE_UP.items()}


def run_on(graph, *inputs, layout="", device="cpu", **settings):
    """One batch of `graph(*nodes)`, where each input is a list of arrays. `layout` is one for all, or one for each.

    Gives a list of NumPy samples, or a tuple of those if the graph returns several nodes.
    """
    layouts = [layout] * len(inputs) if isinstance(layout, str) else layout
    with Pipeline(**{"batch_size": len(inputs[0]), "num_threads": 2, "seed": 7, **settings}) as pipe:
        nodes = [
            emit(Given(axes, lambda n, s=samples: s[n % len(s)])) for samples, axes in zip(inputs, layouts, strict=True)
        ]
        result = graph(*(node.gpu() if device == "gpu" else node for node in nodes))
        pipe.set_outputs(result)
    with closing(pipe):
        outputs = tuple([np.array(sample) for sample in batch.as_cpu()] for batch in pipe.run())
    return outputs if isinstance(result, tuple | list) else outputs[0]


@functools.cache
def example_data():
    """The folder that examples call `{data}`. Each data set in it has `len(FILES)` samples."""
    folder = Path(tempfile.mkdtemp(prefix="pipeflow-examples-"))
    atexit.register(shutil.rmtree, folder)
    for module in pkgutil.iter_modules(datasets.__path__, f"{datasets.__name__}."):
        importlib.import_module(module.name).write_examples(folder)
    return folder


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
        names = {"fn": fn, "types": types, "root": root, "device": device, "np": np, "pipeflow": pipeflow}
        names |= {"encoded": encoded, "labels": labels, "images": images}
        names |= {name: node.gpu() if device == "gpu" else node for name, node in made_up(host_labels).items()}
        if isinstance(expression, str) and "{data}" in expression:
            names["data"] = example_data()
        outputs = expression(names) if callable(expression) else eval(expression, names)
        outputs = list(outputs.values()) if isinstance(outputs, dict) else outputs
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
