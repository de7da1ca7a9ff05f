"""The global random generators of Python, NumPy and torch, which data sets and samplers draw from."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeflow_plugins.pytorch import torch


def seed_all(seed: int) -> None:
    """NumPy and torch have one algorithm and keep 32 bits of a seed, so each gets other bits."""
    random.seed(seed)
    np.random.seed(seed >> 21 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


def states() -> tuple[Any, ...]:
    """Two of these are equal if nothing was drawn in between."""
    name, key, *rest = np.random.get_state()
    return random.getstate(), (name, np.asarray(key).tobytes(), *rest), torch.get_rng_state().numpy().tobytes()


def restore(saved: tuple[Any, ...]) -> None:
    python, (name, key, *rest), own = saved
    random.setstate(python)
    np.random.set_state((name, np.frombuffer(key, np.uint32), *rest))  # type: ignore[arg-type]
    torch.set_rng_state(torch.frombuffer(bytearray(own), dtype=torch.uint8))


class Aside:
    """A with-block that draws from generators of its own, and goes on with them when it is entered again."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._outer = states()
        if self._own:
            restore(self._own)
        else:
            seed_all(self._seed)

    def __exit__(self, *exception: object) -> None:
        self._own = states()
        restore(self._outer)


def drawn_aside(start: Callable[[], Iterator[Any]], seed: int) -> Iterator[Any]:
    """The values of the iterator that `start` makes, whose draws are then a function of `seed`."""
    with (aside := Aside(seed)):
        iterator = start()

    def take() -> Any:
        with aside:
            return (next(iterator),)

    return (value for (value,) in iter(take, None))
