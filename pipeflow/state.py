"""A loader's position as plain JSON data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeflow.errors import StateError
from pipeflow.runtime.sampler import Sampler, Step

FORMAT_VERSION = 1


def save(step: Step, fingerprints: list[str]) -> dict[str, Any]:
    sampler = step.sampler
    readers = zip(fingerprints, sampler.orders, strict=True)
    return {
        "version": FORMAT_VERSION,
        "epoch": step.epoch,
        "position": step.position,
        "seed": sampler.seed,
        "length": sampler.length,
        "readers": [{"fingerprint": mark, "shuffle": order.shuffle, "seed": order.seed} for mark, order in readers],
    }


def restore(state: Any, sampler: Sampler, fingerprints: list[str], *, keep_seed: bool) -> Step:
    """The step that a state names, under the seeds that it was saved with."""
    if (version := _field(state, "version", int)) != FORMAT_VERSION:
        raise StateError(f"the loader state has format version {version}, but this pipeflow reads {FORMAT_VERSION}")
    epoch, position, length, seed = (_field(state, name, int) for name in ("epoch", "position", "length", "seed"))
    readers = _field(state, "readers", list)
    if length != sampler.length or [_field(reader, "fingerprint", str) for reader in readers] != fingerprints:
        detail = (
            "names or labels differ" if length == sampler.length else f"{length} samples then, {sampler.length} now"
        )
        raise StateError(f"the loader state was saved with a different data set ({detail})")
    if not (0 <= epoch < 1 << 31 and 0 <= position < length):
        raise StateError(f"the loader state is damaged: epoch {epoch}, position {position} of {length}")
    orders = []
    for reader, order in zip(readers, sampler.orders, strict=True):
        if _field(reader, "shuffle", bool) != order.shuffle:
            raise StateError(
                f"the loader state was saved with random_shuffle={reader['shuffle']}, so its order differs"
            )
        orders.append(replace(order, seed=_field(reader, "seed", int)))
    return replace(sampler, seed=sampler.seed if keep_seed else seed, orders=tuple(orders)).step(epoch, position)


def _field(state: Any, name: str, kind: type) -> Any:
    if not isinstance(state, Mapping) or type(state.get(name)) is not kind:
        raise StateError(f"this is not a loader state from state_dict(): {name!r} is missing or is no {kind.__name__}")
    return state[name]
