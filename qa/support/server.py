"""A web server on loopback that can be slow and can fail. It is cheap, since it shares cores with its client."""

import asyncio
import functools
import os
import re
import sys
import threading
from pathlib import Path
from urllib.parse import unquote

_RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d+)", re.IGNORECASE)


class Server:
    """Serves a folder at `url`.

    `fault(path)` may give a status to answer with, "drop" to hang up halfway through the body, "stall" never to
    answer, "whole" to ignore the range, or bytes to send as they are before hanging up.
    """

    def __init__(self, root, latency=0.0, fault=lambda path: None, keep_log=True, tls=None):
        self.root, self.latency, self.fault = str(root), latency, fault
        self.log = [] if keep_log else None  # the method, the target and the range of each request
        self.waiting = self.most_waiting = 0
        self.quorum = 0  # nothing is answered until so many requests have waited together
        self.connections = set()
        self.headers = lambda file: f'ETag: "{os.stat(file).st_ctime_ns}"\r\n'
        self.loop = asyncio.new_event_loop()
        listening = self.loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=1024, ssl=tls)
        self._listener = self.loop.run_until_complete(listening)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *details):
        async def stop():
            self.loop.remove_reader(self._listener.sockets[0])
            accepting = asyncio.all_tasks() - {asyncio.current_task()}  # or the collector reports them in a later test
            await asyncio.gather(*accepting)
            self._listener.close()
            for transport in list(self.connections):
                transport.abort()
            self.loop.call_soon(self.loop.stop)

        asyncio.run_coroutine_threadsafe(stop(), self.loop)
        self._thread.join()
        self.loop.close()

    def gets(self, name=""):
        return [entry for entry in list(self.log) if entry[0] == "GET" and name in entry[1]]


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.received = server, b""

    def connection_made(self, transport):
        self.transport = transport
        self.server.connections.add(transport)

    def connection_lost(self, error):
        self.server.connections.discard(self.transport)

    def data_received(self, data):
        self.received += data
        if self.received.endswith(b"\r\n\r\n"):
            request, self.received, server = self.received, b"", self.server
            method, target, _ = request.decode().split(" ", 2)
            span = (match := _RANGE.search(request)) and (int(match[1]), int(match[2]) + 1)
            if server.log is not None:
                server.log.append((method, target, span))
                server.last_request = request
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
            server.loop.call_later(server.latency, self.answer, method, unquote(target.partition("?")[0]), span)

    def answer(self, method, path, span):
        if self.server.most_waiting < self.server.quorum:
            return self.server.loop.call_later(self.server.latency, self.answer, method, path, span)
        self.server.waiting -= 1
        fault, file = self.server.fault(path), self.server.root + path
        if fault == "stall" or self.transport.is_closing():
            return
        if isinstance(fault, bytes):
            self.transport.write(fault)
            return self.transport.close()
        if isinstance(fault, int) or ".." in path or not os.path.exists(file):
            return self.send(method, fault if isinstance(fault, int) else 404, b"")
        if os.path.isdir(file):
            names = (entry.name + "/" * entry.is_dir() for entry in Path(file).iterdir())
            page = "".join(f'<a href="{name}">{name}</a>' for name in names)
            return self.send(method, 200, page.encode(), "Content-Type: text/html\r\n")
        status = os.stat(file)
        content, headers = _content(file, (status.st_ctime_ns, status.st_size)), self.server.headers(file)
        if span and fault != "whole":
            body = content[span[0] : span[1]]
            headers += f"Content-Range: bytes {span[0]}-{span[0] + len(body) - 1}/{len(content)}\r\n"
            return self.send(method, 206 if len(body) else 416, body, headers, fault == "drop")
        return self.send(method, 200, content, headers, fault == "drop")

    def send(self, method, status, body, headers="", drop=False):
        self.transport.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode())
        if method == "GET":
            self.transport.write(body[: len(body) // 2] if drop else body)
        if drop:
            self.transport.close()


@functools.lru_cache(4096)
def _content(file, version):
    return memoryview(Path(file).read_bytes())


if __name__ == "__main__":  # FOLDER LATENCY: prints its URL, and serves until its input closes
    with Server(sys.argv[1], float(sys.argv[2]), keep_log=False) as serving:
        print(serving.url, flush=True)
        sys.stdin.read()
