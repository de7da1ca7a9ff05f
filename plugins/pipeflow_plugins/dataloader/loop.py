"""One `for` loop over a `DataLoader`, and the place that it has reached."""

import itertools
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pipeflow import ErrorBudgetExceeded, SampleError
from pipeflow.custom import derive_key
from pipeflow.sampling.sampler import Sampler, Step
from pipeflow.sampling.sharding import Segment
from pipeflow_plugins.dataloader import orders
from pipeflow_plugins.dataloader.generators import drawn_aside
from pipeflow_plugins.dataloader.memory import moved
from pipeflow_plugins.dataloader.steps import SampledStep, sampled
from pipeflow_plugins.pytorch import torch

if TYPE_CHECKING:
    from pipeflow_plugins.dataloader.loader import DataLoader


class Place(NamedTuple):
    """Where the next batch is. `position` counts samples if pipeflow makes the order, and batches otherwise."""

    epoch: int = 0
    position: int = 0
    check: int | None = None  # of the last batch's indices, to notice a sampler that does not repeat itself
    sampler_epoch: int | None = None  # a `DistributedSampler`'s, which `position` belongs to
    segments: tuple[Segment, ...] = ()  # how the epoch was consumed so far, if its sampler deals it out


class Loop:
    """One epoch. It begins at its first batch, because Lightning calls `iter` before it sets the epoch."""

    def __init__(self, loader: "DataLoader", skip: int | None = None) -> None:
        self._loader, self._skip = loader, skip
        self._place: Place | None = None
        self._token, self._finished = object(), False
        self._take = Loop._from_stream if loader._streams else Loop._from_pipeline

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __del__(self) -> None:
        if self._loader._loop is self._token and self._loader._built:
            self._loader._built[1].rest(self._loader)

    def __next__(self) -> Any:
        loader = self.opened()._loader
        if self._finished or self._place is None:
            raise StopIteration
        batch = self._take(self, self._place)
        return batch if loader.device is None else moved(batch, loader.device, non_blocking=loader.pin_memory)

    def opened(self) -> Self:
        self._place = self._place or self._open()
        return self

    def _open(self) -> Place:
        loader = self._loader
        place = loader._begin(self._token)
        if loader._streams:
            place = place if self._skip is None else Place(place.epoch, self._skip)
            self._stream = _streamed(loader, place)
            return place
        if loader.pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory=True has no effect, because PyTorch finds no GPU", stacklevel=3)
        self._step = _first_step(loader, place, self._skip)
        if loader._built:
            loader._built[1].rest(loader)
        if self._step.epoch > place.epoch:
            self._reach(Place(place.epoch + 1))
        return place

    def _from_stream(self, place: Place) -> Any:
        try:
            batch = next(self._stream)
        except StopIteration:
            self._reach(Place(place.epoch + 1))
            raise
        self._reach(Place(place.epoch, place.position + 1))
        return batch

    def _from_pipeline(self, place: Place) -> Any:
        loader, step = self._loader, self._step
        batches = loader._current()
        try:
            batch, loader.info = batches.batch(loader, step)
        except (SampleError, ErrorBudgetExceeded):
            raise  # asking again gives the rest of this batch
        except Exception:  # asking again gives the next batch, as it does under torch
            self._step, self._finished = step.next, step.next.epoch > place.epoch
            raise
        self._step = after = step.next
        if after.epoch > place.epoch:
            self._reach(Place(after.epoch))
            batches.rest(loader)
        else:
            self._reach(Place(after.epoch, after.position, _check_of(step), place.sampler_epoch, after.segments))
        return batch

    def _reach(self, place: Place) -> None:
        self._finished = not place.position
        self._place = place
        if self._loader._loop is self._token:
            self._loader._place, self._loader._begun = place, not self._finished


def _check_of(step: Step) -> int | None:
    return zlib.crc32(step.indices.tobytes()) if isinstance(step, SampledStep) else None


def _first_step(loader: "DataLoader", place: Place, skip: int | None) -> Step:
    """`skip` is a number of batches from the epoch's start, to begin at instead."""
    any_keys = loader._batches(for_loop=True).any_keys
    if orders.reader_keywords(loader):
        sampler = orders.sampler_of(loader, None if place.sampler_epoch is None else place.sampler_epoch - place.epoch)
        step = sampler.step(place.epoch, place.position, place.segments) if skip is None else sampler.step(place.epoch)
        ahead = skip or 0
    else:
        rank, ranks = (loader._share.rank, loader._share.ranks) if loader._share else (0, 1)
        model = Sampler(loader._size(), 1, rank, ranks, "partial", loader._key(), ())
        step = sampled(orders.drawn(loader, place.epoch), model, place.epoch, any_keys=any_keys)
        ahead = place.position if skip is None else skip
    check = None
    for _ in range(ahead):
        if step.epoch == place.epoch:
            check, step = _check_of(step), step.next
    if skip is None and place.check not in (None, check) and not loader._share:
        warnings.warn(
            "the sampler gives other batches than when the state was saved, so this epoch repeats some samples and "
            "misses others. Make its order a function of set_epoch, and give each rank its own state",
            stacklevel=5,
        )
    return step


def _streamed(loader: "DataLoader", place: Place) -> Iterator[Any]:
    """An iterable data set decides its own order and shards, so there is nothing for a graph to do."""
    seed, given = derive_key("stream", loader._key(), place.epoch), loader.generator
    start = partial(torch.utils.data.DataLoader.__iter__, loader)
    loader.generator = torch.Generator().manual_seed(seed)  # which seeds torch's workers
    try:
        batches = start() if loader.num_workers else drawn_aside(start, seed)
    finally:
        loader.generator = given
    next(itertools.islice(batches, place.position, place.position), None)
    return batches
