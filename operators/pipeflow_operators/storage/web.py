"""GET requests for samples, on the aiohttp session of fsspec's file system, so that all of its options apply.

fsspec's own `cat_file` would take in a body of any size, and from any place in the file.
"""

import re
from typing import Any

from pipeflow.errors import import_extra

_RANGE_START = re.compile(r"bytes[ =]*(\d{1,18})-", re.IGNORECASE)


class Oversized(Exception):
    """The body is longer than was asked for or allowed."""

    def __init__(self, size: int) -> None:
        self.size = size


class WrongRange(Exception):
    """The body would be another part of the file than was asked for."""


async def open_session(**options: Any) -> Any:
    """Without aiohttp's limits on connections and total time, which would undercut those of `Storage`."""
    aiohttp = import_extra("aiohttp", "formats")
    options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=30, sock_read=300))
    options["connector"] = options.get("connector") or aiohttp.TCPConnector(limit=0)
    session = aiohttp.ClientSession(**options)
    session.headers.setdefault("User-Agent", "pipeflow")
    session.headers.setdefault("Accept-Encoding", "identity")
    return session


async def get(system: Any, url: str, start: int, size: int | None, most: int) -> bytes:
    """A range of a file, or with a size of None all of it."""
    options, session = dict(system.kwargs), await system.set_session()
    if size is not None:
        options["headers"] = dict(options.get("headers") or {}, Range=f"bytes={start}-{start + size - 1}")
    async with session.get(system.encode_url(url), **options) as answer:
        answer.raise_for_status()
        if (answer.content_length or 0) > most and "Content-Encoding" not in answer.headers:
            raise Oversized(answer.content_length)
        match = _RANGE_START.match(answer.headers.get("Content-Range", ""))
        body: bytes = await answer.read()
    if (first := int(match[1]) if match else 0) != start and len(body) <= most:
        raise WrongRange(f"the server answered from byte {first:,} when asked for byte {start:,}")
    return body
