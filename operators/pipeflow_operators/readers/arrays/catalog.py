"""What is known of one key's array in every file, and the way of reading that suits it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np

from pipeflow.custom import Spec, progress
from pipeflow.types import Array
from pipeflow_operators.codecs import npy
from pipeflow_operators.readers.arrays import zeros
from pipeflow_operators.readers.arrays.formats import Format, Member, Npz, naming
from pipeflow_operators.readers.rows.source import Found, is_damage
from pipeflow_operators.storage import Index, cached_index, is_url

MODEL = "the first file's"

_SHORT_RUN = 1 << 14  # reading fewer adjacent bytes than this mostly costs the call
_SMALL_REQUEST = 1 << 16
_BLOCK, _LARGEST_BLOCK = 1 << 22, 1 << 28
_RAGGED_BLOCK = 256
_FIELDS = 6  # a file's row is: offset, Fortran order, swapped bytes, unit on the sample axis or 0, two CRCs; the shape


@dataclass(frozen=True)
class Key:
    """One of a reader's outputs."""

    name: str
    stored: Spec  # of the whole array
    axis: int | None  # along which the samples lie
    ragged: bool

    @classmethod
    def of(cls, name: str, member: Member, axis: int | None) -> "Key":
        stored = member.layout.spec
        with naming(name):
            if axis is not None and not (isinstance(axis, int | np.integer) and -stored.ndim <= axis < stored.ndim):
                raise ValueError(f"sample_axis is {axis!r}, but the shape is {member.layout.shape}")
            if member.ragged and axis is None:
                raise ValueError("its elements vary in length, so they must be the samples: give sample_axis=0")
        return cls(name, stored, None if axis is None else int(axis) % stored.ndim, member.ragged)

    @property
    def spec(self) -> Spec:
        return Spec(self.stored.dtype, self.stored.ndim - (self.axis is not None) + self.ragged)

    def row(self, member: Member) -> list[int]:
        layout = member.layout
        if (layout.spec, member.ragged) != (self.stored, self.ragged):
            with naming(self.name):
                raise npy.mismatch(layout.spec, self.stored, MODEL)
        unit = 0 if member.unit is None else 1 if self.axis is None else max(1, member.unit[self.axis])
        return [layout.offset, layout.fortran, not layout.dtype.isnative, unit, *member.crc, *layout.shape]


def survey(found: Found, kind: Format, keys: Sequence[Key]) -> Index:
    """For key n, a table named "n" with a row per file; and each file's sample count, and what is wrong with it."""

    def build() -> Index:
        tables = [np.zeros((len(found.paths), _FIELDS + key.stored.ndim), np.int64) for key in keys]
        counts, stopped, problems = np.ones(len(found.paths), np.int64), np.zeros(len(found.paths), bool), {}

        def look(file: int) -> None:
            try:
                members = kind.members(found.paths[file], [key.name for key in keys])
                counts[file] = count_samples(keys, members)
                for table, key, member in zip(tables, keys, members, strict=True):
                    table[file] = key.row(member)
                if not isinstance(kind, Npz):  # whose table of contents is at its end
                    with found.storage.open(found.paths[file], 1) as opened:
                        stopped[file] = _seems_stopped(opened, members, int(counts[file]))
            except Exception as error:
                if not is_damage(error, found.paths[file]):
                    raise
                problems[file] = str(error) or repr(error)  # if its samples cannot be counted, it stands for one
            bar.update()

        with progress("reading the headers of arrays", len(found.paths)) as bar:
            found.storage.each(look, range(len(found.paths)), found.paths)
        bad = {"bad": np.array(list(problems), np.int64), "problems": np.array(list(problems.values()), str)}
        return {"counts": counts, "stopped": stopped} | bad | {str(n): table for n, table in enumerate(tables)}

    settings = type(kind).__name__, 4, keys, found.storage.max_file_bytes
    return cached_index(found.storage, settings, found.paths, build)


def _seems_stopped(file: BinaryIO, members: Sequence[Member], samples: int) -> bool:
    tail = zeros.tail(file)
    stored = (zeros.cut_into(file, tail, member.layout, samples) for member in members if member.unit is None)
    return any(stored) or any(member.slack and len(tail) > member.slack for member in members)


def count_samples(keys: Sequence[Key], members: Sequence[Member]) -> int:
    shapes = [(key, member.layout.shape) for key, member in zip(keys, members, strict=True)]
    counts = {k.name: 1 if k.axis is None else shape[k.axis] for k, shape in shapes if len(shape) == k.stored.ndim}
    if len(set(counts.values())) > 1:
        raise ValueError(f"its arrays differ in their numbers of samples, {counts}; choose keys or a sample_axis each")
    return next(iter(counts.values()), 1)


class Catalog:
    def __init__(self, key: Key, table: Array, counts: Array, far: bool) -> None:
        self.key, self._table, self._counts = key, table, counts
        self.offsets, fortran, swapped, units, self._crc_before, self._crc = table[:, :_FIELDS].T
        # Those whose one sample is all the bytes that a CRC covers, until they have passed it.
        self.unverified = (self._crc >= 0) & (counts == 1) & (fortran == 0) & (swapped == 0)
        sides = table[:, _FIELDS:]
        self.decoded = units > 0
        self.shapes = sides if key.axis is None else np.delete(sides, key.axis, axis=1)  # of the samples
        self.sizes = self.shapes.prod(axis=1) * key.stored.dtype.itemsize
        runs = self.sizes  # how many of a sample's bytes are adjacent
        if key.axis is not None:
            inner = np.where(fortran, sides[:, : key.axis].prod(axis=1), sides[:, key.axis + 1 :].prod(axis=1))
            runs = np.where(counts > 1, inner * key.stored.dtype.itemsize, self.sizes)
        # A sample is then one range of its file, which needs no conversion.
        self.plain = not (self.decoded | (fortran | swapped).astype(bool) | (runs < self.sizes)).any()

        # Blocks pay if getting one sample costs as much as getting its neighbours too.
        interleaved = ~self.decoded & (runs < self.sizes) & (runs < (_SMALL_REQUEST * 16 if far else _SHORT_RUN))
        slow_calls = (self.decoded | far) & (self.sizes < _SMALL_REQUEST)
        self.blocked = key.ragged or bool(((counts > 1) & ((units > 1) | interleaved | slow_calls)).any())
        self.steps = steps = np.maximum(units, 1)  # the fewest samples that can be decoded
        rows = np.where(interleaved, _LARGEST_BLOCK, _BLOCK) // np.maximum(self.sizes * steps, 1)
        self.block_rows = np.full(len(counts), _RAGGED_BLOCK) if key.ragged else np.maximum(rows, 1) * steps

    @cached_property
    def block_bounds(self) -> Array:
        """The number of each file's first block."""
        return np.cumsum([0, *(-(-self._counts // self.block_rows)).tolist()])

    def verify(self, file: int, sample: Array) -> None:
        if zlib.crc32(sample.reshape(-1).view(np.uint8).data, int(self._crc_before[file])) != self._crc[file]:
            raise ValueError(f"the array {self.key.name!r} fails its checksum; the file is damaged")
        self.unverified[file] = False

    def layout(self, file: int) -> npy.Layout:
        offset, fortran, swapped, _, _, _, *shape = self._table[file].tolist()
        dtype = self.key.stored.dtype
        return npy.Layout(dtype.newbyteorder() if swapped else dtype, tuple(shape), bool(fortran), offset)


def is_far(found: Found) -> bool:
    return any(map(is_url, found.paths))
