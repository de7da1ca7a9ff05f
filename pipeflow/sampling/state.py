"""A loader's position as plain JSON data."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any, get_args

from pipeflow.errors import StateError
from pipeflow.sampling.sampler import Sampler, Step
from pipeflow.sampling.sharding import LastBatch, Segment

FORMAT_VERSION = 1
EPOCHS = range(1 << 31)


def save(step: Step, fingerprints: list[str]) -> dict[str, Any]:
    sampler = step.sampler
    readers = zip(fingerprints, sampler.orders, strict=True)
    return {
        "version": FORMAT_VERSION,
        "epoch": step.epoch,
        "position": step.position,
        "seed": sampler.seed,
        "length": sampler.length if sampler.orders else 0,
        "step": [sampler.batch_size, sampler.ranks],
        "readers": [
            {"fingerprint": mark, "shuffle": order.shuffle, "seed": order.seed, "sampler": order.fingerprint}
            for mark, order in readers
        ],
        "stretches": [list(astuple(segment)) for segment in step.segments if segment.start < step.position],
    } | ({"interleave": list(sampler.quotas)} if sampler.quotas else {})


def restore(state: Any, sampler: Sampler, fingerprints: list[str], *, keep_seed: bool) -> Step:
    """The step that a state names, under the seeds that it was saved with."""
    if (version := _field(state, "version", int)) != FORMAT_VERSION:
        raise StateError(f"the loader state has format version {version}, but this pipeflow reads {FORMAT_VERSION}")
    epoch, position, length, seed = (_field(state, name, int) for name in ("epoch", "position", "length", "seed"))
    readers, shape = _field(state, "readers", list), _field(state, "step", list)
    if list(map(type, shape)) != [int, int]:
        raise StateError(f"the loader state is damaged: {shape!r:.60} is not a batch size and a number of ranks")
    length = length if readers else sampler.length
    for reader, order in zip(readers, sampler.orders, strict=False):
        if (saved := _field(reader, "sampler", str)) != order.as_saved(saved).fingerprint:
            then, now = (name or "none" for name in (saved, order.fingerprint))
            raise StateError(f"the loader state was saved with a different sampler ({then} then, {now} now)")
    if (shares := state.get("interleave", [])) != (quotas := list(sampler.quotas)):
        raise StateError(f"the loader state was saved with other interleaved shares ({shares} then, {quotas} now)")
    if length != sampler.length or [_field(reader, "fingerprint", str) for reader in readers] != fingerprints:
        detail = (
            "names or labels differ" if length == sampler.length else f"{length} samples then, {sampler.length} now"
        )
        raise StateError(f"the loader state was saved with a different data set ({detail})")
    if not (epoch in EPOCHS and 0 <= position < length):
        raise StateError(f"the loader state is damaged: epoch {epoch}, position {position} of {length}")
    orders = []
    for reader, order in zip(readers, sampler.orders, strict=True):
        if _field(reader, "shuffle", bool) != order.shuffle:
            raise StateError(
                f"the loader state was saved with random_shuffle={reader['shuffle']}, so its order differs"
            )
        orders.append(replace(order.as_saved(reader["sampler"]), seed=_field(reader, "seed", int)))
    sampler = replace(sampler, seed=sampler.seed if keep_seed else seed, orders=tuple(orders))
    return sampler.step(epoch, position, _segments(_field(state, "stretches", list), sampler, epoch, position))


def check_streams(state: Any, sampler: Sampler, *, any_batch_size: bool) -> None:
    """External sources do their own sharding, and some can only count whole batches."""
    batch_size, ranks = state["step"]
    if state["position"] and ranks != sampler.ranks:
        raise StateError(f"an external source resumes only with the number of ranks that it had, which is {ranks}")
    if state["position"] and batch_size != sampler.batch_size and not any_batch_size:
        raise StateError(f"this external source resumes only with the batch size that it had, which is {batch_size}")


def _segments(saved: list[Any], sampler: Sampler, epoch: int, position: int) -> tuple[Segment, ...]:
    if not (sampler.ordering.deals and position):
        return ()
    if saved and all(map(_is_segment, saved)):
        segments = tuple(Segment(*values) for values in saved)
        starts = [*(segment.start for segment in segments), position]
        if starts[0] == 0 and starts == sorted(set(starts)):
            deal = sampler.deal(epoch, segments)
            if 0 < (steps := deal.step_at(position)) <= deal.steps and deal.end(steps - 1) == position:
                return segments
    raise StateError(f"the loader state is damaged: the steps {saved} do not lead to position {position}")


def _is_segment(values: Any) -> bool:
    if not isinstance(values, list) or list(map(type, values)) != [int, int, int, str]:
        return False
    return all(0 < count < 1 << 24 for count in values[1:3]) and values[3] in get_args(LastBatch)


def _field(state: Any, name: str, kind: type) -> Any:
    if not isinstance(state, Mapping) or type(state.get(name)) is not kind:
        raise StateError(f"this is not a loader state from state_dict(): {name!r} is missing or is no {kind.__name__}")
    return state[name]
