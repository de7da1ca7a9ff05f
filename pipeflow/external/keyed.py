"""Values of an external source that are dicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image


@dataclass(frozen=True)
class Keys:
    """Where a dict's arrays are, as the first one shows. Entries that are None there are left out."""

    paths: tuple[tuple[Any, ...], ...]
    layouts: tuple[str, ...]

    @classmethod
    def of(cls, value: Any, *, batched: bool) -> Self | None:
        """None unless it is a dict or, as a batch, a list of them."""
        if batched and isinstance(value, list | tuple) and value:
            value, batched = value[0], False
        if not isinstance(value, Mapping):
            return None
        leaves = _leaves(value, ())
        firsts = [leaf[0] if batched and isinstance(leaf, list) and leaf else leaf for leaf in leaves.values()]
        return cls(tuple(leaves), tuple("HWC" if isinstance(first, Image.Image) else "" for first in firsts))

    def split(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple):
            return [[_follow(item, path) for item in value] for path in self.paths]
        return [_follow(value, path) for path in self.paths]

    def spread(self, name: str, setting: Any) -> list[Any]:
        """A setting for each array, from one for all or a dict with some of the keys."""
        if isinstance(setting, list | tuple):
            raise TypeError(f"the source gives dicts, so {name} must be one value or a dict")
        if not isinstance(setting, Mapping):
            return [setting] * len(self.paths)
        given = _leaves(setting, ())
        if unknown := given.keys() - set(self.paths):
            raise ValueError(f"{name} names {_spelled(unknown.pop())}, which the source's first value does not have")
        return [given.get(path) for path in self.paths]

    def nest(self, values: Sequence[Any]) -> dict[Any, Any]:
        nested: dict[Any, Any] = {}
        for path, value in zip(self.paths, values, strict=True):
            inner = nested
            for key in path[:-1]:
                inner = inner.setdefault(key, {})
            inner[path[-1]] = value
        return nested


class GivesDicts(TypeError):
    """A source that was expected to give arrays begins with a dict."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.keys = keys

    def __str__(self) -> str:
        return "the source gives dicts. Leave out num_outputs, and give any dtype, ndim or layout as a dict by key"


def _leaves(value: Any, path: tuple[Any, ...]) -> dict[tuple[Any, ...], Any]:
    if isinstance(value, Mapping):
        return {found: leaf for key, inner in value.items() for found, leaf in _leaves(inner, (*path, key)).items()}
    return {} if value is None else {path: value}


def _follow(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if not isinstance(value, Mapping) or value.get(key) is None:
            raise ValueError(f"the source's first value had {_spelled(path)}, but this one does not")
        value = value[key]
    return value


def _spelled(path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in path)
