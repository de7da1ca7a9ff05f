"""Stages that only move pixels, as boxes for the strided copy: one box for each `IMAGE` row."""

from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import address
from pipeflow.families.image.cpu import Memory
from pipeflow.native.tasks import Task
from pipeflow.runtime import copy_kernels, strided
from pipeflow.runtime.context import Context


def task(images: Array, source: Memory, target: Memory) -> Task:
    """The CPU finishes all channels of a row while it is in the cache."""
    boxes = _boxes(images, "ycx", source.address, target.address)
    boxes["in_scratch"] = source.in_scratch
    return Task(copy_kernels.on_cpu(target.dtype.itemsize), boxes)


def launch(ctx: Context, images: Array, source: Any, target: Any) -> None:
    """A GPU thread takes the channels of one pixel."""
    strided.launch(ctx, _boxes(images, "cyx", address(source), address(target)), target.itemsize)


def _boxes(images: Array, order: str, source: Array | int, target: Array | int) -> Array:
    boxes = np.zeros(len(images), copy_kernels.ROW)
    extents = {"y": images["target"]["height"], "x": images["target"]["width"], "c": images["channels"]}
    boxes["depth"], boxes["height"], boxes["width"] = (extents[axis] for axis in order)
    for name, start in (("source", source), ("target", target)):
        side, view = boxes[name], images[name]
        side["address"], side["offset"] = start, view["offset"]
        side["z"], side["y"], side["x"] = (view[f"stride_{axis}"] for axis in order)
        reach = sum(np.maximum(view[f"stride_{axis}"], 0) * (extents[axis] - 1) for axis in order)
        side["length"] = np.maximum(view["offset"] + reach + 1, 0)
    return boxes
