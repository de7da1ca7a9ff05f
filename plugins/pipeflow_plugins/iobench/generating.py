"""Writing random samples in DLIO's layout. A file that exists is never opened."""

import contextlib
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from pipeflow import PipeflowError
from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.readers.records.tfrecord import example_record
from pipeflow_plugins.iobench.ranks import Ranks
from pipeflow_plugins.iobench.settings import Contents

_EXPANSION = {"csv": 3.6}  # stored bytes for each byte of a sample, where that is well above 1
_DECIMALS = np.array([b",%d" % value for value in range(256)])


def generate(folder: Path, contents: Contents, ranks: Ranks) -> int:
    """Write this rank's share of the files, and give the bytes that all ranks wrote."""
    _check_room(folder, contents)
    ranks.barrier()  # or a slow rank would take a quick one's files for an older set
    written = 0
    for number, (split, path) in list(enumerate(_paths(folder, contents)))[ranks.rank :: ranks.size]:
        samples = _samples(contents, np.random.default_rng([contents.seed, number]))
        with _created(path) as file:
            if contents.format == "tfrecord":
                lines = _write_tfrecord(file, samples, math.isqrt(contents.sample_bytes))
                with _created(folder / "index" / split / f"{path.name}.idx") as index:
                    index.writelines(lines)
            else:
                _WRITERS[contents.format](file, samples)
        written += path.stat().st_size
    return sum(ranks.gather(written))


def _check_room(folder: Path, contents: Contents) -> None:
    for part in (*contents.counts, "index"):
        if found := next((path for path in (folder / part).rglob("*") if not path.is_dir()), None):
            raise PipeflowError(f"{folder} already holds data, such as {found}. Choose another folder, or empty it")
    samples = sum(contents.counts.values()) * contents.samples_per_file
    needed = samples * contents.sample_bytes * _EXPANSION.get(contents.format, 1)
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if needed > free:
        raise PipeflowError(f"the data needs about {needed / 1e9:,.1f} GB, but {folder} has {free / 1e9:,.1f} GB free")


def _paths(folder: Path, contents: Contents) -> Iterator[tuple[str, Path]]:
    def padded(number: int, count: int) -> str:
        return str(number).zfill(len(str(count)))

    for split, count in contents.counts.items():
        for n in range(count):
            subfolder = padded(n % contents.subfolders, contents.subfolders) if contents.subfolders > 1 else ""
            yield split, folder / split / subfolder / f"img_{padded(n, count)}_of_{count}.{contents.format}"


def _samples(contents: Contents, random: np.random.Generator) -> Array:
    """One file's `[samples, height, width]`."""
    deviation = contents.size_deviation / (2 * math.sqrt(contents.sample_bytes))
    sides = np.maximum(random.normal(math.isqrt(contents.sample_bytes), deviation, 2).astype(int), 1)
    return random.integers(256, size=(contents.samples_per_file, *sides), dtype=np.uint8)


@contextlib.contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is removed unless it is written whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("x+b")
    try:
        with file:
            yield file
    except BaseException:
        path.unlink()
        raise


def _interleaved(samples: Array) -> Array:
    """With the samples on the last axis."""
    return np.ascontiguousarray(np.moveaxis(samples, 0, -1))


def _write_hdf5(file: BinaryIO, samples: Array) -> None:
    with import_extra("h5py", "formats").File(file, "w") as arrays:
        arrays["records"], arrays["labels"] = samples, np.zeros(len(samples), np.int64)


def _write_csv(file: BinaryIO, samples: Array) -> None:
    """As pandas writes a frame: with a header row and an index column."""
    file.writelines(b",%d" % column for column in range(samples[0].size))
    for row, sample in enumerate(samples):
        file.write(b"\n%d%s" % (row, _DECIMALS[sample].tobytes().replace(b"\0", b"")))
    file.write(b"\n")


def _write_tfrecord(file: BinaryIO, samples: Array, side: int) -> list[bytes]:
    """Gives the lines of the file's index: each record's offset and size."""
    lines = []
    for sample in samples:
        record = example_record({"image": sample.tobytes(), "size": side})
        lines.append(b"%d %d\n" % (file.tell(), len(record)))
        file.write(record)
    return lines


_WRITERS: dict[str, Callable[[BinaryIO, Array], None]] = {
    "png": lambda file, samples: Image.fromarray(samples[0]).save(file, "PNG"),
    "jpeg": lambda file, samples: Image.fromarray(samples[0]).save(file, "JPEG"),
    "npy": lambda file, samples: np.save(file, _interleaved(samples)),
    "npz": lambda file, samples: np.savez(file, x=_interleaved(samples), y=np.zeros(len(samples), np.int64)),
    "hdf5": _write_hdf5,
    "csv": _write_csv,
}
