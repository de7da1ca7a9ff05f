"""From a transform to the nodes that do its work."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pipeflow.custom import DataNode, calling, require_nodes
from pipeflow_plugins.transforms import geometry, policies, values  # noqa: F401, as they register their converters
from pipeflow_plugins.transforms.containers import converted, flattened, name_of
from pipeflow_plugins.transforms.known import converter_of
from pipeflow_plugins.transforms.picture import Picture, Unknown
from pipeflow_plugins.transforms.python import Trial


def convert_transform(transform: Any, images: DataNode) -> Any:
    """Do what a transform of torchvision's (v1 or v2) or timm's does, with pipeflow's operators.

    Steps that are not known run as Python. One warning names them, and so does `explain()`. They are tried on the first
    batch while tracing. If they draw from Python's, NumPy's or torch's global generator then, they run in
    `py_num_workers` processes, which seed those for each sample. The transform's settings are read once, while tracing.

    Args:
        transform: A `Compose`, one step, any other function of an image, or None.
        images: uint8 images in HWC order, which stand for PIL images. In CHW order they stand for tensors.

    Returns:
        A node that holds what the transform returns: CHW for a tensor, and HWC for a PIL image. If a Python step
        returns a list, a tuple or a dict, then nodes that are nested likewise.
    """
    result, in_python = nodes_of(transform, images)
    warn_of(in_python)
    return result


def warn_of(in_python: Sequence[str]) -> None:
    if in_python:
        warnings.warn(
            f"pipeflow runs these transforms as Python, which is slower: {', '.join(in_python)}", stacklevel=3
        )


def nodes_of(
    transform: Any, images: DataNode, check: Callable[[Trial, bool], None] | None = None
) -> tuple[Any, list[str]]:
    """Also names the steps that run as Python. `check` is first shown their trial, and whether they are the last."""
    with calling("convert_transform"):
        value: Any = _picture(images)
        steps = [] if transform is None else flattened(transform)
        if odd := [step for step in steps if not callable(step)]:
            raise TypeError(f"a transform must be callable, not {odd[0]!r:.60}. For a list, use Compose")
    in_python: list[str] = []
    while steps:
        try:
            value, steps = converted(steps[0], value), steps[1:]
        except Unknown as reason:
            names = [_explained(steps[0], reason), *_unknown_at_start(steps[1:])]
            with _calling(steps[: len(names)]):
                trial = Trial.of(steps[: len(names)], value)
            if steps[len(names) :] and not trial.kind:  # only Python can go on from there
                names += [f"{name_of(step)} (its input is no image)" for step in steps[len(names) :]]
                with _calling(steps):
                    trial = Trial.of(steps, value)
            own, steps, in_python = steps[: len(names)], steps[len(names) :], in_python + names
            if check:
                check(trial, not steps)
            with _calling(own):
                value = trial.emit(names, is_last=not steps)
    return value.result() if isinstance(value, Picture) else value, in_python


def _picture(images: DataNode) -> Picture:
    require_nodes(images)
    spec = images.spec
    if spec.layout == "CHW":
        return Picture(images, "tensor", spec.dtype, in_range=True)
    if spec.dtype != np.uint8 or spec.ndim != 3 or spec.layout not in ("", "HWC"):
        hint = ". Decode it first" if spec.ndim == 1 else ""
        raise ValueError(f"the input must be uint8 HWC, for PIL images, or CHW, for tensors, not {spec}{hint}")
    return Picture(images, "PIL image", spec.dtype).settled("HWC")


def _explained(step: Any, reason: Unknown) -> str:
    return name_of(step) + f" ({reason})" * bool(reason.args)


def _unknown_at_start(steps: list[Any]) -> list[str]:
    names = []
    for step in steps:
        try:
            converter_of(step)
            break
        except Unknown as reason:
            names.append(_explained(step, reason))
    return names


def _calling(steps: list[Any]) -> AbstractContextManager[Any]:
    return calling(" + ".join(map(name_of, steps)))
