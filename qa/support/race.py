"""Timing loaders side by side: each in a process of its own, taking turns, so that noise hits all alike."""

import multiprocessing
import re
import statistics
import time
from pathlib import Path


def race(contenders, rounds=7, seconds=2.0):
    """Median images/s and peak MB by name. A contender is `(function, arguments)` and makes a `step() -> images`."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    try:
        for name, (make, arguments) in contenders.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(theirs, make, arguments)))
            processes[-1].start()
            theirs.close()
            pipes[name].recv()
        results = {name: [] for name in pipes}
        for _ in range(rounds):
            for name, pipe in pipes.items():
                pipe.send(seconds)
                results[name].append(pipe.recv())
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join(10)
            process.kill()  # some peers never end by themselves
    return {name: (statistics.median(rate for rate, _ in runs), runs[-1][1]) for name, runs in results.items()}


def _serve(pipe, make, arguments):
    step = make(**arguments)
    _rate(step, 1.0)
    pipe.send("ready")
    try:
        while seconds := pipe.recv():
            pipe.send((_rate(step, seconds), peak_megabytes()))
    except EOFError:
        pass


def _rate(step, seconds):
    for _ in range(getattr(step, "prefetched", 6)):  # what was made during the others' turns does not count
        step()
    images, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        images += step()
    getattr(step, "finish", lambda: None)()
    rate = images / (time.perf_counter() - start)
    _rest()
    return rate


def _rest(patience=6.0):
    """Wait until the machine is idle, so that no loader's prefetching runs on into the next one's turn."""
    deadline, before = time.monotonic() + patience, _busy_ticks()
    while time.monotonic() < deadline:
        time.sleep(0.15)
        before, earlier = _busy_ticks(), before
        if before - earlier <= 4:  # hundredths of a second
            return


def _busy_ticks():
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return user + nice + system


def peak_megabytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
