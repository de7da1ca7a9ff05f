"""What `fn.external_source` tells a callable. Users find these in `pipeflow.types`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SampleInfo:
    """The sample that is wanted."""

    idx_in_epoch: int
    idx_in_batch: int
    iteration: int  # the batch's number in its epoch
    epoch_idx: int


@dataclass(frozen=True)
class BatchInfo:
    """The batch that is wanted."""

    iteration: int
    epoch_idx: int
