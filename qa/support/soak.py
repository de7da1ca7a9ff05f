"""Long runs with injected faults. Every sample holds its own index, so that a mix-up shows as well as a loss."""

import contextlib
import gc
import io
import mmap
import os
import random
import signal
import sys
import threading
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeflow import Loader, Pipeline, SampleError, SampleWarning, fn
from qa.support.files import write_tree
from qa.support.server import Server

LENGTH, BATCH_SIZE = 2000, 64
RAISING = frozenset(range(7, LENGTH, 100))  # an operator refuses these in every epoch
FLAKY = range(3, LENGTH, 20)  # storage fails for some of these, some of the time


def pixels(index):
    return np.full((4, 4, 3), (index // 256, index % 256, 9), np.uint8)


def index_of(images):
    return images[..., 0, 0, 0].astype(int) * 256 + images[..., 0, 0, 1]


def picky(image):
    if index_of(image) in RAISING:
        raise ValueError("the operator refuses this sample", image)
    return image


def png(index):
    Image.fromarray(pixels(index)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Files:
    """Files that vanish or are cut short while they are being read, and come back."""

    def __init__(self, folder, rng, cleanup):
        self.rng, self.injected, self.damaged = rng, Counter(), []
        self.paths = write_tree(folder, {f"{n}.png": png(n) for n in range(LENGTH)})

    def graph(self):
        encoded, labels = fn.readers.file(files=self.paths, random_shuffle=True)
        return fn.flip(fn.decoders.image(encoded)), labels

    def strike(self, labels):
        if len(self.damaged) == 10:
            healed = self.damaged.pop(0)
            self.paths[healed].write_bytes(png(healed))
        if (index := self.rng.choice(FLAKY)) not in self.damaged:
            self.damaged.append(index)
            if self.rng.random() < 0.5:
                self.paths[index].unlink()
                self.injected["files deleted"] += 1
            else:
                os.truncate(self.paths[index], self.rng.randrange(45))
                self.injected["files truncated"] += 1


class Remote(Files):
    """A web server that refuses requests, and hangs up halfway through others. Retries save most of them."""

    def __init__(self, folder, rng, cleanup):
        super().__init__(folder, rng, cleanup)
        self.luck = random.Random(rng.random())
        self.server = cleanup.enter_context(Server(folder, fault=self.fault, keep_log=False))

    def graph(self):
        urls = [f"{self.server.url}/{path.name}" for path in self.paths]
        encoded, labels = fn.readers.file(files=urls, random_shuffle=True, retries=1, max_requests=8)
        return fn.decoders.image(encoded), labels

    def fault(self, path):
        if int(Path(path).stem) in FLAKY and self.luck.random() < 0.2:
            self.injected["storage errors"] += 1
            return self.luck.choice([404, 500, 503, "drop"])

    def strike(self, labels):
        pass


class Items:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return picky(pixels(index)), os.getpid()


class Workers:
    """A data set on worker processes, which are killed from time to time."""

    def __init__(self, folder, rng, cleanup):
        self.rng, self.injected, self.killed = rng, Counter(), set()

    def graph(self):
        return fn.readers.dataset(Items(), parallel=True, random_shuffle=True)

    def strike(self, pids):
        # Only this kills a worker, so one that it has not killed yet still owns its number.
        if (pid := int(pids[0])) not in self.killed and (not self.killed or self.rng.random() < 0.005):
            self.killed.add(pid)
            os.kill(pid, signal.SIGKILL)
            self.injected["workers killed"] += 1


class Usage(NamedTuple):
    resident_mb: float
    objects: int  # Python's small blocks, which show a leak long before the resident size does
    threads: int
    descriptors: int

    @classmethod
    def now(cls):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6
        gc.collect()
        return cls(resident, sys.getallocatedblocks(), threading.active_count(), len(os.listdir("/proc/self/fd")))


class Soak:
    """Runs epochs over one kind of faulty source, and accounts for every sample of each."""

    def __init__(self, kind, folder, on_error, seed=0):
        self.rng, self.cleanup, self.totals = random.Random(seed), contextlib.ExitStack(), Counter()
        self.source = kind(folder, self.rng, self.cleanup)
        with Pipeline(BATCH_SIZE, 3, seed=seed, on_error=on_error, py_num_workers=2) as self.pipe:
            images, other = self.source.graph()
            self.pipe.set_outputs(fn.python_function(images, function=picky), other)
        self.loader = self.cleanup.enter_context(Loader(self.pipe))

    def close(self):
        self.cleanup.close()

    def epoch(self, leave=None):
        """One epoch. With `leave`, the loop is left early, and the epoch is then "resumed" or "abandoned"."""
        epoch, delivered, reported = self.totals["epochs"], [], []
        with warnings.catch_warnings(record=True, action="always", category=SampleWarning) as caught:
            self._loop(delivered, reported, self.rng.randrange(1, len(self.loader)) if leave else None)
            if leave == "resumed":
                self.loader.load_state_dict(self.loader.state_dict())
                self._loop(delivered, reported, None)
        listed = [error for error in self.pipe.failures if error.epoch == epoch]
        assert len(listed) == sum(warning.category is SampleWarning for warning in caught)
        assert not (listed if self.pipe.on_error == "raise" else reported)
        assert all(error.epoch == epoch for error in reported)
        self._account(delivered, [error.index for error in reported + listed], whole=leave != "abandoned")
        self.totals.update(epochs=1, delivered=len(delivered), reported=len(reported + listed))
        self.totals.update([f"loops {leave}"] if leave else [])

    def _loop(self, delivered, reported, batches):
        loop, taken = iter(self.loader), 0
        while taken != batches:
            try:
                images, other = next(loop)
            except StopIteration:
                return
            except SampleError as error:
                reported.append(error)
            except RuntimeError as error:  # it costs no sample: asking again gives the same batch
                self.totals["deaths raised"] += 1
                assert "killed by signal 9" in str(error)
                assert self.totals["deaths raised"] <= self.source.injected["workers killed"]
            else:
                info, taken = self.loader.info, taken + 1
                assert info.epoch == self.totals["epochs"] and index_of(images).tolist() == info.indices.tolist()
                delivered += info.indices[: info.valid].tolist()
                self.source.strike(other)

    def _account(self, delivered, reported, whole):
        assert len(set(reported)) == len(reported), "a sample was reported twice"
        assert RAISING.isdisjoint(delivered), "a bad sample was delivered"
        assert RAISING.union(FLAKY).issuperset(reported), "a sound sample was reported"
        seen = Counter(delivered + reported)
        extra = len(reported) if self.pipe.on_error == "replace" else 0  # each one's stand-in
        assert seen.total() - len(seen) <= extra, "a sample came twice"
        if whole:
            assert sorted(seen) == list(range(LENGTH)), "a sample was lost"
            assert seen.total() == LENGTH + extra
