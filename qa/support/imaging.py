"""Making image files, reading them with Pillow, and running operators over them."""

import io
import struct
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeflow import SampleWarning, fn, pipeline_def, types
from qa.support.conformance import one_epoch

PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # as stored, by colour type
# By EXIF orientation, from the standard's table of where the stored first row and first column lie.
UPRIGHT = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[:, ::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[::-1],
}


def encode(image, kind="JPEG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_file(chunks):
    """From pairs of a kind and a body."""
    parts = (struct.pack(">I", len(b)) + kind + b + struct.pack(">I", zlib.crc32(kind + b)) for kind, b in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def with_pillow(data, mode="RGB", upright=True):
    """Pillow's HWC pixels, except that 16-bit grey is scaled where Pillow would clip it."""
    with warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(data))
        image = ImageOps.exif_transpose(image) if upright else image
        if image.mode.startswith("I"):
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        return np.atleast_3d(np.asarray(image.convert(mode)))


def pipeline_over(paths, graph, reader=None, **settings):
    """A pipeline that gives each file's position and `graph(encoded)`."""

    @pipeline_def(**{"batch_size": 16, "num_threads": 2, "seed": 3, **settings})
    def define():
        encoded, positions = fn.readers.file(files=paths, **reader or {})
        outputs = graph(encoded)
        return positions, *(outputs if isinstance(outputs, tuple) else [outputs])

    return define()


def write_files(folder, files):
    paths = {data: Path(folder) / f"{n}.jpg" for n, data in enumerate(files)}  # whatever their format
    for data, path in paths.items():
        path.write_bytes(data)
    return [paths[data] for data in files]


def run_files(files, graph=fn.decoders.image, **settings):
    """The samples of `graph(encoded)` for files given as bytes: one list, or one for each of several outputs."""
    with tempfile.TemporaryDirectory() as folder:
        _, *outputs = one_epoch(pipeline_over(write_files(folder, files), graph, **settings))
    return outputs[0] if len(outputs) == 1 else outputs


def survivors(files, graph=fn.decoders.image, **settings):
    """The good files' samples and the bad files' errors, each by position."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=SampleWarning):
        pipe = pipeline_over(write_files(folder, files), graph, on_error="skip", error_budget=len(files), **settings)
        positions, samples = one_epoch(pipe)
    good = {position.item(): sample for position, sample in zip(positions, samples, strict=True)}
    return good, {error.index: error for error in pipe.failures}


def run_array(array, graph, layout="HWC", **settings):
    """`graph(node)` for one array."""
    define = pipeline_def(lambda: graph(types.Constant(array, dtype=array.dtype, layout=layout)), batch_size=1)
    pipe = define(num_threads=1, **settings)
    try:
        return np.array(pipe.run()[0].at(0))
    finally:
        pipe.close()


def random_window(encoded, **options):
    """A decoded window whose edges fall anywhere, and the fractions (x, y) that placed them. See `window_of`."""
    start, end = fn.random.uniform(range=(0, 0.5), shape=2), fn.random.uniform(range=(0.5, 1), shape=2)
    return fn.decoders.image_slice(encoded, rel_start=start, rel_end=end, **options), start, end


def window_of(image, start, end):
    (left, top), (right, bottom) = (
        np.floor(np.float32(v * image.shape[1::-1]).astype(float) + 0.5).astype(int) for v in (start, end)
    )
    return image[top:bottom, left:right]
