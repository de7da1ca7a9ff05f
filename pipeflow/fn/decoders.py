"""Operators that decode files."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.decoders.audio import audio
from pipeflow_operators.decoders.image import image, image_crop, image_random_crop, image_slice
from pipeflow_operators.decoders.json import json
from pipeflow_operators.decoders.numpy import numpy
from pipeflow_operators.decoders.raw import image_raw
from pipeflow_operators.decoders.video import video

__all__ = ["audio", "image", "image_crop", "image_random_crop", "image_raw", "image_slice", "json", "numpy", "video"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("decoders."), name)
