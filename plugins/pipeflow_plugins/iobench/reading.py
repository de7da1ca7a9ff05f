"""Finding a data set in DLIO's layout, and reading it."""

import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import pipeflow
from pipeflow import DatasetError, fn, tfrecord, types
from pipeflow_operators.storage import Storage, absolute, display, join
from pipeflow_plugins.iobench.ranks import Ranks
from pipeflow_plugins.iobench.settings import FORMATS, IMAGES

_SUFFIX = re.compile(rf"\.({'|'.join(FORMATS)})$|\.(csv)\.(?:gz|bz2|xz|zip)$")


@dataclass(frozen=True)
class Split:
    """The training or the validation files."""

    format: str
    paths: list[str]
    indexes: list[str] | None = None  # of TFRecord files, which would otherwise be read once more to find the records

    @classmethod
    def find(cls, folder: str, name: str) -> Self:
        """The files at any depth of `folder`/`name`, whose suffix gives the format."""
        storage, place = Storage(), join(absolute(folder), name)
        found: dict[str, list[str]] = {}
        for path in storage.walk(place) if storage.exists(place) else ():
            if match := _SUFFIX.search(path):
                found.setdefault(match[1] or match[2], []).append(join(place, path))
        if not found:
            raise DatasetError(f"{display(place)} has no {', '.join(FORMATS)} files; iobench generate writes them")
        if len(found) > 1:
            raise DatasetError(f"{display(place)} has files of several formats: {', '.join(found)}")
        return cls.of(folder, name, *found.popitem())

    @classmethod
    def of(cls, folder: str, name: str, format: str, paths: Sequence[str]) -> Self:
        if format not in FORMATS:
            raise DatasetError(f"the format {format} cannot be read; use one of {', '.join(FORMATS)}")
        paths = sorted(paths, key=os.path.basename)  # in the order of their numbers, whatever their sub-folders
        if format == "tfrecord":
            storage = Storage()
            indexes = [join(absolute(folder), f"index/{name}/{os.path.basename(path)}.idx") for path in paths]
            if len(set(indexes)) == len(paths) and all(storage.each(storage.exists, indexes, indexes)):
                return cls(format, paths, indexes)
        return cls(format, paths)

    def stored_bytes(self) -> int:
        return sum(stamp.size for stamp in Storage().stamps(self.paths))

    def samples(self, **options: Any) -> list[pipeflow.DataNode]:
        """The nodes that read and decode the samples. `options` are the reader's."""
        if self.format in IMAGES:
            encoded, _ = fn.readers.file(files=self.paths, **options)
            return [fn.decoders.image(encoded, output_type=types.ANY_DATA)]
        if self.format == "tfrecord":
            features = {"image": tfrecord.FixedLenFeature((), tfrecord.string)}
            return [
                fn.readers.tfrecord(path=self.paths, index_path=self.indexes, features=features, **options)["image"]
            ]
        if self.format == "csv":
            return [fn.readers.csv(files=self.paths, ragged=True, dtype=types.UINT8, **options)]
        if self.format == "npy":
            return [fn.readers.numpy(files=self.paths, sample_axis=-1, **options)]
        if self.format == "npz":
            return [fn.readers.npz(files=self.paths, keys="x", sample_axis=-1, **options)["x"]]
        # Later versions of DLIO split a sample over records_0, records_1 and so on.
        return list(fn.readers.hdf5(files=self.paths, keys=r"records(_\d+)?", sample_axis=0, **options).values())


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How one rank reads a split."""

    split: Split
    ranks: Ranks
    batch_size: int
    threads: int  # 0 reads each batch only when it is asked for
    prefetch: int
    framework: str
    shuffle: bool = False
    seed: int = 0
    last_batch: Literal["partial", "drop"] = "drop"
    least_samples: int = 1

    def loader(self, epoch: int) -> pipeflow.Loader:
        """A loader of tuples, for one epoch: some readers keep decoded blocks, so a second could skip storage."""
        depth = self.prefetch if self.threads else 0
        order = {"random_shuffle": self.shuffle, "shard_id": self.ranks.rank, "num_shards": self.ranks.size}
        with pipeflow.Pipeline(self.batch_size, max(1, self.threads), seed=0, prefetch_queue_depth=depth) as pipe:
            pipe.set_outputs(tuple(self.split.samples(seed=self.seed, **order)))
        (samples,) = pipe.epoch_size().values()
        if samples < self.least_samples:
            raise DatasetError(f"the workload expects {self.least_samples:,} samples, but the files hold {samples:,}")
        if self.last_batch == "drop" and samples < self.batch_size * self.ranks.size:
            needed = f"a step takes {self.batch_size:,} on each of {self.ranks.size} rank(s)"
            raise DatasetError(f"there are {samples:,} samples, but {needed}. Lower the batch size")
        module = pipeflow if self.framework == "none" else importlib.import_module(f"pipeflow_plugins.{self.framework}")
        loader: pipeflow.Loader = module.Loader(pipe, self.last_batch)
        loader.set_epoch(epoch)
        return loader

    def renewed(self, loader: pipeflow.Loader, epoch: int) -> pipeflow.Loader:
        """A loader for another epoch: the same one, with its threads and buffers, if it keeps no decoded blocks."""
        format, (samples,) = self.split.format, loader.pipe.epoch_size().values()
        if format == "csv" or (format != "tfrecord" and samples > len(self.split.paths)):
            loader.close()
            return self.loader(epoch)
        loader.set_epoch(epoch)
        return loader
