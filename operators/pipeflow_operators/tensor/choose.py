"""Different operators for different samples."""

from collections.abc import Callable, Sequence
from typing import Any

from pipeflow.custom import DataNode, Fork, operator


@operator(gpu=True)
def cond(
    predicate: DataNode | bool,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    /,
    *operands: Any,
    name: str | None = None,
) -> Any:
    """Take each sample through one of two functions. The operators in a function see only the samples that take it.

    >>> fn.cond(fn.random.coin_flip(), fn.flip, lambda images: images, images)

    Args:
        predicate: One value per sample, which is true unless it is zero. A Python value chooses while tracing.
        if_true: Called once, with the operands. Both functions return a node, or like tuples or dicts of them. The
            results must agree in type and rank, and may differ in shape.
    """
    _check([if_true, if_false])
    if not isinstance(predicate, DataNode):
        return (if_true if predicate else if_false)(*operands)
    fork = Fork("cond", predicate, label=name)
    return fork.merge(fork.trace([if_true, if_false], *operands))


@operator(gpu=True)
def switch(
    index: DataNode | int, branches: Sequence[Callable[..., Any]], /, *operands: Any, name: str | None = None
) -> Any:
    """Take each sample through one of several functions. See `cond`.

    >>> fn.switch(labels, [fn.flip, lambda images: images, lambda images: fn.flip(images, vertical=1)], images)

    Args:
        index: One integer per sample, from 0 to `len(branches) - 1`.
    """
    _check(branches)
    if isinstance(index, DataNode):
        fork = Fork("switch", index, len(branches), name)
        return fork.merge(fork.trace(branches, *operands))
    if not 0 <= index < len(branches):
        raise ValueError(f"the index must be from 0 to {len(branches) - 1}, not {index}")
    return branches[index](*operands)


def _check(branches: Sequence[Any]) -> None:
    if not branches or not all(map(callable, branches)):
        raise TypeError(f"the branches must be functions, such as lambda: fn.flip(images), not {branches!r}")
