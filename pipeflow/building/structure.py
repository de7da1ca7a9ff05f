"""Outputs that are nested in dicts, lists and tuples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting with `function` of each leaf. A list or tuple of plain numbers is one leaf."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if not isinstance(tree, list | tuple) or _is_numbers(tree):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)


def flatten(
    returned: Any, expand: Callable[[Any], Any] = lambda leaf: leaf
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of what a pipeline's function returned, and a function that nests as many other values alike.

    `expand` may first turn a leaf into a dict.
    """
    leaves: list[Any] = []
    several = isinstance(returned, list | tuple)  # the outermost sequence always becomes a plain tuple
    outlines = [map_leaves(leaves.append, map_leaves(expand, part)) for part in (returned if several else [returned])]

    is_flat = all(outline is None for outline in outlines)
    is_flat_dict = not several and type(outlines[0]) is dict and all(v is None for v in outlines[0].values())

    def nest(values: Sequence[Any]) -> Any:
        if is_flat:  # these short cuts are for every batch's sake
            return tuple(values) if several else values[0]
        if is_flat_dict:
            return dict(zip(outlines[0], values, strict=True))
        remaining = list(values)[::-1]
        parts = tuple(map_leaves(lambda _: remaining.pop(), outline) for outline in outlines)
        return parts if several else parts[0]

    return leaves, nest


def _is_numbers(items: Sequence[Any]) -> bool:
    return bool(items) and all(
        isinstance(item, int | float) or (isinstance(item, list | tuple) and _is_numbers(item)) for item in items
    )
