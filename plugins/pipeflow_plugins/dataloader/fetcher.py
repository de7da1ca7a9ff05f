"""Reading and collating one batch of a data set, in whichever process."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from pipeflow_plugins.dataloader.generators import seed_all, states
from pipeflow_plugins.pytorch import torch


class Fetcher:
    """Items stay here until they are collated, so that only whole batches travel between processes.

    Seeding costs more than a cheap item does. So it is left out for as long as the data set is seen to draw nothing.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batched: bool) -> None:
        self._dataset, self._collate_fn, self._batched = dataset, collate_fn, batched
        self._reads_batches = batched and _reads_batches(dataset)
        self._draws: bool | None = None
        self._items: list[Any] = []
        self._seed = 0

    def load(self, keys: list[Any], seeds: list[int]) -> tuple[dict[int, Exception], Any]:
        """The failures by row, and the batch if there are none. Otherwise `add` and `collate` follow."""
        self._seed = seeds[0] + 1
        items, failures = self._read(keys, seeds)
        self._items = items if failures else []
        return failures, None if failures else self._collated(items)

    def add(self, keys: list[Any], seeds: list[int]) -> tuple[dict[int, Exception], None]:
        """Read stand-ins, whose rows follow the others'."""
        items, failures = self._one_by_one(keys, seeds)
        self._items += items
        return failures, None

    def collate(self, rows: Sequence[int]) -> tuple[dict[int, Exception], Any]:
        items, self._items = self._items, []
        return {}, self._collated([items[row] for row in rows])

    def _collated(self, items: Any) -> Any:
        if self._collate_fn is not torch.utils.data.default_collate:
            seed_all(self._seed)
        return self._collate_fn(items if self._batched else items[0])

    def _read(self, keys: list[Any], seeds: list[int]) -> tuple[Any, dict[int, Exception]]:
        if self._draws is False or (self._draws is None and self._reads_batches):
            seed_all(seeds[0])
            before = states()
            with contextlib.suppress(Exception):  # reading one by one tells which item it is
                dataset = self._dataset
                items = dataset.__getitems__(keys) if self._reads_batches else [dataset[key] for key in keys]
                self._draws = isinstance(items, list) and states() != before  # what is no list cannot be split
                if not self._draws:
                    return items, {}
        return self._one_by_one(keys, seeds)

    def _one_by_one(self, keys: list[Any], seeds: list[int]) -> tuple[list[Any], dict[int, Exception]]:
        items: list[Any] = [None] * len(keys)
        failures = {}
        for row, (key, seed) in enumerate(zip(keys, seeds, strict=True)):
            seed_all(seed)
            before = states() if self._draws is None else None
            try:
                items[row] = self._dataset.__getitems__([key])[0] if self._reads_batches else self._dataset[key]
            except Exception as error:
                failures[row] = error
            if before:
                self._draws = states() != before
        return items, failures


def _reads_batches(dataset: Any) -> bool:
    while type(dataset) is torch.utils.data.Subset:  # whose `__getitems__` only passes the keys on
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
