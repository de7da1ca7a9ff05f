"""Reading a batch from a set of files."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.custom import Context, Ragged, address
from pipeflow.custom.kernels import Task
from pipeflow.types import Array
from pipeflow_operators.storage import local
from pipeflow_operators.storage.paths import display, is_url, join
from pipeflow_operators.storage.storage import Storage

if TYPE_CHECKING:
    from pipeflow_operators.storage.prefetch import Request

_READ_ATTEMPTS = 3  # for a file that is replaced between being measured and being read
_PIECE = 1 << 20  # bytes of names that are worked on at a time
_EMPTY_FILE = np.frombuffer(os.fsencode(os.devnull) + b"\0", np.uint8)


class FileSet:
    """Paths or URLs as one block of zero-terminated strings, which compiled code opens and millions fit in.

    `paths` may be such a block already. Those that are not absolute are relative to `root`, which is kept only once.

    `read` and `anticipate` take, for each sample, the number of a file, and either nothing more, for the whole of it,
    or a start and a size in bytes. Anticipating helps only if the two calls are given the same ranges.
    """

    def __init__(self, storage: Storage, paths: Sequence[str] | bytearray, root: str = "") -> None:
        joined = paths if isinstance(paths, bytearray) else os.fsencode("\0".join([*paths, ""]))
        self._storage, self._root = storage, root
        self._paths = np.frombuffer(joined, np.uint8)
        self._starts = _starts(self._paths)
        self._has_urls = b"://" in joined
        urls = filter(is_url, map(self.path, range(len(self))) if self._has_urls else [root])
        servers = {tuple(url.split("/", 3)[:3]): url for url in urls}
        self._is_remote = bool(servers)
        for url in servers.values():
            storage.remote.locate(url)  # now, so that an unknown protocol is not every sample's failure
        if not servers:
            local.prepare()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def path(self, file: int) -> str:
        name = os.fsdecode(self._paths[self._starts[file] : self._starts[file + 1] - 1].tobytes())
        return join(self._root, name.removeprefix("file://")) if self._root else name

    def name(self, file: int) -> str:
        """The path without credentials, for `Dataset.name`."""
        return display(self.path(file))

    def identity(self) -> bytes:
        """The names below the folder that all share, for `Dataset.identity`."""
        return b"".join(self.identity_in_pieces())

    def identity_in_pieces(self) -> Iterator[bytes]:
        folder = self.name(0).rpartition("/")[0] + "/" if len(self) else "/"
        for names in self._names_in_pieces():
            while folder != "/" and names.count("\0" + folder) < names.count("\0"):
                folder = folder[:-1].rpartition("/")[0] + "/"
        yield from (os.fsencode(names.replace("\0" + folder, "\0")) for names in self._names_in_pieces())
        yield b"\0"

    def _names_in_pieces(self) -> Iterator[str]:
        """What `name` gives for each file, after a NUL."""
        step = max(1, _PIECE * len(self) // max(1, len(self._paths)))
        for first in range(0, len(self), step):
            end = min(first + step, len(self))
            names = "\0" + os.fsdecode(self._paths[self._starts[first] : self._starts[end] - 1].tobytes())
            if self._root and (self._has_urls or self._is_remote or "\0/" in names):
                names = "\0" + "\0".join(map(self.path, range(first, end)))
            elif self._root:
                names = names.replace("\0", "\0" + join(self._root, ""))
            yield display(names)

    @property
    def lookahead(self) -> int:
        return self._storage.lookahead if self._is_remote else 0

    def read(
        self,
        ctx: Context,
        files: Array,
        starts: Array | None = None,
        sizes: Array | None = None,
        *,
        then: Callable[[Ragged], Sequence[Task]] = lambda contents: (),
        optional: bool = False,
    ) -> Ragged:
        """A packed batch of uint8 samples. If one cannot be read it fails, and the fetch starts again without it.

        `then` gives tasks that each sample goes through as soon as it has been read, while it is in the CPU's cache.
        If the files are `optional`, one that does not exist is empty.
        """
        limit = int(self._storage.max_file_bytes)
        if sizes is not None:
            sizes = sizes.astype(np.int64)
            ctx.require(sizes <= limit, lambda i: str(local.too_large(int(sizes[i]), limit)))
        if self._is_remote:
            return self._download(ctx, self._requests(files, starts, sizes), then, optional)
        _held, paths = self._addresses(files)

        def name(row: int) -> str:
            return self.path(files[row])

        if optional:
            paths[[_is_absent(name(row)) for row in range(len(files))]] = address(_EMPTY_FILE)
        for _ in range(_READ_ATTEMPTS):
            for sample in _resized(ctx):
                del ctx.failures[sample]
            lengths = local.measure(ctx, paths, name, limit) if sizes is None else sizes
            contents = ctx.allocate(lengths[:, None], np.uint8)
            ctx.run(local.loading(paths, starts, contents, name), *then(contents), light=True)
            if not _resized(ctx):
                break
        ctx.stop_at_failures()
        return contents

    def anticipate(self, files: Array, starts: Array | None = None, sizes: Array | None = None) -> None:
        if self._is_remote:
            requests = self._requests(files, starts, sizes)
            self._storage.prefetcher.anticipate([r for r in requests if (r.size or 0) <= self._storage.max_file_bytes])

    def close(self) -> None:
        if self._is_remote:
            self._storage.prefetcher.close()

    def _addresses(self, files: Array) -> tuple[Array, Array]:
        """Memory that holds the local files' whole paths, and the address of each in it."""
        if not self._root:
            return self._paths, address(self._paths) + self._starts[files]
        if self._has_urls:
            whole = np.frombuffer(os.fsencode("\0".join([*map(self.path, files.tolist()), ""])), np.uint8)
            return whole, address(whole) + _starts(whole)[:-1]
        firsts, folder = self._starts[files], np.frombuffer(os.fsencode(join(self._root, "")), np.uint8)
        names = self._paths.take(firsts[:, None] + np.arange((self._starts[files + 1] - firsts).max()), mode="clip")
        whole = np.hstack([np.broadcast_to(folder, (len(files), len(folder))), names]).ravel()
        rows = np.arange(0, len(whole), len(whole) // len(files))
        return whole, address(whole) + rows + len(folder) * (names[:, 0] == ord("/"))

    def _requests(self, files: Array, starts: Array | None, sizes: Array | None) -> list["Request"]:
        from pipeflow_operators.storage.prefetch import Request

        urls = map(self.path, files.tolist())
        if starts is None or sizes is None:
            return [Request(url, 0, None) for url in urls]
        return list(map(Request, urls, starts.tolist(), sizes.tolist()))

    def _download(
        self, ctx: Context, requests: list["Request"], then: Callable[[Ragged], Sequence[Task]], optional: bool
    ) -> Ragged:
        prefetcher = self._storage.prefetcher
        pieces: list[bytes | bytearray] = []
        for row, data in enumerate(prefetcher.fetch(requests, ctx.cancelled)):
            if isinstance(data, Exception):
                if not (optional and isinstance(data, FileNotFoundError)):
                    ctx.fail(row, data)
                data = b""
            pieces.append(data)
        contents = ctx.allocate(np.array([len(piece) for piece in pieces], np.int64)[:, None], np.uint8)
        target = memoryview(contents.data)  # NumPy would give up the GIL for each copy, and wait to get it back
        for start, piece in zip(contents.offsets.tolist(), pieces, strict=True):
            target[start : start + len(piece)] = piece
        if tasks := then(contents):
            ctx.run(*tasks, light=True)
        if ctx.failures:
            prefetcher.put_back({requests[row]: piece for row, piece in enumerate(pieces) if row not in ctx.failures})
        ctx.stop_at_failures()
        return contents


def _starts(paths: Array) -> Array:
    """Where each zero-terminated string starts, and then the end. No temporary is as long as they are."""
    starts = bytearray(8)
    for first in range(0, len(paths), _PIECE):
        starts += (np.flatnonzero(paths[first : first + _PIECE] == 0) + np.int64(first + 1)).tobytes()
    return np.frombuffer(starts, np.int64)


def _is_absent(path: str) -> bool:
    """A broken link, or a file that we may not see, is not."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _resized(ctx: Context) -> list[int]:
    return [sample for sample, (_, cause) in ctx.failures.items() if isinstance(cause, local.Resized)]
