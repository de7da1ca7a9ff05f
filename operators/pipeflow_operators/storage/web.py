"""Plain GET requests, for samples.

What a general client spends on a request is a noticeable part of decoding and resizing the JPEG that it fetches. This
one knows only the usual answer, a body of a stated length, and leaves every other to fsspec.
"""

import asyncio
import functools
import re
import ssl
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

from pipeflow.errors import import_extra

_STATUS = re.compile(rb"http/1\.([01]) (\d{3})")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r\n")
_RANGE_START = re.compile(rb"\r\ncontent-range:[ \t]*bytes[ =]*(\d{1,18})-")
_HEAD_BYTES = 1 << 14
_IDLE_SECONDS = 15.0


class Refusal(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Oversized(Exception):
    """The body would be longer than was asked for or allowed, so it was not received."""

    def __init__(self, size: int) -> None:
        self.size = size


class WrongRange(Exception):
    """The body would be another part of the file than was asked for."""


class WebClient:
    """Keeps connections open between requests. It belongs to the event loop's thread."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._parse = import_extra("yarl", "formats").URL  # so that names are escaped as fsspec escapes them
        given = {name.title(): value for name, value in headers.items()}
        lines = {"User-Agent": "pipeflow", "Accept": "*/*", "Accept-Encoding": "identity"} | given
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        self._idle: defaultdict[tuple[str, str], list[_Connection]] = defaultdict(list)
        self._sweep: asyncio.TimerHandle | None = None

    @classmethod
    def instead_of(cls, system: Any) -> "WebClient | None":
        """A client, if this is fsspec's own file system and has been given nothing more than ordinary headers.

        Its options include those from fsspec's configuration files and environment variables.
        """
        options = system.storage_options
        headers = options.get("headers", {})
        if type(system).__module__ != "fsspec.implementations.http" or set(options) - {"headers", "use_listings_cache"}:
            return None
        if not isinstance(headers, Mapping):
            return None
        usual = all(f"{name}{value}".isprintable() and name.lower() != "host" for name, value in headers.items())
        return cls(headers) if usual else None

    async def get(self, url: str, start: int, size: int | None, most: int) -> bytearray | None:
        """A file or a range of it, or None if it takes a general client."""
        parts = self._parse(url)
        if "@" in parts.raw_authority:
            return None
        span = "" if size is None else f"Range: bytes={start}-{start + size - 1}\r\n"
        host = parts.raw_authority.removesuffix(":443" if parts.scheme == "https" else ":80")
        request = f"GET {parts.raw_path_qs} HTTP/1.1\r\nHost: {host}\r\n{span}{self._headers}\r\n"
        loop, idle = asyncio.get_running_loop(), self._idle[parts.scheme, host]
        while True:
            if reused := bool(idle):
                connection = idle.pop()
            else:
                secure = _tls() if parts.scheme == "https" else None
                _, connection = await loop.create_connection(_Connection, parts.raw_host, parts.port, ssl=secure)
            try:
                body = await connection.ask(request.encode(), start, most)
            except BaseException as error:
                connection.transport.abort()
                if reused and isinstance(error, ConnectionError) and not connection.answered:
                    continue  # the server closed it while it was idle
                raise
            if body is None or not connection.reusable:
                connection.transport.abort()
            else:
                connection.idle_since = loop.time()
                idle.append(connection)
                self._sweep = self._sweep or loop.call_later(_IDLE_SECONDS, self.close_idle, _IDLE_SECONDS)
            return body

    def close_idle(self, seconds: float = 0.0) -> None:
        loop = asyncio.get_running_loop()
        for idle in self._idle.values():
            while idle and idle[0].idle_since <= loop.time() - seconds:
                idle.pop(0).transport.abort()
        if self._sweep:
            self._sweep.cancel()
        self._sweep = loop.call_later(seconds, self.close_idle, seconds) if any(self._idle.values()) else None


class _Connection(asyncio.BufferedProtocol):
    """Receives a body straight into the memory that is handed on."""

    def __init__(self) -> None:
        self._head, self._filled, self._start, self._most = bytearray(_HEAD_BYTES), 0, 0, 0
        self._body: bytearray | None = None
        self._answer: asyncio.Future[bytearray | None] | None = None
        self.answered, self.reusable, self.idle_since = False, False, 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def ask(self, request: bytes, start: int, most: int) -> asyncio.Future[bytearray | None]:
        self._answer = answer = asyncio.get_running_loop().create_future()
        self._start, self._most, self.answered = start, most, False
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.write(request)
        return answer

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._head if self._body is None else self._body)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._answer is None:  # nothing was asked
            self.transport.abort()
            return
        self._filled, self.answered = self._filled + nbytes, True
        if self._body is None and (end := self._head.find(b"\r\n\r\n", 0, self._filled)) >= 0:
            self._begin(end + 4)
        if self._filled == len(self._head if self._body is None else self._body):
            self._finish(self._body)

    def connection_lost(self, error: Exception | None) -> None:
        self._finish(ConnectionResetError("the server closed the connection before the end of its answer"))

    def _begin(self, end: int) -> None:
        head = self._head[:end].lower()
        line, length = _STATUS.match(head), _LENGTH.search(head)
        status, encoded = int(line[2]) if line else 0, b"\ntransfer-encoding:" in head or b"\ncontent-encoding:" in head
        if status in (404, 408, 429) or status >= 500:
            self._finish(Refusal(status))
        elif not line or not length or status not in (200, 206) or encoded or self._filled - end > int(length[1]):
            self._finish(None)
        elif int(length[1]) > self._most:
            self._finish(Oversized(int(length[1])))
        elif (first := int(match[1]) if (match := _RANGE_START.search(head)) else 0) != self._start:
            self._finish(WrongRange(f"the server answered from byte {first:,} when asked for byte {self._start:,}"))
        else:
            self.reusable = line[1] == b"1" and b"\nconnection: close" not in head
            self._body = bytearray(int(length[1]))
            self._body[: self._filled - end] = memoryview(self._head)[end : self._filled]
            self._filled -= end

    def _finish(self, outcome: bytearray | Exception | None) -> None:
        answer, self._answer, self._body, self._filled = self._answer, None, None, 0
        if answer is None or answer.done():
            return
        if isinstance(outcome, Exception):
            answer.set_exception(outcome)
        else:
            answer.set_result(outcome)


_tls = functools.cache(ssl.create_default_context)
