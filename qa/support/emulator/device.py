"""The test device. Its memory starts poisoned, and its streams do nothing until something waits for them."""

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from pipeflow.cuda.device import Gpu
from qa.support.emulator.arrays import DeviceArray, Functions
from qa.support.emulator.runners import bytes_at, run_body

POISON = 0xFF  # NaN as a float, and -1 as an offset


class Event:
    def __init__(self, device, stream):
        self.device, self.ptr = device, id(self)
        self.mark(stream)

    def mark(self, stream):
        self.stream, self.count = stream, len(self.device.streams[stream])

    def synchronize(self):
        device = self.device
        if device.skips_this_wait():
            return
        device.host_waits[threading.current_thread().name] += 1
        if threading.current_thread() is not threading.main_thread():
            # Give the consumer a head start: a lane's waiting would otherwise cover for the consumer's not waiting.
            with device.changed:
                device.changed.wait_for(lambda: device.done[self.stream] >= self.count, device.patience)
        device.drain(self.stream, self.count)


class EmulatedDevice(Gpu):
    def __init__(self, runner=run_body, patience=0.0, skipped_wait=None):
        self.id, self.name, self.capability, self.pid = 0, "emulated", (8, 0), os.getpid()
        self.xp = Functions(self)
        self.runner, self.patience, self.skipped_wait = runner, patience, skipped_wait
        self.changed = threading.Condition()
        self.streams, self.done = defaultdict(list), Counter()
        self.launches, self.uploads, self.host_waits, self.faults = [], [], Counter(), []
        self.loaded, self.allocations = set(), []
        self._pinned, self._thread, self._handles = [], threading.local(), itertools.count(100)

    # The machinery

    @property
    def current_stream(self):
        return self._thread.stream

    def enqueue(self, stream, work):
        with self.changed:
            self.streams[stream].append(work)

    def drain(self, stream, count=None):
        with self.changed:
            while self.done[stream] < (len(self.streams[stream]) if count is None else count):
                work, self.streams[stream][self.done[stream]] = self.streams[stream][self.done[stream]], None
                self.done[stream] += 1
                try:
                    work()
                except Exception as error:  # on a GPU too, a fault is not raised where the work was enqueued
                    self.faults.append(error)
            self.changed.notify_all()

    def skips_this_wait(self):
        """Whether `skipped_wait`, a file's name and a line, is among the callers."""
        frame = sys._getframe() if self.skipped_wait else None
        while frame and (Path(frame.f_code.co_filename).name, frame.f_lineno) != self.skipped_wait:
            frame = frame.f_back
        return frame is not None

    def _memory(self, size):
        memory = mmap.mmap(-1, size)
        (array := np.frombuffer(memory, np.uint8))[:] = POISON
        return memory, array  # never freed, since freeing on a GPU waits for all work

    # Gpu's methods

    def selected(self):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def new_stream(self):
        self._thread.stream = next(self._handles)
        yield self._thread.stream

    @property
    def driver(self):
        return DRIVER

    def record(self, stream):
        event = Event(self, stream)
        EVENTS[event.ptr] = event
        return event

    def wait(self, stream, event):
        if not self.skips_this_wait():
            other, count = event.stream, event.count
            self.enqueue(stream, lambda: self.drain(other, count))

    def allocate(self, size):
        self.allocations.append(array := self._memory(size)[1])
        return SimpleNamespace(ptr=array.ctypes.data)

    def allocate_pinned(self, size):
        memory, array = self._memory(size)
        self._pinned.append(array)
        return memory

    def is_pinned(self, address):
        return any(0 <= address - array.ctypes.data < array.size for array in self._pinned)

    def array(self, address, size, owner):
        return DeviceArray(self, bytes_at(address, size), owner)

    def copy(self, stream, target, source, size):
        if any(0 <= target - array.ctypes.data < array.size for array in self.allocations):
            assert self.is_pinned(source), "an upload from pageable memory is not asynchronous"
            self.uploads.append(size)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def from_dlpack(self, tensor):
        return tensor.__dlpack__(stream=self.current_stream)

    def load(self, kernel):
        self.loaded.add(kernel)

    def launch(self, kernel, grid, parameters):
        assert kernel in self.loaded, "build() did not compile this kernel"
        assert min(grid) > 0 and max(grid[1:]) < 1 << 16
        self.launches.append(kernel)
        self.enqueue(self.current_stream, lambda: self.runner(kernel, grid, parameters))


EVENTS = {}


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
def _record_event(event, stream):
    EVENTS[event].mark(stream)
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)
def _await_event(handle):
    event = EVENTS[handle]
    if event.device.skipped_wait != "cuEventSynchronize":
        event.device.drain(event.stream, event.count)
    return 0


DRIVER = {"cuEventRecord": _record_event, "cuEventSynchronize": _await_event}
