"""Whether a pipeline's readers agree with each other, and with those of the other ranks."""

import contextlib
import warnings
from collections.abc import Mapping

from pipeflow import distributed
from pipeflow.graph.node import Node
from pipeflow.runtime.source import ReaderOptions, Source


def order_seeds(readers: Mapping[Node, ReaderOptions], pipeline_seed: int, *, like_dali: bool) -> list[int]:
    """What keys each reader's shuffle.

    In DALI a reader's `seed` only stirs its own shard, and `shuffle_after_epoch` takes no notice of it. So DALI's
    scripts give ranks, and readers that belong together, different seeds, and still expect one order.
    """
    sharded = any(options.num_shards > 1 for options in readers.values())
    seeds = {node: node.seed for node in readers}
    if like_dali:
        paired = _paired_in_dali(readers)
        seeds |= dict.fromkeys(paired, paired[0].seed) if paired else {}
        if sharded:  # all that the ranks can agree on is which readers have the same seed
            own = [node for node, options in readers.items() if options.shuffle_after_epoch_seed is None]
            kinds = sorted(dict.fromkeys(seeds[node] for node in own), key=lambda seed: seed is not None)
            seeds |= {node: kinds.index(seeds[node]) for node in own}
    default = 0 if sharded else pipeline_seed  # scripts often seed each rank's pipeline differently
    return [default if seed is None else seed for seed in seeds.values()]


def warn_of_seeds(readers: Mapping[Node, ReaderOptions]) -> None:
    """A `Loader` keys each shuffle by the reader's `seed`, which a script from DALI does not expect."""
    for node, options in readers.items():
        seeded = node.seed is not None and options.shuffle_after_epoch_seed is None
        if seeded and options.num_shards > 1 and (options.shuffle or options.sampler):
            _warn(
                f"{node.origin}: if the reader's seed differs between ranks, each epoch repeats some samples and "
                "misses others. Give the seed to the pipeline instead, where it may differ. To choose the order, "
                "give the reader shuffle_after_epoch_seed, the same on all ranks"
            )
    if len({node.seed for node in _paired_in_dali(readers)}) > 1:
        _warn(
            f"{' and '.join(str(node.origin) for node in _paired_in_dali(readers))} have different seeds, so a Loader "
            "does not keep their samples paired. Give them the same seed, or random_shuffle=True if they are unrelated"
        )


def warn_of_lengths(lengths: Mapping[Node, int]) -> None:
    if len(set(lengths.values())) > 1:
        listed = "; ".join(f"{node.origin} has {length} samples" for node, length in lengths.items())
        _warn(f"the readers differ in length, so each starts again by itself and samples do not stay paired: {listed}")


def warn_if_unsharded(sources: Mapping[Node, Source]) -> None:
    with contextlib.suppress(ValueError):  # the launcher's variables make no sense
        unsharded = [node for node, source in sources.items() if not source.shard_is_given]
        if unsharded and (ranks := distributed.world().world_size) > 1:
            _warn(
                f"{unsharded[0].origin} has no num_shards, so each of this job's {ranks} ranks reads all of the data. "
                "Give it **pipeflow.distributed.world().shard, or num_shards=1 if that is what you want"
            )


def _paired_in_dali(readers: Mapping[Node, ReaderOptions]) -> list[Node]:
    return [n for n, o in readers.items() if o.shuffle_after_epoch and o.shuffle_after_epoch_seed is None]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # the message names the user's line, and so is shown once for each
