"""A scan's parts, which are runs of samples, and how any number of processes make them together."""

import contextlib
import json
import os
import random
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.notices import log
from pipeflow.errors import SampleError
from pipeflow_operators.storage.disk import making, replacing
from pipeflow_operators.storage.versions import is_lasting

PATIENCE_SECONDS = 60.0  # with a process that holds a part and gets nowhere. One that dies lets go at once
_POLL_SECONDS = 0.05
_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass
class Part:
    indices: Array  # of the good samples
    data: list[Array]  # for each output, their bytes end to end
    shapes: list[Array]
    failures: list[SampleError]

    @property
    def is_lasting(self) -> bool:
        """Whether making it again would give the same."""
        return all(is_lasting(error.__cause__) for error in self.failures)


class Folder:
    """The parts of one scan. Whoever is first makes a part, so no process needs to know of the others."""

    def __init__(self, path: Path, *, with_failures: bool) -> None:
        self._path, self._with_failures = path, with_failures
        self._is_full = False
        with contextlib.suppress(OSError):  # keeping a part says so
            path.mkdir(exist_ok=True)
            os.utime(path)

    def remove_unused_siblings(self) -> None:
        """Only age tells that a scan is superseded: another script or environment may still ask for it."""
        for other in self._path.parent.glob("*"):
            with contextlib.suppress(OSError):  # another rank has removed it
                if other != self._path and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                    shutil.rmtree(other)

    def gather(self, numbers: list[int], make: Callable[[int], Part]) -> Iterator[tuple[int, Part]]:
        """These parts, in any order."""
        pending, place, slowest = list(numbers), 0, 0.0
        busy: set[int] = set()  # those found in other hands since the last pause
        waiting_since = time.monotonic()
        while pending:
            number, began = pending[place], time.monotonic()
            with making(self._file(number), wait=False) as mine:
                part = self.load(number)
                is_overdue = began - waiting_since > max(PATIENCE_SECONDS, 10 * slowest)
                if is_own := part is None and (mine or is_overdue):
                    part = self._keep(number, make(number))
                    slowest = max(slowest, time.monotonic() - began)
            if part is None:
                busy.add(number)
            else:
                yield pending.pop(place), part
                waiting_since = time.monotonic()
            if is_own:  # the next part is being prefetched
                place %= max(len(pending), 1)
            elif pending:  # away from the other process, which would only be met again
                if not (free := [n for n, other in enumerate(pending) if other not in busy]):
                    time.sleep(_POLL_SECONDS)
                    busy.clear()
                place = random.SystemRandom().choice(free or [0])

    def load(self, number: int) -> Part | None:
        try:
            with open(self._file(number), "rb") as file, np.load(file, allow_pickle=False) as stored:
                outputs = range(int(stored["outputs"]))  # the archive's checksums are tested as it is read
                data, shapes = ([stored[f"{name}{n}"] for n in outputs] for name in ("data", "shapes"))
                failures = [SampleError(*told) for told in json.loads(stored["failures"].tobytes())]
                part = Part(stored["indices"], data, shapes, failures)
        except Exception:  # absent, or damaged in any of the ways that zipfile and NumPy report
            return None
        return part if self._with_failures or not failures else None

    def _keep(self, number: int, part: Part) -> Part:
        if first := self.load(number):  # where there are no locks, all must still agree
            return first
        if not part.is_lasting:
            return part
        told = [(e.source, e.index, e.epoch, e.operator, e.location, e.reason) for e in part.failures]
        arrays = {"indices": part.indices, "outputs": np.array(len(part.data))}
        arrays["failures"] = np.frombuffer(json.dumps(told).encode(), np.uint8)
        for n, (data, shapes) in enumerate(zip(part.data, part.shapes, strict=True)):
            arrays |= {f"data{n}": data, f"shapes{n}": shapes}
        try:
            with replacing(self._file(number)) as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
        except OSError as error:
            if not self._is_full:
                log.warning("the scan cannot be kept in %s: %s", self._path, error)
            self._is_full = True
        return part

    def _file(self, number: int) -> Path:
        return self._path / f"{number}.npz"
