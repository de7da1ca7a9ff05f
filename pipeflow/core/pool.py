"""Buffers that are reused once nothing refers to them."""

import contextlib
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from pipeflow.core.dtypes import Array

T = TypeVar("T")

IDLE_BATCHES = 16  # a block that this many batches have not needed is freed
_SMALLEST_BLOCK = 1 << 12


@dataclass(eq=False)
class Block:
    memory: Any
    size: int
    last_used: int = 0
    streams: set[int] = field(default_factory=set)  # the CUDA streams that may still be working on it


class Pool:
    """Holds no more than the last `IDLE_BATCHES` batches needed, so one huge sample does not grow it for good."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._lock = threading.Lock()
        self._idle: list[Block] = []
        # Finalisers only append here: they can run anywhere, even under the lock.
        self._returned: deque[Block] = deque()
        self._batches = 0

    def take(self, size: int, *, unshared: bool = False) -> Block:
        """`unshared` rules out blocks that other streams may still be working on. Otherwise those are used first."""
        size = max(size, _SMALLEST_BLOCK)
        with self._lock:
            self._collect()
            # Taking a much larger block would keep it from ever going idle.
            if fitting := [b for b in self._idle if size <= b.size <= 2 * size and not (unshared and b.streams)]:
                block = max(fitting, key=lambda block: (bool(block.streams), block.last_used))
                self._idle.remove(block)
                return block
        size += size // 4  # ragged batches vary
        return Block(self._allocate(size), size)

    def lend(self, block: Block, owner: T) -> T:
        """Take the block back when `owner`, which all views of it refer to, dies."""
        weakref.finalize(owner, _give_back, weakref.ref(self), block).atexit = False
        return owner

    def host_array(self, size: int) -> Array:
        """`size` bytes of a pool whose memory has the buffer protocol."""
        block = self.take(size)
        return self.lend(block, np.frombuffer(block.memory, np.uint8, size))

    def end_batch(self) -> None:
        with self._lock:
            self._collect()
            self._batches += 1
            self._idle = [block for block in self._idle if self._batches - block.last_used <= IDLE_BATCHES]

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            block.last_used = self._batches
            self._idle.append(block)


def _give_back(pool: "weakref.ref[Pool]", block: Block) -> None:
    if (alive := pool()) is not None:
        alive._returned.append(block)


def map_pages(size: int) -> mmap.mmap:
    """Page-aligned memory that, unlike malloc's, always goes back to the system when freed."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
