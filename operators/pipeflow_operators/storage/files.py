"""Reading a batch from a set of files."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.custom import Context, Ragged, address
from pipeflow.custom.kernels import Task
from pipeflow.types import Array
from pipeflow_operators.storage import local
from pipeflow_operators.storage.paths import display, is_url
from pipeflow_operators.storage.storage import Storage

if TYPE_CHECKING:
    from pipeflow_operators.storage.prefetch import Request

_READ_ATTEMPTS = 3  # for a file that is replaced between being measured and being read


class FileSet:
    """Absolute paths or URLs as one block of zero-terminated strings, which compiled code opens and millions fit in.

    `read` and `anticipate` take, for each sample, the number of a file, and either nothing more, for the whole of it,
    or a start and a size in bytes. Anticipating helps only if the two calls are given the same ranges.
    """

    def __init__(self, storage: Storage, paths: Sequence[str]) -> None:
        joined = os.fsencode("\0".join(paths) + "\0")
        self._storage = storage
        self._paths = np.frombuffer(joined, np.uint8)
        self._starts = np.concatenate([[0], np.flatnonzero(self._paths == 0) + 1])[: len(paths) + 1]
        urls = list(filter(is_url, paths)) if b"://" in joined else []
        self._is_remote = bool(urls)
        if urls:
            for url in {tuple(url.split("/", 3)[:3]): url for url in urls}.values():
                storage.remote.locate(url)  # now, so that an unknown protocol is not every sample's failure
        else:
            local.prepare()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def path(self, file: int) -> str:
        return os.fsdecode(self._paths[self._starts[file] : self._starts[file + 1] - 1].tobytes())

    def name(self, file: int) -> str:
        """The path without credentials, for `Dataset.name`."""
        return display(self.path(file))

    def identity(self) -> bytes:
        """The names below the folder that all share, for `Dataset.identity`."""
        names = display(os.fsdecode(self._paths.tobytes()))
        folder = os.path.commonprefix(names.split("\0")[:-1]).rpartition("/")[0] + "/"  # noqa: RUF071
        return os.fsencode(("\0" + names).replace("\0" + folder, "\0"))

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
    ) -> Ragged:
        """A packed batch of uint8 samples. If one cannot be read it fails, and the fetch starts again without it.

        `then` gives tasks that each sample goes through as soon as it has been read, while it is in the CPU's cache.
        """
        limit = int(self._storage.max_file_bytes)
        if sizes is not None:
            sizes = sizes.astype(np.int64)
            ctx.require(sizes <= limit, lambda i: str(local.too_large(int(sizes[i]), limit)))
        if self._is_remote:
            return self._download(ctx, self._requests(files, starts, sizes), then)
        paths = address(self._paths) + self._starts[files]

        def name(row: int) -> str:
            return self.path(files[row])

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

    def _requests(self, files: Array, starts: Array | None, sizes: Array | None) -> list["Request"]:
        from pipeflow_operators.storage.prefetch import Request

        urls = map(self.path, files.tolist())
        if starts is None or sizes is None:
            return [Request(url, 0, None) for url in urls]
        return list(map(Request, urls, starts.tolist(), sizes.tolist()))

    def _download(self, ctx: Context, requests: list["Request"], then: Callable[[Ragged], Sequence[Task]]) -> Ragged:
        prefetcher = self._storage.prefetcher
        pieces: list[bytes | bytearray] = []
        for row, data in enumerate(prefetcher.fetch(requests, ctx.cancelled)):
            if isinstance(data, Exception):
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


def _resized(ctx: Context) -> list[int]:
    return [sample for sample, (_, cause) in ctx.failures.items() if isinstance(cause, local.Resized)]
