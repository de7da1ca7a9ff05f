"""Requests to an fsspec file system: on its event loop, with retries, and with no credentials in their errors."""

import asyncio
import functools
import io
import os
import random
import re
import select
import selectors
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pipeflow.errors import import_extra
from pipeflow_operators.storage import refusals
from pipeflow_operators.storage.hub import Hub
from pipeflow_operators.storage.local import cut_short, too_large
from pipeflow_operators.storage.paths import display, host, is_web
from pipeflow_operators.storage.web import Oversized, Replaced, Signs, Web, open_session, proxy_for

if TYPE_CHECKING:
    from pipeflow_operators.storage.storage import Storage

T = TypeVar("T")
Bytes: TypeAlias = bytes | bytearray

_SECRET = re.compile("key|secret|token|passw|credential|auth|header|cookie|connection_string", re.IGNORECASE)
_MARKS = (  # what file systems call the things that change with a file
    *("etag", "last-modified", "lastmodified", "last_modified", "mtime", "modify", "modificationtime", "updated"),
    *("created", "crc", "crc32c", "md5hash", "content-md5", "generation", "blob_id", "xet_hash", "sha"),
)
_AIOHTTP_CONNECTIONS = 100
_SECOND_LOOKS, _CLOCK_TICK = 8, 1.05
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0


class Remote:
    """One process's connection to the stores that a set of options opens."""

    def __init__(self, storage: "Storage") -> None:
        self._fsspec = import_extra("fsspec", "formats")
        self.loop = _event_loop(os.getpid())
        self._options: Mapping[str, Any] = storage.storage_options or {}
        self._retries, self._timeout = storage.retries, storage.request_timeout
        self._limit, self._connections = int(storage.max_file_bytes), int(storage.max_requests)
        self._systems: dict[str, Any] = {}
        self._webs: dict[str, Web | None] = {}
        self._hub: Hub | None = None
        self._downloads, self._versions = storage.downloads, storage.versions
        self._unsteady: set[str] = set()  # the URLs whose tags say nothing
        self.failures: dict[str, OSError] = {}  # of `RemoteFile`s, whose users may take them for damage
        proxy_for.cache_clear()

    def locate(self, url: str) -> tuple[Any, str]:
        """The file system of a URL, and the path within it."""
        if "::" in url and ("::" in url.partition("://")[0] or re.search(r"::\w+://", url)):  # one store in another
            return self._connect(url, self._options)
        if (place := host(url)) not in self._systems:
            self._systems[place] = self._connect(url, self._with_defaults(place) if place else {})[0]
        return self._systems[place], self._systems[place]._strip_protocol(url)

    def web(self, url: str) -> Web | None:
        """What makes the requests for a web address, unless the user has registered a file system for those."""
        if not is_web(url):
            return None
        if (place := host(url)) not in self._webs:
            system = self.locate(url)[0]
            self._webs[place] = Web(system) if type(system).__module__ == "fsspec.implementations.http" else None
        return self._webs[place]

    def _with_defaults(self, place: str) -> dict[str, Any]:
        """The options, with the libraries' own limits on connections and time raised to ours."""
        options: dict[str, Any] = {"use_listings_cache": False, **self._options}
        if place.startswith(("s3://", "s3a://")):  # `max_concurrency`, or it asks each file's size first
            limits = {"max_pool_connections": self._connections, "read_timeout": self._timeout}
            return {"max_concurrency": 1, **options, "config_kwargs": limits | (options.get("config_kwargs") or {})}
        if place.startswith(("gs://", "gcs://")) and self._connections > _AIOHTTP_CONNECTIONS:
            connector = import_extra("aiohttp", "formats").TCPConnector(limit=0, loop=self.loop)
            return {**options, "session_kwargs": {"connector": connector, **(options.get("session_kwargs") or {})}}
        if place.startswith("hf://"):  # it keeps its listings whatever it is told
            return {"skip_instance_cache": True, **options}
        return {"get_client": open_session, **options} if is_web(place) else options

    def _connect(self, url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
        try:
            system, path = self._fsspec.core.url_to_fs(url, **options)
            return system, path
        except Exception as error:
            told = self._as_os_error(url, error, 1)
        raise told

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def ask(self, method: str, url: str, **arguments: Any) -> Any:
        """Call a method of the file system, and wait for the answer."""
        return self.wait_for(url, lambda url: self._ask(method, url, **arguments))

    def wait_for(self, url: str, work: Callable[[str], Coroutine[Any, Any, T]]) -> T:
        self.locate(url)  # connecting may block, which the loop must not
        return self.submit(work(url)).result()

    async def _ask(self, method: str, url: str, **arguments: Any) -> Any:
        timeout = None if method in ("find", "ls") else self._timeout  # listing millions of files is many requests
        return await self._with_retries(url, lambda: self._call(method, url, **arguments), timeout)

    async def links(self, folder: str) -> list[str]:
        web = self.web(folder)
        assert web
        return await self._with_retries(folder, lambda: web.links(folder), self._timeout)

    async def read(self, url: str, start: int, size: int | None) -> Bytes:
        """A range of a file, or with a size of None all of it."""
        return b"" if size == 0 else await self._with_retries(url, lambda: self._read(url, start, size), self._timeout)

    async def download(self, url: str, target: Path) -> None:
        """All of a file, in one request. That may take any time, so the time limit is on its making no progress."""

        async def attempt() -> None:
            target.unlink(missing_ok=True)  # an abandoned attempt may still be writing to it
            saving, size = asyncio.ensure_future(self._save(url, str(target))), 0
            try:
                while not (await asyncio.wait([saving], timeout=self._timeout))[0]:
                    before, size = size, target.stat().st_size if target.exists() else 0
                    if size == before:
                        raise TimeoutError
                saving.result()
            finally:
                saving.cancel()
            if (size := target.stat().st_size) > self._limit:
                raise Oversized(size)

        await self._with_retries(url, attempt, None)

    async def _save(self, url: str, target: str) -> None:
        if web := self.web(url):
            await web.save(url, target, self._limit)
        elif url.startswith("hf://") and (hub := self._hub or self._open_hub(url)):
            await hub.save(url, target, self._limit)
        else:
            await self._call("get_file", url, target)

    async def _call(self, method: str, url: str, *more: Any, **arguments: Any) -> Any:
        if web := self.web(url):
            return await web.info(url) if method == "info" else (await web.get(url, 0, None, self._limit))[0]
        system, path = self.locate(url)
        if system.async_impl:
            return await getattr(system, f"_{method}")(path, *more, **arguments)
        call = functools.partial(getattr(system, method), path, *more, **arguments)
        return await self.loop.run_in_executor(_blocking_calls(os.getpid()), call)

    async def _read(self, url: str, start: int, size: int | None) -> Bytes:
        most, signs = self._limit if size is None else size, Signs()
        if url in self._downloads:
            with open(self._downloads[url], "rb") as file:
                file.seek(start)
                data = file.read(size)
        elif web := self.web(url):
            data, answer = await web.get(url, start, size, most)
            signs = Signs.of(answer.headers)
        elif url.startswith("hf://") and (hub := self._hub or self._open_hub(url)):
            data, answer = await hub.get(url, start, size, most)
            signs = Signs(Signs.of(answer.headers).size)  # the tag is the content network's, not the Hub's
        elif size is not None and _is_s3fs(self.locate(url)[0]):
            data, signs = await _s3_range(*self.locate(url), start, size)
        else:
            data = await self._call("cat_file", url, **({} if size is None else {"start": start, "end": start + size}))
        if len(data) > most:
            raise Oversized(len(data))
        if size is not None and len(data) < size:
            raise cut_short(start, size)
        if size is not None and url in self._versions:
            await self._check_signs(url, signs)
        return data

    async def _check_signs(self, url: str, signs: Signs) -> None:
        """A range of a new file, read with the old one's index, would be wrong data."""
        size, marks = self._versions[url]
        if None not in (size, signs.size) and size != signs.size:
            raise Replaced
        if signs.tag and f"={signs.tag} " not in f"{marks} " and url not in self._unsteady:
            # Mirrors may each have their own tag, and a server may tag a range otherwise than the file.
            now = {_version_in(await self._call("info", url)) for _ in range(_SECOND_LOOKS)}
            if len(now) == 1 and (size, marks) not in now and "etag=" not in marks:
                await asyncio.sleep(_CLOCK_TICK)  # some servers give the present time as every file's
                now.add(_version_in(await self._call("info", url)))
            if len(now) == 1 and (size, marks) not in now:
                raise Replaced
            self._unsteady.add(url)

    def _open_hub(self, url: str) -> Hub | None:
        if type(system := self.locate(url)[0]).__module__.startswith("huggingface_hub."):
            web = Web(self._fsspec.filesystem("https", get_client=open_session))
            self._hub = Hub(system, web, functools.partial(self._call, "url"))
        return self._hub

    async def _with_retries(self, url: str, attempt: Callable[[], Awaitable[T]], timeout: float | None) -> T:
        attempts = 0
        while True:
            try:
                async with asyncio.timeout(timeout):
                    return await attempt()
            except Exception as error:
                cause = refusals.real_cause(error)
            attempts += 1
            if attempts > self._retries or refusals.is_lasting(cause):
                raise self._as_os_error(url, cause, attempts)  # outside `except`, so the original is not its context
            pause = min(_FIRST_PAUSE * 2 ** min(attempts, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            await asyncio.sleep(refusals.wait_asked(cause) + pause)

    def _as_os_error(self, url: str, cause: BaseException, attempts: int) -> OSError:
        status = refusals.status_of(cause)
        if isinstance(cause, FileNotFoundError) or status == 404:
            return FileNotFoundError(2, "No such file", display(url))
        if isinstance(cause, Oversized):
            if cause.size > self._limit:
                return too_large(cause.size, self._limit)
            return OSError(f"the server of {display(url)} ignores range requests. Download the file, or use another")
        if isinstance(cause, Replaced):
            return OSError(f"cannot read {display(url)}: it has changed since the pipeline was made. Make a new one")
        text = f"HTTP status {status}" if status else display(f"{type(cause).__name__}: {cause}").removesuffix(": ")
        for secret in _secrets(self._options):
            text = text.replace(secret, "***")
        kind = PermissionError if refusals.is_denied(cause) else OSError
        return kind(f"cannot read {display(url)}{f' in {attempts} attempts' if attempts > 1 else ''}: {text}")

    async def version(self, url: str) -> tuple[int | None, str]:
        """A file's size, if it can be read by ranges, and text that changes when it does, if the store has any."""
        info = await self._ask("info", url)
        if info["type"] == "directory":
            raise IsADirectoryError(21, "Is a directory", display(url))
        return _version_in(info)


class RemoteFile(io.RawIOBase):
    """A seekable file whose every read is a request. Put a buffer in front of it."""

    def __init__(self, remote: Remote, url: str, size: int) -> None:
        self._remote, self._url, self._size, self._position = remote, url, size, 0
        self.name = display(url)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(22, "Invalid argument")
        self._position = int(position)
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._take(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return bytes(self._take(self._size))

    def _take(self, most: int) -> Bytes:
        size = max(0, min(most, self._size - self._position))
        try:
            data = self._remote.submit(self._remote.read(self._url, self._position, size)).result()
        except OSError as error:
            self._remote.failures[self._url] = type(error)(str(error))  # without the frames
            raise
        self._position += size
        return data


def _version_in(info: Mapping[str, Any]) -> tuple[int | None, str]:
    marks = sorted(f"{key.lower()}={value}" for key, value in info.items() if key.lower() in _MARKS and value)
    return None if info["size"] is None else int(info["size"]), " ".join(marks)


def _is_s3fs(system: Any) -> bool:
    """With the private parts that `_s3_range` needs."""
    return type(system).__module__ == "s3fs.core" and hasattr(system, "_call_s3") and hasattr(system, "req_kw")


async def _s3_range(system: Any, path: str, start: int, size: int) -> tuple[bytes, Signs]:
    """s3fs's `cat_file` drops the answer's headers."""
    bucket, key, version = system.split_path(path)
    options = {"Range": f"bytes={start}-{start + size - 1}", **({"VersionId": version} if version else {})}
    answer = await system._call_s3("get_object", Bucket=bucket, Key=key, **options, **system.req_kw)
    try:
        return await answer["Body"].read(), Signs.of(answer["ResponseMetadata"]["HTTPHeaders"])
    finally:
        answer["Body"].close()


def without_secrets(options: Mapping[str, Any]) -> list[tuple[str, object]]:
    """The plain options, which tell one store from another and stay the same when credentials are renewed."""
    return [
        (key, without_secrets(value) if isinstance(value, Mapping) else value)
        for key, value in sorted(options.items())
        if not _SECRET.search(key) and isinstance(value, Mapping | str | int)
    ]


def _secrets(options: Mapping[str, Any], all_secret: bool = False) -> Iterator[str]:
    for key, value in options.items():
        secret = all_secret or bool(_SECRET.search(key))
        if isinstance(value, Mapping):
            yield from _secrets(value, secret)
        elif secret and isinstance(value, str) and value:
            yield value


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """fsspec's loop, made safe from forked children.

    A child shares its parent's epoll instance. When it exits and closes the connections that it inherited, it would
    take them out of that instance, and the parent would never hear from them again.
    """
    loop: asyncio.AbstractEventLoop = import_extra("fsspec.asyn", "formats").get_loop()
    if hasattr(select, "epoll") and isinstance(selector := getattr(loop, "_selector", None), selectors.EpollSelector):

        def detach() -> None:
            with select.epoll() as private:
                os.dup2(private.fileno(), selector.fileno(), inheritable=False)

        os.register_at_fork(after_in_child=detach)
    return loop


@functools.cache
def _blocking_calls(pid: int) -> ThreadPoolExecutor:
    """Threads for file systems that are not asynchronous. A forked child needs its own."""
    return ThreadPoolExecutor(32, "pipeflow-storage")


_jitter = random.SystemRandom()  # ranks must not retry in step, and the user's generator must not move
