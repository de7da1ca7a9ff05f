"""Pipelines over numbers, for testing how they are mixed, filtered and packed."""

import itertools
import json
from dataclasses import dataclass

import numpy as np

from pipeflow import Pipeline, fn
from qa.support.engine import flat


@dataclass
class Numbers:
    size: int
    first: int = 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.array([self.first + index])


def mixed(
    sizes, process=lambda numbers: numbers, order=lambda size: None, *, weights=None, num_samples=None,
    rank=0, ranks=1, batch_size=4, **settings,
):  # fmt: skip
    """Source s has the numbers from 1000 s on. Each is processed before they are interleaved."""
    reader = {"random_shuffle": True, "shard_id": rank, "num_shards": ranks, "shuffle_after_epoch_seed": 1}
    with Pipeline(batch_size, 1, seed=0, **settings) as pipe:
        sources = [fn.readers.dataset(Numbers(n, 1000 * s), sampler=order(n), **reader) for s, n in enumerate(sizes)]
        pipe.set_outputs(fn.interleave(list(map(process, sources)), weights=weights, num_samples=num_samples))
    return pipe


def rows_of(loader, steps=None):
    """The samples of a loader's only output, without padding."""
    return flat(batch[: loader.info.valid].tolist() for batch in itertools.islice(loader, steps))


def resumed_again_and_again(make, runs, take=rows_of, epoch=0):
    """One epoch, in runs of ((batch size, ranks), steps), each of which goes on from the state of the last."""
    seen, state = [], None
    for (batch_size, ranks), steps in runs:
        states = []
        for loader in (make(batch_size, ranks, rank) for rank in range(ranks)):
            loader.load_state_dict(state) if state else loader.set_epoch(epoch)
            seen += take(loader, steps)
            states.append(json.loads(json.dumps(loader.state_dict())))
        assert all(other == states[0] for other in states)
        if (state := states[0])["epoch"] > epoch:
            break
    return seen
