"""Checks of the arguments that operators of any subject take."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pipeflow.custom import Argument, DataNode

NOT_NEGATIVE = Argument(1, lambda values: np.isfinite(values) & (values >= 0), "finite and not negative")


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, DataNode) or not hasattr(value, "__index__") or not least <= value < 2**31:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def number(name: str, value: Any, test: Callable[[float], bool] = lambda _: True, expected: str = "finite") -> float:
    if not isinstance(value, int | float | np.number) or not (np.isfinite(value) and test(float(value))):
        raise ValueError(f"{name} must be a constant that is {expected}, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Iterable[Any]) -> Any:
    if isinstance(value, DataNode) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
