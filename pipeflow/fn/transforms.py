"""Operators that make affine matrices."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.coordinates.transforms import combine, crop, rotation, scale, shear, translation

__all__ = ["combine", "crop", "rotation", "scale", "shear", "translation"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("transforms."), name)
