"""Decoded blocks of rows, kept so that none is decoded once per row: in memory, and then in a temporary file."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from pipeflow.custom import Context, Ragged, Spec, address, log
from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.codecs import packed_rows
from pipeflow_operators.readers.rows.dense import Dense, gather_dense, prepare_dense
from pipeflow_operators.storage.disk import cache_folder

Decoded: TypeAlias = tuple[Sequence[packed_rows.Column], Mapping[int, str]]  # and what is wrong with each bad row

_DISK_RESERVE = 1 << 30
_ATTEMPTS = 3  # at reading a batch back from the disk


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Room for decoded blocks.

    Args:
        memory_bytes: How much memory may keep decoded blocks, such as row groups and compressed arrays.
        spill_bytes: How much of the cache directory's disk may keep those that a shuffled epoch cannot fit in memory.
            By default, all but the last GiB.
    """

    memory_bytes: int = 1 << 30
    spill_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("memory_bytes", self.memory_bytes), ("spill_bytes", self.spill_bytes or 0)):
            if not hasattr(value, "__float__") or not value >= 0:
                raise ValueError(f"{name} must be a number, at least 0, not {value!r}")


@dataclass(frozen=True)
class _Block:
    data: Array | None  # None if the records are in the spill file
    bounds: Array
    problems: Mapping[int, str]
    place: tuple[int, int, int]  # where the records, the bounds and the checksums are; only the file has checksums
    checksums: Array | None = None

    @classmethod
    def of(cls, columns: Sequence[packed_rows.Column], problems: Mapping[int, str]) -> "_Block":
        data, bounds = packed_rows.pack(columns)
        return cls(data, bounds, problems, (address(data), address(bounds), 0))

    @property
    def size(self) -> int:
        return int(self.bounds[-1]) + self.bounds.nbytes


_Kept: TypeAlias = _Block | Dense


class Blocks:
    """`decode(n)` gives block n. One that fails is not tried again until the next epoch.

    Reading in order, the blocks used longest ago make room, though the latest `least` always stay. A scattered order,
    or one that turns out to come back to a block within an epoch, sends those that do not fit to disk instead.
    """

    def __init__(self, decode: Callable[[int], Decoded], budget: Budget, scattered: bool, least: int = 3) -> None:
        self._decode, self._budget, self._scattered, self._least = decode, budget, scattered, least
        self._lock = threading.Lock()
        self._resident: OrderedDict[int, _Kept] = OrderedDict()
        self._spilled: dict[int, _Block] = {}
        self._failed: dict[int, Exception] = {}
        self._decoded_in: dict[int, int] = {}  # the epoch
        self._decoding: dict[int, threading.RLock] = {}
        self._announced: deque[Array] = deque(maxlen=1024)
        self._bytes = 0
        self._spill = _SpillFile(budget.spill_bytes)
        packed_rows.prepare()
        (packed_rows.prepare_spilling if scattered else prepare_dense)()

    def __len__(self) -> int:
        """How many are at hand."""
        return len(self._resident) + len(self._spilled)

    def anticipate(self, numbers: Array) -> None:
        if not self._scattered:
            self._announced.append(numbers)

    def close(self) -> None:
        with self._lock:
            self._resident, self._spilled, self._bytes = OrderedDict(), {}, 0
            self._spill = _SpillFile(0)

    def gather(
        self, ctx: Context, numbers: Array, rows: Array, specs: Sequence[Spec], attempts: int = _ATTEMPTS
    ) -> list[Ragged]:
        """For each sample, row `rows[i]` of block `numbers[i]`."""
        if not attempts:
            raise OSError("decoded rows keep coming back damaged from the cache directory; set PIPEFLOW_CACHE_DIR")
        spill = self._spill
        distinct, which = _distinct(numbers)
        blocks = self._obtain(ctx, distinct.tolist())
        for n, block in enumerate(blocks):
            if isinstance(block, Exception):
                ctx.fail_all(dict.fromkeys(np.flatnonzero(which == n).tolist(), block))
            elif block.problems:
                for sample in np.flatnonzero(which == n).tolist():
                    if problem := block.problems.get(int(rows[sample])):
                        ctx.fail(sample, ValueError(problem))
        ctx.stop_at_failures()
        kept = [block for block in blocks if not isinstance(block, Exception)]
        if len(dense := [block for block in kept if isinstance(block, Dense)]) == len(kept) and Dense.alike(dense):
            return gather_dense(ctx, dense, which, rows)
        packed, inner = [], rows.copy()
        for n, block in enumerate(kept):
            if isinstance(block, Dense):  # only the rows that this batch takes
                chosen = np.flatnonzero(which == n)
                block, inner[chosen] = _Block.of([c[rows[chosen]] for c in block.columns], {}), np.arange(len(chosen))
            packed.append(block)
        bases, bounds, checksums = np.array([block.place for block in packed]).T.take(which, axis=1)
        firsts, ends = packed_rows.fetched(bounds + 8 * inner, 2).T
        places = bases + firsts
        if len(spilled := np.flatnonzero(checksums)):
            copies = ctx.allocate((ends - firsts)[spilled, None], np.uint8, on_gpu=False)
            expected = packed_rows.fetched((checksums + 8 * rows)[spilled], 1)[:, 0]
            if len(damaged := spilled[~spill.read(places[spilled], copies, expected)]):
                self._forget({int(distinct[n]): blocks[n] for n in which[damaged].tolist()})
                return self.gather(ctx, numbers, rows, specs, attempts - 1)
            places[spilled] = copies.addresses
        return packed_rows.unpack(ctx, places, specs)

    def _forget(self, damaged: Mapping[int, object]) -> None:
        """Have spilled blocks decoded again, unless another batch has done so already."""
        with self._lock:
            for number, block in damaged.items():
                if self._spilled.get(number) is block:
                    log.warning("a block of decoded rows was damaged on the cache's disk, so it is decoded again")
                    self._spill.discount(int(self._spilled.pop(number).bounds[-1]))

    def _obtain(self, ctx: Context, numbers: list[int]) -> list[_Kept | Exception]:
        with self._lock:
            found: dict[int, _Kept | Exception | None] = {number: self._kept(number) for number in numbers}
        missing = [number for number in numbers if found[number] is None]
        unclaimed, epoch = iter(missing), int(ctx.samples.epochs[-1])
        self._read_ahead(ctx, epoch)  # before waiting for these, so that the next are decoded meanwhile

        def work() -> None:
            for number in unclaimed:
                if not ctx.cancelled[0]:
                    found[number] = self._load(number, epoch)

        if missing:
            ctx.share(work, len(missing) - 1, join_in=True)
        return [block for block in found.values() if block is not None]

    def _read_ahead(self, ctx: Context, epoch: int) -> None:
        if not self._announced:
            return
        with self._lock:
            announced = [self._announced.popleft() for _ in range(len(self._announced))]
            for number in dict.fromkeys(n for numbers in announced for n in _distinct(numbers)[0].tolist()):
                # One that comes back within an epoch is left to its batch, which can spill it. Reading ahead cannot.
                is_new = self._decoded_in.get(number) != epoch and number not in self._failed
                if self._kept(number) is None and is_new and number not in self._decoding:
                    self._decoding[number] = decoding = threading.RLock()
                    ctx.resources.workers.submit(partial(self._load_ahead, number, epoch, decoding))

    def _load_ahead(self, number: int, epoch: int, decoding: threading.RLock) -> None:
        with decoding:
            if self._decoding.get(number) is decoding:  # or a batch was first, and may be done with the block by now
                self._load(number, epoch, ahead=True)

    def _kept(self, number: int) -> _Kept | None:
        """Asking also saves a block from being the next to go."""
        if number in self._resident:
            self._resident.move_to_end(number)
        return self._resident.get(number) or self._spilled.get(number)

    def _load(self, number: int, epoch: int, ahead: bool = False) -> _Kept | Exception:
        with self._lock:
            decoding = self._decoding.setdefault(number, threading.RLock())
        with decoding:
            try:
                with self._lock:
                    if (block := self._kept(number)) is not None:
                        return block
                    again = self._decoded_in.get(number) == epoch
                    if again and number in self._failed:
                        return self._failed[number]
                    self._decoded_in[number] = epoch
                try:
                    columns, problems = self._decode(number)
                    # Scattered rows are quicker to gather if each is in one piece. Others are not worth the copy.
                    block = (None if self._scattered else Dense.of(columns, problems)) or _Block.of(columns, problems)
                except Exception as error:
                    self._failed[number] = error.with_traceback(None)
                    return error
                self._failed.pop(number, None)
                return self._keep(number, block, may_spill=not ahead and (again or self._scattered))
            finally:
                with self._lock:
                    self._decoding.pop(number, None)

    def _keep(self, number: int, block: _Kept, may_spill: bool) -> _Kept:
        if may_spill and self._bytes + block.size > self._budget.memory_bytes:
            block = _Block.of(block.columns, block.problems) if isinstance(block, Dense) else block
            assert block.data is not None
            try:
                position = self._spill.write(block.data)
            except OSError as error:
                if self._scattered:  # going on would decode a block for every row
                    raise DatasetError(
                        f"a shuffled epoch keeps the decoded data set at hand, but memory_bytes is full and {error}. "
                        "Raise a limit, set PIPEFLOW_CACHE_DIR to a larger disk, or use samplers.BlockShuffle"
                    ) from None
            else:
                sums = packed_rows.checksums(block.place[0] + block.bounds[:-1], np.diff(block.bounds))
                place = position, block.place[1], address(sums)
                self._spilled[number] = block = replace(block, data=None, place=place, checksums=sums)
                return block
        with self._lock:
            self._resident[number] = block
            self._bytes += block.size
            while not self._scattered and self._bytes > self._budget.memory_bytes and len(self._resident) > self._least:
                self._bytes -= self._resident.popitem(last=False)[1].size
        return block


def _distinct(numbers: Array) -> tuple[Array, Array]:
    """As `np.unique` with the inverse, but counting instead of sorting where the blocks are near each other."""
    if len(numbers) and numbers[0] == numbers[-1] and numbers.tobytes() == numbers[:1].tobytes() * len(numbers):
        return numbers[:1], np.zeros(len(numbers), np.int64)
    if not len(numbers) or numbers.max() - (lowest := numbers.min()) > len(numbers):
        return np.unique(numbers, return_inverse=True)
    present = np.bincount(relative := numbers - lowest) > 0
    return np.flatnonzero(present) + lowest, (present.cumsum() - 1)[relative]


class _SpillFile:
    """It has no name, so it goes with the process, however that ends."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._descriptor = -1
        self._size = 0

    def write(self, data: Array) -> int:
        folder = cache_folder("spill")
        with self._lock:
            if self._limit is not None and self._size + len(data) > self._limit:
                raise OSError(f"spill_bytes is {self._limit:,}")
            if self._limit is None and shutil.disk_usage(folder).free < len(data) + _DISK_RESERVE:
                raise OSError(f"the disk of {folder} is nearly full")
            if self._descriptor < 0:
                with tempfile.TemporaryFile(dir=folder) as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor).atexit = False
            position, self._size = self._size, self._size + len(data)
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:].data, position + done)
        return position

    def discount(self, size: int) -> None:
        """Damaged bytes do not count against the limit."""
        with self._lock:
            self._limit = self._limit and self._limit + size

    def read(self, positions: Array, target: Ragged, checksums: Array) -> Array:
        """Whether each piece came back as it was written."""
        packed_rows.read_pieces(addresses := target.addresses, positions, sizes := target.sizes, self._descriptor)
        return np.asarray(packed_rows.checksums(addresses, sizes) == checksums)
