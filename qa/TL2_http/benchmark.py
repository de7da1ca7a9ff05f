"""What a GET of a 100 KB sample costs with each HTTP library, from a server on loopback in another process.

python -m qa.TL2_http.benchmark [--seconds 2]

It needs obstore (`pip install obstore`). The CPU time is that of all of the client's threads; the share on the event
loop's thread is an estimate of what competes with a training loop for the GIL.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import fsspec
import obstore

from pipeflow_operators.storage import Storage
from qa.support import ROOT

SIZE, COUNT, AT_ONCE = 100_000, 64, 96


@contextlib.contextmanager
def serving(folder, latency):
    command = [sys.executable, "-m", "qa.support.server", folder, str(latency)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def clients(url, session):
    """Functions of a name and a start, which is None for the whole file."""
    store = obstore.store.HTTPStore.from_url(url, client_options={"allow_http": True})
    system, remote = fsspec.filesystem("http"), Storage().remote

    async def by_obstore(name, start):
        if start is None:
            return await (await obstore.get_async(store, name)).bytes_async()
        return await obstore.get_range_async(store, name, start=start, length=SIZE)

    async def by_aiohttp(name, start):
        headers = {} if start is None else {"Range": f"bytes={start}-{start + SIZE - 1}"}
        async with session.get(f"{url}/{name}", headers=headers, raise_for_status=True) as answer:
            return await answer.read()

    def by_fsspec(name, start):
        return system._cat_file(f"{url}/{name}", start, None if start is None else start + SIZE)

    def by_pipeflow(name, start):
        return remote.read(f"{url}/{name}", start or 0, None if start is None else SIZE)

    return {"obstore": by_obstore, "aiohttp": by_aiohttp, "fsspec": by_fsspec, "pipeflow": by_pipeflow}


async def measure(get, ranged, samples, seconds):
    """Requests a second, and microseconds of CPU time for each: in all, and on this thread."""

    def sample(n):
        return get("shard", n * SIZE) if ranged else get(str(n), None)

    async def work():
        while time.perf_counter() < began + seconds:
            assert len(await sample(next(numbers) % COUNT)) == SIZE

    first = await asyncio.gather(*(sample(n % COUNT) for n in range(AT_ONCE)))  # which opens the connections
    assert list(map(bytes, first[:COUNT])) == samples
    numbers, began, process, thread = itertools.count(), time.perf_counter(), time.process_time(), time.thread_time()
    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    done = next(numbers)
    spent = time.process_time() - process, time.thread_time() - thread
    return done / (time.perf_counter() - began), *(1e6 * each / done for each in spent)


async def compare(url, latency, samples, seconds):
    async with aiohttp.ClientSession() as session:
        for kind, (name, get) in itertools.product(("ranged", "whole"), clients(url, session).items()):
            rate, cpu, loop = await measure(get, kind == "ranged", samples, seconds)
            print(f"| {latency * 1000:.0f} ms | {kind} | {name} | {rate:,.0f} | {cpu:,.0f} | {loop:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each of the 16 rows")
    seconds, samples = parser.parse_args().seconds, [os.urandom(SIZE) for _ in range(COUNT)]
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"  # obstore follows the proxy variables
    print("| Latency | GET | Client | Requests/s | CPU µs/request | On the loop's thread |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in [*enumerate(samples), ("shard", b"".join(samples))]:
            Path(folder, str(name)).write_bytes(content)
        for latency in (0, 0.03):
            with serving(folder, latency) as url:
                Storage().remote.submit(compare(url, latency, samples, seconds)).result()


if __name__ == "__main__":
    main()
