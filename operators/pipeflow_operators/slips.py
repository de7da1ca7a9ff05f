"""Warnings of arguments that are valid, but are written as torchvision or DALI would mean them."""

import warnings
from typing import Any

import numpy as np

from pipeflow.custom import DataNode, ImageOperator, calling


def warn_of_fractions(data: DataNode, mean: Any, std: Any) -> None:
    """Statistics such as torchvision's `Normalize` takes do not suit uint8."""
    if data.spec.dtype != np.uint8 or any(value is None or isinstance(value, DataNode) for value in (mean, std)):
        return
    means, stds = np.asarray(mean), np.asarray(std)
    if means.size and ((means > 0) & (means < 1)).all() and ((stds > 0) & (stds <= 1)).all():
        _warn_at_call(
            f"has mean={mean} and std={std}, which suit pixels from 0 to 1, but its input is uint8, from 0 to 255. "
            "Multiply both by 255"
        )


def warn_of_probability(flag: Any) -> None:
    if isinstance(flag, float) and 0 < flag < 1:
        _warn_at_call(f"takes {flag} for yes, and flips every image. Give fn.random.coin_flip(probability={flag})")


def warn_of_filtered_channels(data: DataNode) -> None:
    """DALI's image operators name the layout that they assume, so that a later filter leaves the channels apart."""
    if data.spec.ndim == 3 and _is_unnamed_image(data):
        _warn_at_call(
            "mixes the channels, because its input has no layout, though an earlier operator took it as HWC. "
            'Name it with layout="HWC" on its source, or with fn.reshape(data, layout="HWC")'
        )


def _is_unnamed_image(data: DataNode) -> bool:
    waiting, seen = [data], set()
    while waiting:
        made = waiting.pop()
        if made.spec.layout or made.spec.ndim != data.spec.ndim or made.node in seen:
            continue
        if isinstance(made.node.operator, ImageOperator):
            return True
        seen.add(made.node)
        waiting += made.node.inputs
    return False


def _warn_at_call(predicate: str) -> None:
    """The user's line may have left the stack, since a call can wait for `build`."""
    with calling("the operator") as origin:
        file, _, line = origin.location.rpartition(":")
    warnings.warn_explicit(f"{origin.operator} {predicate}", UserWarning, file, int(line))
