"""Fetching arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from pipeflow.custom import Context, Ragged, Spec
from pipeflow.types import Array
from pipeflow_operators.codecs import npy, packed_rows
from pipeflow_operators.readers.arrays import catalog, zeros
from pipeflow_operators.readers.arrays.catalog import Catalog, Key
from pipeflow_operators.readers.arrays.formats import Format
from pipeflow_operators.readers.arrays.region import RULES, Cut, Region, Window, read_strided
from pipeflow_operators.readers.rows.blocks import Blocks, Decoded
from pipeflow_operators.readers.rows.source import Rows, RowsSource, block_lookahead, is_damage, locate

LARGE_SAMPLE = 1 << 20  # from here on a Python call per sample costs nothing, and a copy does


@dataclass(frozen=True, kw_only=True, eq=False)
class ArrayReader(RowsSource):
    rules: ClassVar = RULES
    uploads: ClassVar = True

    format: Format
    keys: tuple[Key, ...]
    region: Region
    cropped: frozenset[str]  # the keys that the region applies to
    small_files: bool  # each is one .npy sample, best read whole and without an index

    def open(self) -> Rows:
        return SmallFiles(self) if self.small_files else Arrays(self)

    def cut(self, ctx: Context, shapes: Array, spec: Spec, arguments: dict[str, Array]) -> Cut:
        return self.region.cut(ctx, shapes, spec.dtype, self.storage.max_file_bytes, arguments)

    def crop(self, ctx: Context, batch: Ragged, spec: Spec, arguments: dict[str, Array]) -> Ragged:
        if not arguments:
            return batch
        cut = self.cut(ctx, batch.shapes, spec, arguments)
        ctx.map(lambda n: cut.fill(n, lambda window, target: np.copyto(target, batch[n][window])))
        ctx.stop_at_failures()
        return cut.output


class SmallFiles(Rows):
    def __init__(self, source: ArrayReader) -> None:
        super().__init__(source.found, np.ones(len(source.found.paths), np.int64), whole_files=True)
        self._source, self._warned = source, False
        packed_rows.prepare()

    def fetch(self, ctx: Context, indices: Array, /, *unnamed: None, **arguments: Array) -> Ragged:
        (spec,) = self._source.specs
        arrays = npy.decode(ctx, files := self.files.read(ctx, indices), spec, catalog.MODEL)
        if not self._warned and (stopped := zeros.stopped_files(files)):
            self._warned = True
            zeros.warn([self.name(indices[n]) for n in stopped])
        return self._source.crop(ctx, arrays, spec, arguments)


class Arrays(Rows):
    """Each key is read in one of three ways: from decoded blocks, as ranges of bytes, or sample by sample."""

    def __init__(self, source: ArrayReader) -> None:
        index = catalog.survey(source.found, source.format, source.keys)
        super().__init__(source.found, index["counts"], whole_files=all(key.axis is None for key in source.keys))
        self._source, self._counts, self._far = source, index["counts"], catalog.is_far(source.found)
        self._problems = dict(zip(index["bad"].tolist(), index["problems"].tolist(), strict=True))
        if index["stopped"].any():
            zeros.warn([self.files.name(file) for file in np.flatnonzero(index["stopped"]).tolist()])
        self._catalogs = [Catalog(key, index[str(n)], self._counts, self._far) for n, key in enumerate(source.keys)]
        self._blocked = [entry for entry in self._catalogs if entry.blocked]
        self._ranged = [
            entry
            for entry in self._catalogs
            if entry.plain and not entry.blocked and entry.key.name not in source.cropped
            if self._far or entry.sizes.mean() < LARGE_SAMPLE
        ]
        self._blocks = Blocks(self._decode, source.found.budget, source.scattered, 3 * len(self._blocked))
        ahead = [block_lookahead(source, len(self), entry.block_bounds[-1]) for entry in self._blocked]
        self.lookahead = max(self.files.lookahead if self._ranged else 0, min(ahead, default=0))

    def anticipate(self, indices: Array) -> None:
        files, rows = self.locate(indices)
        good = ~np.isin(files, list(self._problems))
        files, rows = files[good], rows[good]
        for entry in self._ranged:
            self.files.anticipate(*self._ranges(entry, files, rows))
        for entry in self._blocked:
            self._blocks.anticipate(self._places(entry, files, rows)[0])

    def close(self) -> None:
        super().close()
        self._blocks.close()
        self._source.format.close()

    def fetch(self, ctx: Context, indices: Array, /, *unnamed: None, **arguments: Array) -> tuple[Ragged, ...]:
        files, rows = self.locate(indices)
        if self._problems:
            ctx.require(~np.isin(files, list(self._problems)), lambda n: self._problems[files[n]])
        return tuple(
            self._fetch(ctx, entry, files, rows, arguments)
            if entry.key.name in self._source.cropped
            else self._verified(ctx, entry, files, self._fetch(ctx, entry, files, rows, {}))
            for entry in self._catalogs
        )

    def _verified(self, ctx: Context, entry: Catalog, files: Array, batch: Ragged) -> Ragged:
        if entry.unverified[files].any():
            ctx.map(lambda n: entry.verify(files[n], batch[n]), np.flatnonzero(entry.unverified[files]).tolist())
            ctx.stop_at_failures()
        return batch

    def _fetch(self, ctx: Context, entry: Catalog, files: Array, rows: Array, arguments: dict[str, Array]) -> Ragged:
        spec = entry.key.spec
        if entry.blocked:
            (batch,) = self._blocks.gather(ctx, *self._places(entry, files, rows), [spec])
            return self._source.crop(ctx, batch, spec, arguments)
        if entry in self._ranged:
            contents = self.files.read(ctx, *self._ranges(entry, files, rows))
            return Ragged.packed(contents.data.view(spec.dtype), entry.shapes[files])
        cut = self._source.cut(ctx, entry.shapes[files], spec, arguments)

        def read(n: int, window: Window, target: Array) -> None:
            self._read(entry, int(files[n]), int(rows[n]), window, target[None])

        self._each(ctx, lambda n: cut.fill(n, partial(read, n)))
        return cut.output

    def _each(self, ctx: Context, function: Callable[[int], None]) -> None:
        def guarded(n: int) -> None:
            try:
                if not ctx.cancelled[0]:
                    function(n)
            except Exception as error:
                ctx.fail(n, error)

        if self._far:  # there are too few workers to hide the wait for each request
            self._source.storage.each(guarded, range(ctx.size), self._source.found.paths)
        else:
            ctx.map(function)
        ctx.stop_at_failures()

    def _ranges(self, entry: Catalog, files: Array, rows: Array) -> tuple[Array, Array, Array]:
        return files, entry.offsets[files] + rows * entry.sizes[files], entry.sizes[files]

    def _places(self, entry: Catalog, files: Array, rows: Array) -> tuple[Array, Array]:
        """Each sample's block and its row in that. The keys' blocks are numbered in turn."""
        blocks, rows = np.divmod(rows, entry.block_rows[files])
        return (entry.block_bounds[files] + blocks) * len(self._blocked) + self._blocked.index(entry), rows

    def _decode(self, number: int) -> Decoded:
        entry = self._blocked[number % len(self._blocked)]
        file, block = map(int, locate(entry.block_bounds, np.array(number // len(self._blocked))))
        first, shape = block * int(entry.block_rows[file]), entry.shapes[file].tolist()
        count, spec = min(entry.block_rows[file], self._counts[file] - first), entry.key.spec
        if (size := int(count) * int(entry.sizes[file])) > (limit := self._source.storage.max_file_bytes):
            raise ValueError(f"its block has {size:,} bytes; the limit, max_file_bytes, is {limit:,}")
        samples = np.empty((count, *shape), object if entry.key.ragged else spec.dtype)
        problems = self._read_or_blame(entry, file, first, samples) if samples.size else {}
        if not entry.key.ragged:
            return [samples], problems
        samples[list(problems)] = [b""] * len(problems)
        cells = [np.frombuffer(cell, spec.dtype) if isinstance(cell, bytes) else cell for cell in samples]
        return [packed_rows.joined(cells, spec)], problems

    def _read_or_blame(self, entry: Catalog, file: int, first: int, samples: Array) -> dict[int, str]:
        """Fill `samples`, and say what is wrong with those that cannot be read. Halving finds the damaged chunks."""
        try:
            self._read(entry, file, first, tuple(slice(0, side) for side in entry.shapes[file].tolist()), samples)
        except Exception as error:
            if not (entry.decoded[file] and is_damage(error, self.files.path(file))):
                raise
            step = int(entry.steps[file])
            if not (half := -(-len(samples) // step) // 2 * step):
                return dict.fromkeys(range(len(samples)), str(error) or repr(error))
            earlier = self._read_or_blame(entry, file, first, samples[:half])
            later = self._read_or_blame(entry, file, first + half, samples[half:])
            return earlier | {half + row: problem for row, problem in later.items()}
        return {}

    def _read(self, entry: Catalog, file: int, first: int, window: Window, samples: Array) -> None:
        """Fill `samples` with that window of each sample from `first` on."""
        path, layout, axis = self.files.path(file), entry.layout(file), entry.key.axis
        if axis is None:
            target = samples[0, ...]
        else:
            window = (*window[:axis], slice(first, first + len(samples)), *window[axis:])
            target = np.moveaxis(samples, 0, axis)
        if entry.decoded[file]:
            return self._source.format.decode(path, entry.key.name, window, target)
        offset = layout.offset + sum(part.start * stride for part, stride in zip(window, layout.strides, strict=True))
        with self._source.storage.open(path, 1) as opened:
            read_strided(opened, offset, layout.dtype, layout.strides, target, self._far)
