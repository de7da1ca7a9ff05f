"""Reading hf:// files over HTTP. The Hub's own file system looks a file up and reads megabytes for each sample."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from pipeflow_operators.storage.paths import host
from pipeflow_operators.storage.web import Web

_SHORTEST_LIFE = 60  # seconds; an address that is refused sooner was signed for one request only


class Hub:
    """The Hub redirects to a signed address, which is used until it expires, since the Hub limits its requests."""

    def __init__(self, system: Any, web: Web, locate: Callable[[str], Awaitable[str]]) -> None:
        from huggingface_hub.utils import build_hf_headers

        self._web, self._locate, self._headers = web, locate, build_hf_headers(token=system.token)
        self._addresses: dict[str, str] = {}
        self._targets: dict[str, tuple[str, float]] = {}
        self._reuses = True

    async def get(self, url: str, start: int, size: int | None, most: int) -> tuple[bytes, Any]:
        address = self._addresses.get(url) or await self._locate(url)
        if self._reuses and url in self._targets:
            target, since = self._targets[url]
            headers = self._headers if host(target) == host(address) else {}
            try:
                return await self._web.get(target, start, size, most, **headers)
            except Exception as error:
                self._targets.pop(url, None)
                if getattr(error, "status", None) not in (400, 401, 403, 404, 410):
                    raise
                self._reuses &= time.monotonic() - since > _SHORTEST_LIFE
        data, answer = await self._web.get(address, start, size, most, **self._headers)
        if size is not None:  # a shard, which will be read again
            self._addresses[url], self._targets[url] = address, (str(answer.url), time.monotonic())
        return data, answer

    async def save(self, url: str, target: str, most: int) -> None:
        await self._web.save(self._addresses.get(url) or await self._locate(url), target, most, **self._headers)
