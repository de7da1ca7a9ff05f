"""What decides how pipeflow fares with more cores and more files. Exits non-zero if a goal is missed."""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from qa.support import DATA, contenders
from qa.support.race import peak_megabytes, race


def in_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def serial_seconds(root, batch_size):
    """CPU time per image, in all threads, outside and inside the loop that gives up the GIL."""
    from pipeflow import Loader, recipes
    from pipeflow.native import tasks

    parallel, run_chain = [], tasks.run_chain

    def timed(*arguments):
        start = time.thread_time()
        run_chain(*arguments)
        parallel.append(time.thread_time() - start)

    def at_rest():
        """A loop that is still running has spent time that `parallel` does not hold yet."""
        while True:
            before = time.process_time()
            time.sleep(0.2)
            if time.process_time() - before < 0.002:
                return time.process_time(), sum(parallel)

    tasks.run_chain = timed
    with Loader(recipes.training(root, batch_size=batch_size, device="cpu")) as loader:
        batches = iter(loader)
        for _ in range(5):
            next(batches)
        start = at_rest()
        images = sum(len(next(batches)["image"]) for _ in range(40))
        spent, inside = (after - before for after, before in zip(at_rest(), start, strict=True))
    return (spent - inside) / images, inside / images


def start_up(root):
    """Seconds and megabytes to list the files, and seconds per batch."""
    from pipeflow import Loader, recipes

    next(iter(Loader(recipes.training(DATA / "imagenet", batch_size=1, device="cpu"))))  # loads the kernels
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak, which would hide part of the growth
    before, start = peak_megabytes(), time.perf_counter()
    loader = Loader(recipes.training(root, batch_size=64, device="cpu"))
    seconds, memory = time.perf_counter() - start, peak_megabytes() - before
    times = [time.perf_counter() for _, _ in zip(range(65), loader, strict=False)]
    return seconds, memory, (times[-1] - times[4]) / 60


@contextlib.contextmanager
def linked(count):
    """A data set of `count` links to the real files."""
    with tempfile.TemporaryDirectory() as temporary:
        files = [shutil.copy(path, temporary) for path in sorted((DATA / "imagenet").glob("*/*"))]
        for n in range(count):
            (folder := Path(temporary, f"class{n // 1000}")).mkdir(exist_ok=True)
            os.link(files[n % len(files)], folder / f"image_{n}.jpg")
        yield temporary


def uncounted(**job):
    """The job with counters that do nothing."""
    from pipeflow.runtime.counters import Counters

    Counters.start_stage = Counters.end_stage = Counters.took_batch = lambda *arguments: None
    Counters.sharing = Counters.work = lambda *arguments: arguments[-1]()
    return contenders.dali_style(**job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options, goals, sizes = parser.parse_args(), [], {}
    for count in (50_000, 500_000):
        with linked(count) as root:
            sizes[count] = [
                statistics.median(runs)
                for runs in zip(*(in_new_process(start_up, root) for _ in range(3)), strict=True)
            ]
            for batch_size in (256, 64) if count == 50_000 else ():
                serial, parallel = in_new_process(serial_seconds, root, batch_size)
                line = f"batch {batch_size}: {serial * 1e6:.1f} us of serial time per image, and {parallel * 1e6:.0f}"
                goals.append((serial < 1e-5 or batch_size < 256, f"{line} without the GIL (goal 10 us at batch 256)"))
    for name, small, large, limit in zip(
        ("start-up, s", "memory, MB", "s per batch"), *sizes.values(), (11, 11, 1.1), strict=True
    ):
        goals.append((large <= limit * small, f"50,000 and 500,000 files, {name}: {small:.3g} and {large:.3g}"))

    job = {"library": "pipeflow", "root": DATA / "imagenet", "recipe": "training", "threads": 2, "batch_size": 50}
    entrants = {"usual": (contenders.dali_style, job), "crowded": (contenders.dali_style, job | {"threads": 16})}
    (usual, _), (crowded, _), (bare, _) = race(entrants | {"bare": (uncounted, job)}, options.rounds).values()
    goals.append((crowded > 0.85 * usual, f"16 threads: {crowded / usual:.0%} of the rate of 2"))
    goals.append((usual > 0.98 * bare, f"with counters: {usual / bare:.1%} of the rate without (goal 98%)"))
    for met, line in goals:
        print("ok  " if met else "MISS", line)
    return not all(met for met, _ in goals)


if __name__ == "__main__":
    raise SystemExit(main())
