"""Repeated augmentation (Hoffer et al., 2020), as DeiT trains with it."""

from dataclasses import dataclass

from pipeflow.sampling.fields import keep_count
from pipeflow.sampling.order import Draws, Listing, Ordering


@dataclass(frozen=True, eq=False)
class RepeatedAugmentation(Ordering):
    """A shuffle in which each sample comes several times in a row, each time with other random draws.

    As with timm's `RepeatAugSampler`, the copies go to different ranks, and an epoch keeps its usual length. So it
    shows one in `repeats` of the samples, and the next epoch draws them anew.

    Args:
        repeats: How often each sample comes.
        num_samples: The epoch's length over all ranks, at most `repeats` times that of the data set. By default, that
            of the data set.
    """

    repeats: int = 3
    num_samples: int | None = None

    def __post_init__(self) -> None:
        keep_count(self, "repeats", required=True)
        keep_count(self, "num_samples")

    def length(self, size: int) -> int:
        if (self.num_samples or 0) > size * self.repeats:
            raise ValueError(f"{size} samples, {self.repeats} times each, do not make num_samples={self.num_samples}")
        return self.num_samples or size

    def _listing(self, size: int, draws: Draws) -> Listing:
        return Listing(lambda positions: draws.permutation_at(positions // self.repeats, size))
