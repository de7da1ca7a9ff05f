"""The settings that readers share, and single operations on files wherever they are."""

import contextlib
import functools
import glob
import hashlib
import io
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar, cast

from pipeflow.custom import Cancelled, progress
from pipeflow.errors import DatasetError
from pipeflow_operators.storage import folders
from pipeflow_operators.storage import paths as text
from pipeflow_operators.storage.copies import Copies
from pipeflow_operators.storage.disk import digest
from pipeflow_operators.storage.paths import absolute, display, is_url

if TYPE_CHECKING:
    from pipeflow_operators.storage.prefetch import Prefetcher
    from pipeflow_operators.storage.remote import Remote

T = TypeVar("T")
R = TypeVar("R")

_COPY_CHUNK = 8 << 20
_PROBE = 1 << 16
_FEW = 64
_CANCEL_SECONDS = 0.1


class Stamp(NamedTuple):
    size: int
    version: str  # changes when the file does


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Storage:
    """How files are reached. Its methods take local paths and URLs alike, and raise `OSError`.

    Args:
        storage_options: For URLs: what fsspec passes to the file system, such as credentials or an endpoint.
        cache_bytes: How much local disk may keep remote samples for later epochs and runs.
        copy_bytes: How much local disk may hold unpacked copies of compressed files. By default half of what is free.
        prefetch_bytes: How much memory may hold remote samples that were read ahead of need.
        max_requests: How many remote reads run at a time.
        retries: How often a failed request is tried again, after growing pauses.
        request_timeout: The seconds that one attempt may take.
        max_file_bytes: The largest sample that is read, and the largest local copy that is made of a file.
    """

    storage_options: Mapping[str, Any] | None = None
    cache_bytes: int = 0
    copy_bytes: int | None = None
    prefetch_bytes: int = 512 << 20
    max_requests: int = 96
    retries: int = 4
    request_timeout: float = 120.0
    max_file_bytes: int = 1 << 36
    _remotes: dict[int, "Remote"] = field(default_factory=dict, init=False)
    _prefetchers: dict[int, "Prefetcher"] = field(default_factory=dict, init=False)
    _copies: dict[int, Copies] = field(default_factory=dict, init=False)
    _stamps: dict[str, Stamp] = field(default_factory=dict, init=False)
    downloads: dict[str, str] = field(default_factory=dict, init=False)  # copies of the URLs that have no ranges
    versions: dict[str, tuple[int | None, str]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(self.storage_options).__name__}")
        least = {"cache_bytes": 0, "prefetch_bytes": 0, "max_requests": 1, "retries": 0, "max_file_bytes": 1}
        least |= {} if self.copy_bytes is None else {"copy_bytes": 0}
        for name, lowest in (least | {"request_timeout": 0.001}).items():
            value = getattr(self, name)
            if not hasattr(value, "__float__") or not lowest <= value < 2**63:
                raise ValueError(f"{name} must be a number, at least {lowest}, not {value!r}")

    def __repr__(self) -> str:
        return "Storage()"  # the options hold credentials

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remotes": {}, "_prefetchers": {}, "_copies": {}, "downloads": {}}

    @property
    def remote(self) -> "Remote":
        """This process's connection. A forked child has none of its parent's threads, so it makes its own."""
        from pipeflow_operators.storage.remote import Remote  # asyncio is slow to import

        if os.getpid() not in self._remotes:
            self._remotes.setdefault(os.getpid(), Remote(self))
        return self._remotes[os.getpid()]

    @property
    def prefetcher(self) -> "Prefetcher":
        from pipeflow_operators.storage.prefetch import Prefetcher

        if os.getpid() not in self._prefetchers:
            self._prefetchers.setdefault(os.getpid(), Prefetcher(self))
        return self._prefetchers[os.getpid()]

    @property
    def lookahead(self) -> int:
        """How many remote samples to read ahead: enough to keep every request slot busy."""
        return 2 * int(self.max_requests)

    # Finding files

    def expand(self, paths: Iterable[str], patterns: Sequence[str] = ("*",)) -> list[str]:
        """The absolute paths meant by files, folders, globs and brace patterns such as `shard-{000..127}.tar`.

        A folder gives its files that match `patterns`, at any depth and in sorted order.
        """
        given = _without_braces(paths)
        return [file for files in self.each(lambda path: self._expand(path, patterns), given, given) for file in files]

    def expand_unasked(self, paths: Iterable[str], patterns: Sequence[str] = ("*",)) -> list[str]:
        """As `expand`, with no request for each file. Among many names, a folder's must end with a slash."""
        given = _without_braces(paths)

        def is_file(path: str) -> bool:
            if path.endswith("/") or _has_wildcard(path):
                return False
            if len(given) > _FEW or (is_url(path) and "." in os.path.basename(path)):
                return True
            with contextlib.suppress(FileNotFoundError):
                return not self.is_folder(path)
            return True

        return [file for path in given for file in ([path] if is_file(path) else self._expand(path, patterns))]

    def _expand(self, path: str, patterns: Sequence[str]) -> list[str]:
        if _has_wildcard(path) and not os.path.lexists(path):
            files, wanted = self._glob(path), ""
        elif self.is_folder(path):
            matches, wanted = text.matcher(patterns), f" {', '.join(patterns)} in"
            files = [text.join(path, name) for name in self.walk(path) if matches(os.path.basename(name))]
        else:
            return [path]
        if not files:
            raise DatasetError(f"no file matches{wanted} {display(path)}")
        return files

    def _glob(self, pattern: str) -> list[str]:
        if not is_url(pattern):
            return sorted(path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path))
        root, within = folders.split_glob(pattern)
        return [text.join(root, name) for name in folders.files_below(self, root, within)]

    def is_folder(self, path: str) -> bool:
        if text.is_web(path):  # a web server cannot be asked
            return path.endswith("/")
        try:
            self._version(path) if is_url(path) else os.stat(path)
        except IsADirectoryError:
            return True
        return os.path.isdir(path)

    def walk(self, folder: str) -> list[str]:
        """The relative names of a folder's files, at any depth, in sorted order and without hidden ones."""
        return folders.files_below(self, folder) if is_url(folder) else list(text.files_under(folder))

    def subfolders(self, folder: str) -> list[str]:
        """The sorted names of the folders in a folder, empty ones too, without hidden ones."""
        if is_url(folder):
            return sorted({name.partition("/")[0] for name in folders.contents(self, folder) if "/" in name})
        return [entry.name for entry in text.entries(folder) if entry.is_dir()]

    def exists(self, path: str) -> bool:
        try:
            self._version(path) if is_url(path) else os.stat(path)
        except IsADirectoryError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def stamp(self, path: str) -> Stamp:
        """A remote file is asked once: later reads fail if they show that it has changed."""
        if not is_url(path):
            status = os.stat(path)
            return Stamp(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
        size, marks = self._version(path)
        if size is None and path not in self.downloads:
            self._stamps[path] = self._download(path, marks)
        elif size is not None and path not in self._stamps:
            self._stamps[path] = Stamp(size, marks or self._probe(path, size))
        return self._stamps[path]

    def _version(self, url: str) -> tuple[int | None, str]:
        if url not in self.versions:
            self.versions[url] = self.remote.wait_for(url, self.remote.version)
        return self.versions[url]

    def _probe(self, url: str, size: int) -> str:
        """Where a store has no times or checksums, a file is known by its two ends."""
        remote, length = self.remote, min(size, _PROBE)
        ends = [remote.submit(remote.read(url, start, length)) for start in sorted({0, size - length})]
        return digest(*(bytes(end.result()) for end in ends))

    def _download(self, url: str, marks: str) -> Stamp:
        """Copy a file that its server encodes or gives no size for, and so has no ranges."""
        content = functools.cache(lambda: self.read_bytes(url))
        version = marks or hashlib.blake2b(content()).hexdigest()
        copy = self._obtain(url, "downloading", version, lambda: [content()])
        self.downloads[url] = copy
        return Stamp(os.path.getsize(copy), version)

    @contextlib.contextmanager
    def watching(self, paths: Sequence[str]) -> Iterator[None]:
        """Raise any failure to read these files, even if the block has caught it and taken it for damage."""
        failures = self.remote.failures if any(map(is_url, paths)) else {}
        for path in paths if failures else ():
            failures.pop(path, None)
        try:
            yield
        finally:
            if failures and (failure := next(filter(None, map(failures.get, paths)), None)):
                raise failure from None

    def stamps(self, paths: Sequence[str]) -> list[Stamp]:
        return self.each(self.stamp, paths, paths)

    def last_stamp(self, url: str) -> Stamp | None:
        """A remote file's stamp, if it has been asked for before."""
        return self._stamps.get(url)

    def key(self, path: str) -> str:
        """What the caches know a file by."""
        if not is_url(path):
            return digest(os.path.realpath(path))
        from pipeflow_operators.storage.remote import without_secrets

        return digest(path, without_secrets(self.storage_options or {}))

    def each(self, function: Callable[[T], R], items: Sequence[T], paths: Sequence[str], most: int = 32) -> list[R]:
        """`function` of each item: several at a time if `paths` are remote, since waiting is then most of the work."""
        if len(items) < 2 or not any(map(is_url, paths)):
            return list(map(function, items))
        results: dict[int, R] = {}
        errors: list[BaseException] = []
        unclaimed = iter(list(enumerate(items)))

        def work() -> None:
            try:
                for n, item in itertools.takewhile(lambda _: not errors, unclaimed):
                    results[n] = function(item)
            except BaseException as error:
                errors.append(error)

        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(most, self.max_requests, len(items)))]
        for thread in threads:
            thread.start()
        try:
            for thread in threads:
                thread.join()
        except KeyboardInterrupt as interrupt:
            errors.append(interrupt)
        if errors:
            raise errors[0]
        return [results[n] for n in range(len(items))]

    # Reading one file

    def open(self, path: str, block_size: int = 1 << 18) -> BinaryIO:
        """A seekable binary file. For a URL, each request asks for at least `block_size` bytes."""
        if not is_url(path):
            return open(path, "rb")
        from pipeflow_operators.storage.remote import RemoteFile

        size = self.stamp(path).size
        self.remote.locate(path)
        return cast(BinaryIO, io.BufferedReader(RemoteFile(self.remote, path, size), block_size))

    def read_bytes(self, path: str) -> bytes:
        if is_url(path):
            return bytes(self.remote.ask("cat_file", path))
        with open(path, "rb") as file:
            return file.read()

    def download(self, url: str, target: Path, unwanted: threading.Event) -> None:
        """Save a remote file, with one request. Raises `Cancelled` once it is `unwanted`."""
        self.remote.locate(url)
        saving = self.remote.submit(self.remote.download(url, target))
        while not wait([saving], _CANCEL_SECONDS).done:
            if unwanted.is_set():
                saving.cancel()
                raise Cancelled
        saving.result()

    def copy(self, path: str, activity: str, convert: Callable[[BinaryIO], Iterator[bytes]]) -> str:
        """A local file of the pieces that `convert` makes from a file. It is made again only if that changes."""
        stamp = self.stamp(path)

        def pieces() -> Iterator[bytes]:
            title = f"{activity} {display(path)}"
            with progress(f"{title} for first use", stamp.size, "bytes") as bar, self.open(path, _COPY_CHUNK) as source:
                for piece in self.limited(convert(source), title):
                    yield piece
                    bar.update(source.tell() - bar.n)

        return self._obtain(path, activity, stamp, pieces)

    def limited(self, pieces: Iterable[bytes], activity: str) -> Iterator[bytes]:
        written = 0
        for piece in pieces:
            if (written := written + len(piece)) > self.max_file_bytes:
                raise OSError(f"{activity} gives too many bytes; the limit, max_file_bytes, is {self.max_file_bytes:,}")
            yield piece

    def _obtain(self, path: str, activity: str, version: object, pieces: Callable[[], Iterable[bytes]]) -> str:
        if os.getpid() not in self._copies:
            self._copies.setdefault(os.getpid(), Copies(self.copy_bytes))
        return str(self._copies[os.getpid()].obtain(digest(self.key(path), activity), digest(version), pieces))


def _without_braces(paths: Iterable[str]) -> list[str]:
    def is_literal(path: str) -> bool:
        return "{" not in path or os.path.lexists(path)

    return [p for path in map(absolute, paths) for p in ([path] if is_literal(path) else text.expand_braces(path))]


def _has_wildcard(path: str) -> bool:
    if not any(map(path.__contains__, "*?[")):  # quick, for long lists
        return False
    return bool(re.search(r"[*?\[]", re.sub(r"^https?://[^/]*|\?.*", "", path) if text.is_web(path) else path))
