"""Seeing what a data set is, through any `Subset`s and subclasses that change nothing."""

from collections.abc import Sequence
from typing import Any

from pipeflow_plugins.pytorch import torch


def unwrapped(dataset: Any) -> tuple[Any, list[Sequence[int]]]:
    """What lies inside any `Subset`s, and their indices from the outermost on."""
    selections: list[Sequence[int]] = []
    while behaves_as(dataset, torch.utils.data.Subset):
        dataset, selections = dataset.dataset, [*selections, dataset.indices]
    return dataset, selections


def behaves_as(dataset: Any, base: type) -> bool:
    kind, methods = type(dataset), ("__getitem__", "__getitems__", "__len__")
    return isinstance(dataset, base) and all(getattr(kind, n, None) is getattr(base, n, None) for n in methods)
