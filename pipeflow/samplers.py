"""Orders for any reader's `sampler=`. All of them are sharded by the reader and resume on any number of ranks."""

from pipeflow.sampling.chosen import ClassBalanced, Indices, Weighted
from pipeflow.sampling.filling import Budget, Packed
from pipeflow.sampling.grouped import Buckets, ContiguousShards
from pipeflow.sampling.order import Draws, Ordering
from pipeflow.sampling.repeated import RepeatedAugmentation
from pipeflow.sampling.streaming import BlockShuffle, ShardShuffle
from pipeflow.sampling.torch_order import Distributed

__all__ = [
    "BlockShuffle",
    "Buckets",
    "Budget",
    "ClassBalanced",
    "ContiguousShards",
    "Distributed",
    "Draws",
    "Indices",
    "Ordering",
    "Packed",
    "RepeatedAugmentation",
    "ShardShuffle",
    "Weighted",
]
