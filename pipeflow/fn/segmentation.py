"""Operators on masks."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.segmentation.objects import random_object_bbox
from pipeflow_operators.segmentation.pixels import random_mask_pixel
from pipeflow_operators.segmentation.polygons import select_masks

__all__ = ["random_mask_pixel", "random_object_bbox", "select_masks"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("segmentation."), name)
