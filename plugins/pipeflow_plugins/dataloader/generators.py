"""The global random generators of Python, NumPy and torch, which data sets and samplers draw from."""

import ctypes
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pipeflow_plugins.pytorch import torch


@dataclass(frozen=True, eq=False)
class Generator:
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    mark: Callable[[], object]  # changes with the state, and costs far less


class _Saved(NamedTuple):
    mark: object
    state: Any


States: TypeAlias = dict[Generator, _Saved]


def _memory(value: object) -> "ctypes.Array[ctypes.c_char]":
    """A view of an object's own fields, where Python's and NumPy's generators keep what takes 70 µs to ask for."""
    view = (ctypes.c_char * (type(value).__basicsize__ - object.__basicsize__)).from_address(
        id(value) + object.__basicsize__
    )
    vars(view)["owner"] = value  # which must outlive it
    return view


def _shows_in_memory(owner: object, draw: Callable[[], object]) -> bool:
    before = _memory(owner).raw
    draw()
    return _memory(owner).raw != before


def _python() -> Generator:
    shared, probe = random.random.__self__, random.Random(0)  # type: ignore[attr-defined]
    readable, fields = _shows_in_memory(probe, probe.random), _memory(shared)
    mark = (lambda: (fields.raw, shared.gauss_next)) if readable else shared.getstate
    return Generator(shared.seed, shared.getstate, shared.setstate, mark)


def _numpy() -> Generator:
    shared, probe = np.random.mtrand._rand, np.random.RandomState(bits := np.random.MT19937(0))

    def get_state() -> Any:
        state: Any = shared.get_state(legacy=False)
        if "key" in state["state"]:  # a list is set many times faster
            state["state"]["key"] = state["state"]["key"].tolist()
        return state

    def mark() -> object:
        return (fields.raw, fields_of(np.random.mtrand.get_bit_generator()).raw) if readable else repr(get_state())

    fields, fields_of = _memory(shared), functools.lru_cache(1)(_memory)
    readable = _shows_in_memory(bits, probe.random) and _shows_in_memory(probe, probe.normal)  # which keeps a spare
    # NumPy and torch have one algorithm and keep 32 bits of a seed, so each gets other bits.
    return Generator(lambda seed: np.random.seed(seed >> 21 & 0xFFFFFFFF), get_state, shared.set_state, mark)


def _torch() -> Generator:
    shared = torch.default_generator
    return Generator(
        shared.manual_seed, shared.get_state, shared.set_state, lambda: shared.get_state().numpy().tobytes()
    )


GENERATORS = (_python(), _numpy(), _torch())


def seed_all(seed: int) -> None:
    for generator in GENERATORS:
        generator.seed(seed)


def states(earlier: States | None = None) -> States:
    """Those of `earlier` that still hold are not fetched again."""
    now = earlier or {}
    for generator in moved(now) if now else GENERATORS:
        now = now | {generator: _Saved(generator.mark(), generator.get_state())}
    return now


def moved(since: States, among: Iterable[Generator] = GENERATORS) -> list[Generator]:
    return [generator for generator in among if generator.mark() != since[generator].mark]


def restore(saved: States, among: Iterable[Generator] = GENERATORS) -> None:
    for generator in among:
        generator.set_state(saved[generator].state)


class Aside:
    """A with-block that draws from generators of its own, and goes on with them when it is entered again."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: States = {}
        self._outer: States = {}

    def __enter__(self) -> None:
        self._outer = states(self._outer)
        if self._own:
            restore(self._own)
        else:
            seed_all(self._seed)

    def __exit__(self, *exception: object) -> None:
        self._own = states(self._own)
        restore(self._outer)


def drawn_aside(start: Callable[[], Iterator[Any]], seed: int, at_once: int = 1) -> Iterator[Any]:
    """The values of the iterator that `start` makes, whose draws are then a function of `seed`."""
    with (aside := Aside(seed)):
        iterator = start()

    def take() -> list[Any]:
        with aside:
            return list(itertools.islice(iterator, at_once))

    def take_one(_: None) -> Any:
        with aside:
            return next(iterator)

    if at_once == 1:  # unlike a chain, a map goes on after an error
        return map(take_one, itertools.repeat(None))
    return itertools.chain.from_iterable(iter(take, []))
