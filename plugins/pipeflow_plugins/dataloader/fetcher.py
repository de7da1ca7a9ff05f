"""Reading and collating one batch of a data set, in whichever process."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pipeflow_plugins.dataloader.generators import GENERATORS, Generator, States, moved, restore, seed_all, states
from pipeflow_plugins.dataloader.subsets import behaves_as, unwrapped
from pipeflow_plugins.pytorch import torch

data = torch.utils.data

Failures: TypeAlias = dict[int, Exception]  # by row

_SEQUENCES = (list, tuple, range, np.ndarray)
_STRIDE = 0x13C6EF372FE94F  # odd, so that no two samples of an epoch share the 32 bits that torch keeps


class Seeds(NamedTuple):
    """Those of a batch's samples. Most data sets need none, so they are computed only when asked for."""

    key: int  # the epoch's
    positions: Sequence[int]

    def at(self, row: int) -> int:
        return (self.key + self.positions[row] * _STRIDE) % (1 << 53)


class Fetcher:
    """Items stay here until they are collated, so that only whole batches travel between processes.

    Seeding costs more than a cheap item does. So a generator is seeded only once the data set has been seen to use it,
    and a batch that shows this is read again. The generators are left as they were found.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batched: bool) -> None:
        self._dataset, self._collate_fn, self._batched = dataset, collate_fn, batched
        self._inner, self._selections = unwrapped(dataset)
        self._reads_batches = batched and callable(getattr(self._inner, "__getitems__", None))
        usual = batched and collate_fn is data.default_collate
        self._gathers = usual and _only_stores(self._inner)
        self._tried = self._reads_batches  # whether an item has shown which generators are used, or none can
        self._splits = self._reads_batches  # whether a batch can be read item by item
        self._used: list[Generator] = []
        self._unused: Sequence[Generator] = GENERATORS
        self._outer: States = {}
        self._items: list[Any] = []
        self._seeds = Seeds(0, [])

    def load(self, keys: list[Any], seeds: Seeds) -> tuple[Failures, Any]:
        """The failures by row, and the batch if there are none. Otherwise `add` and `collate` follow."""
        if self._gathers and (batch := self._gathered(keys)) is not None:
            return {}, batch
        self._seeds, self._outer = seeds, states(self._outer)
        items, failures = self._read(keys, seeds)
        self._items = items if failures else []
        try:
            return failures, None if failures else self._collated(items)
        except Exception:
            if not (self._used and self._splits):
                raise
        # The items were read apart, but the data set may pad them to the longest that it is asked for.
        self._outer = states(self._outer)
        return {}, self._collated(self._watched(self._at_once, keys, seeds)[0])

    def add(self, keys: list[Any], seeds: Seeds) -> tuple[Failures, None]:
        """Read stand-ins, whose rows follow the others'."""
        self._outer = states(self._outer)
        items, failures = self._watched(self._one_by_one, keys, seeds)
        self._items += items
        return failures, None

    def collate(self, rows: Sequence[int]) -> tuple[Failures, Any]:
        items, self._items, self._outer = self._items, [], states(self._outer)
        return {}, self._collated([items[row] for row in rows])

    def _gathered(self, keys: list[Any]) -> Any:
        """The batch of a data set that only stores its items, and so cannot draw."""
        try:
            for indices in self._selections:
                keys = [indices[key] for key in keys]
            if type(inner := self._inner) in _SEQUENCES:
                return data.default_collate([inner[key] for key in keys])
            rows = torch.from_numpy(np.fromiter(map(operator.index, keys), np.int64, len(keys)))
            if type(inner) is torch.Tensor:
                return inner.index_select(0, rows)
            return [tensor.index_select(0, rows) for tensor in inner.tensors]
        except Exception:  # reading one by one tells which key it is
            return None

    def _collated(self, items: Any) -> Any:
        items = items if self._batched else items[0]
        if self._collate_fn is data.default_collate:
            return data.default_collate(items)
        try:  # it may change the items, so it cannot be run again if it turns out to draw
            seed_all(self._seeds.at(0) + 1)
            return self._collate_fn(items)
        finally:
            restore(self._outer)

    def _read(self, keys: list[Any], seeds: Seeds) -> tuple[Any, Failures]:
        if self._tried:
            return self._watched(self._together if self._reads_batches else self._one_by_one, keys, seeds)
        self._tried = True
        first, failed = self._first(keys[0], seeds)
        self._outer = states(self._outer)  # a state that was put back may have another mark
        rest, failures = self._watched(self._one_by_one, keys[1:], Seeds(seeds.key, seeds.positions[1:]))
        return first + rest, failed | {row + 1: error for row, error in failures.items()}

    def _first(self, key: Any, seeds: Seeds) -> tuple[list[Any], Failures]:
        """With all generators seeded, so that a data set that always draws has nothing read twice."""
        try:
            seed_all(seeds.at(0))
            seeded = states()
            result = self._one_by_one([key], seeds)
            self._learn(seeded)
            return result
        finally:
            restore(self._outer)

    def _watched(
        self, read: Callable[..., tuple[Any, Failures]], keys: list[Any], seeds: Seeds
    ) -> tuple[Any, Failures]:
        try:
            result = read(keys, seeds)
            while self._learn(self._outer):
                result = read(keys, seeds)
            return result
        finally:
            restore(self._outer, self._used)

    def _learn(self, before: States) -> bool:
        """Whether a generator that was thought unused has been drawn from."""
        if drawn := moved(before, self._unused):
            self._used += drawn
            self._unused = [generator for generator in self._unused if generator not in drawn]
        return bool(drawn)

    def _together(self, keys: list[Any], seeds: Seeds) -> tuple[Any, Failures]:
        if self._used and self._splits:
            apart = self._one_by_one(keys, seeds)
            if self._splits:
                return apart
        try:
            return self._at_once(keys, seeds)
        except Exception:
            apart = self._one_by_one(keys, seeds)  # which tells which item it is
            if not self._splits:
                raise
            return apart

    def _at_once(self, keys: list[Any], seeds: Seeds) -> tuple[Any, Failures]:
        for generator in self._used:
            generator.seed(seeds.at(0))
        return self._asked_for(keys), {}

    def _asked_for(self, keys: list[Any]) -> Any:
        """`__getitems__` may give a finished batch instead of a list of items."""
        items = self._dataset.__getitems__(keys)
        self._splits &= isinstance(items, list | tuple) and len(items) == len(keys)
        return items

    def _one_by_one(self, keys: list[Any], seeds: Seeds) -> tuple[list[Any], Failures]:
        dataset, used, in_lists = self._dataset, self._used, self._reads_batches
        items: list[Any] = [None] * len(keys)
        failures = {}
        for row, key in enumerate(keys):
            if used:
                seed = seeds.at(row)
                for generator in used:
                    generator.seed(seed)
            try:
                items[row] = self._asked_for([key])[0] if in_lists else dataset[key]
            except Exception as error:
                failures[row] = error
        return items, failures


def _only_stores(dataset: Any) -> bool:
    tensors = dataset.tensors if behaves_as(dataset, data.TensorDataset) else [dataset]
    return type(dataset) in _SEQUENCES or all(type(t) is torch.Tensor and t.layout is torch.strided for t in tensors)
