"""The operators. Those of other packages appear here too, under their registered names."""

from typing import Any

from pipeflow.fn import decoders, random, readers
from pipeflow.graph.registry import Namespace
from pipeflow_operators.decoders.peek import peek_image_shape
from pipeflow_operators.image.crop import crop
from pipeflow_operators.image.flip import flip
from pipeflow_operators.image.normalize import crop_mirror_normalize
from pipeflow_operators.image.random_crop import random_resized_crop
from pipeflow_operators.image.resize import resize
from pipeflow_operators.random.choice import batch_permutation
from pipeflow_operators.tensor.cast import cast
from pipeflow_operators.tensor.one_hot import one_hot

__all__ = [
    "batch_permutation",
    "cast",
    "crop",
    "crop_mirror_normalize",
    "decoders",
    "flip",
    "one_hot",
    "peek_image_shape",
    "random",
    "random_resized_crop",
    "readers",
    "resize",
]


def __getattr__(name: str) -> Any:
    return getattr(Namespace(""), name)
