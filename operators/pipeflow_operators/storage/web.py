"""HTTP requests, on the aiohttp session of fsspec's file system, so that all of its options apply.

fsspec's own methods take in a body of any size from any place in the file, rewrite signed URLs, and take a failed
request for a missing file.
"""

import contextlib
import functools
import gzip
import html
import re
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from pipeflow.errors import import_extra

_RANGE_START = re.compile(r"bytes[ =]*(\d{1,18})-", re.IGNORECASE)
_RANGE_TOTAL = re.compile(r"/(\d{1,18})")
_PARTS = re.compile(r"([^/]*//[^/?#]*)([^?#]*)([^#]*)")
_UNSAFE = re.compile(r"[^\w%/:?\[\]@!$&'()*+,;=~.-]+|%(?![0-9A-Fa-f]{2})", re.ASCII)
_GZIP_NAME = re.compile(r"[^?]*\.(gz|tgz|gzip)(\?|$)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))|(https?://[^\s<>"']+)""", re.I)
_DELIVERED = (200, 203, 204, 206)
_LEFT_TO_AIOHTTP = ("deflate", "br", "zstd")
_BUFFER = 4 << 20  # aiohttp pauses and resumes the socket whenever this much is unread


class Oversized(Exception):
    """The body is longer than was asked for or allowed."""

    def __init__(self, size: int) -> None:
        self.size = size


class WrongRange(Exception):
    """The body would be another part of the file than was asked for."""


class Replaced(Exception):
    """The file is no longer the one that was measured and indexed."""


class Signs(NamedTuple):
    """What an answer to a range request says of the whole file."""

    size: int | None = None
    tag: str | None = None

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Signs":
        total = _RANGE_TOTAL.search(headers.get("content-range", ""))
        return cls(int(total[1]) if total else None, headers.get("etag") or headers.get("last-modified"))


async def open_session(**options: Any) -> Any:
    """Without aiohttp's limits on connections and time, which would undercut those of `Storage`."""
    aiohttp = import_extra("aiohttp", "formats")
    follows_environment = "trust_env" not in options  # aiohttp's own way takes two trips to a thread for each request

    class Request(aiohttp.ClientRequest):  # type: ignore[misc, name-defined]
        """One for each step of a redirect."""

        def __init__(self, method: str, url: Any, **settings: Any) -> None:
            if _UNSAFE.search(url.raw_path_qs):
                url = _address(str(url))
            if follows_environment and settings.get("proxy") is None:
                settings["proxy"] = proxy_for(url.scheme, f"{url.raw_host}:{url.port}")
            super().__init__(method, url, **settings)

    ours = {"timeout": aiohttp.ClientTimeout(), "requote_redirect_url": False, "read_bufsize": _BUFFER}
    options["connector"] = options.get("connector") or aiohttp.TCPConnector(limit=0)
    session = aiohttp.ClientSession(**{"request_class": Request, **ours, **options})
    session.headers.setdefault("User-Agent", "pipeflow")
    session.headers.setdefault("Accept-Encoding", "identity")
    return session


@functools.cache
def proxy_for(scheme: str, host: str) -> Any:
    """The proxy that the environment names for a host, if any."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all", "")
    proxy = proxy if "://" in proxy or not proxy else f"http://{proxy}"
    return _address(proxy) if proxy.startswith("http") and not urllib.request.proxy_bypass(host) else None


@functools.lru_cache(4096)
def _address(url: str) -> Any:
    """The URL with only what HTTP forbids escaped: a signature covers the very characters."""
    origin, path, query = _PARTS.match(url).groups()  # type: ignore[union-attr]
    target = (urljoin("http://host", path).removeprefix("http://host") if "./" in path else path) + query
    escaped = _UNSAFE.sub(lambda match: quote(match[0], safe="", errors="surrogateescape"), target)
    yarl = import_extra("yarl", "formats")
    return yarl.URL(str(yarl.URL(origin)) + escaped, encoded=True)


class Web:
    def __init__(self, system: Any) -> None:
        self._system = system

    def _decodes(self, url: str) -> bool:
        """Servers call a .gz file "gzip-encoded", but its bytes on disk are the encoded ones."""
        return bool(self._system.kwargs.get("auto_decompress", not _GZIP_NAME.match(url)))

    async def _request(self, method: str, url: str, headers: Mapping[str, str], *, raw: bool = False) -> Any:
        options = {"raise_for_status": True, **self._system.kwargs, "auto_decompress": not raw and self._decodes(url)}
        options["headers"] = {**(options.get("headers") or {}), **headers}
        answer = await (await self._system.set_session()).request(method, _address(url), **options)
        if answer.status not in _DELIVERED:  # such as a firewall's 202, or a redirect to nowhere
            answer.raise_for_status()
            answer.close()
            raise OSError(f"the answer, with HTTP status {answer.status}, is not the file")
        return answer

    async def get(self, url: str, start: int, size: int | None, most: int, **headers: str) -> tuple[bytes, Any]:
        """A range of a file, or with a size of None all of it, and the answer that it came in."""
        if size is not None:
            headers["Range"] = f"bytes={start}-{start + size - 1}"
        body, answer = await self._body(url, headers, most, raw=True)
        match = _RANGE_START.match(answer.headers.get("Content-Range", ""))
        first = int(match[1]) if match else start if answer.status == 206 else 0
        if first != start and len(body) <= most:
            raise WrongRange(f"the server answered from byte {first:,} when asked for byte {start:,}")
        return body, answer

    async def _body(self, url: str, headers: Mapping[str, str], most: int, *, raw: bool) -> tuple[bytes, Any]:
        """gzip is undone here: aiohttp passes a stream that is cut short, and knows neither x-gzip nor layers."""
        async with await self._request("GET", url, headers, raw=raw) as answer:
            coding = answer.headers.get("Content-Encoding", "").lower()
            if (length := answer.content_length or 0) > most and not coding:
                raise Oversized(length)
            body: bytes = await answer.read()
        if raw and "Range" not in headers and answer.status == 206:
            total = _RANGE_TOTAL.search(answer.headers.get("Content-Range", ""))
            if total and len(body) < int(total[1]):
                raise WrongRange(f"the server sent {len(body):,} of the file's {int(total[1]):,} bytes")
        if coding and raw and self._decodes(url):
            if coding in _LEFT_TO_AIOHTTP:
                return await self._body(url, headers, most, raw=False)
            for _ in range(coding.count("gzip")):
                body = gzip.decompress(body)
        return body, answer

    async def save(self, url: str, target: str, most: int, **headers: str) -> None:
        """Write all of a file to disk as it arrives."""
        async with await self._request("GET", url, headers) as answer:
            with open(target, "wb") as file:
                async for piece in answer.content.iter_any():
                    if (size := max(file.tell() + len(piece), answer.content_length or 0)) > most:
                        raise Oversized(size)
                    file.write(piece)

    async def info(self, url: str) -> dict[str, Any]:
        """As fsspec's. The size is None unless the file can be read by ranges."""
        try:
            if (found := await self._describe("HEAD", url))["size"]:
                return found
        except Exception as error:  # a URL that is signed for GET refuses HEAD
            if getattr(error, "status", None) in (429, 503):
                raise
        return await self._describe("GET", url)

    async def _describe(self, method: str, url: str) -> dict[str, Any]:
        async with await self._request(method, url, {}) as answer:
            plain = answer.headers.get("Content-Encoding", "") in ("", "identity") or _GZIP_NAME.match(url)
            return {**answer.headers, "type": "file", "size": answer.content_length if plain else None}

    async def links(self, folder: str) -> list[str]:
        """What a folder's index page links to below it, relative and still escaped. Folders end with a slash."""
        async with await self._request("GET", folder, {}) as answer:
            is_page = "html" in answer.headers.get("Content-Type", "html")
            page, base = await answer.text(errors="surrogateescape") if is_page else "", str(answer.url)
        roots = [_steps(url.partition("?")[0].rstrip("/")) for url in (base, folder)]
        found: dict[str, str] = {}
        for match in _LINK.finditer(page):
            with contextlib.suppress(ValueError):  # not a URL
                steps = _steps(urljoin(base, html.unescape(match[match.lastindex or 0])))
                for root in roots:
                    inside = list(map(unquote, steps[: len(root)])) == list(map(unquote, root))
                    if inside and (link := "/".join(steps[len(root) :])):
                        found.setdefault(unquote(link, errors="surrogateescape"), link)
                        break
        return list(found.values())


def _steps(url: str) -> list[str]:
    """The host, and each name in the path."""
    parts = urlsplit(url)
    return [parts.netloc.rpartition("@")[2], *parts.path.split("/")[1:]]
