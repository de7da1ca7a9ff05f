"""Transforms that hold others. One that holds an unknown step runs as Python, unless it only runs them in turn."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from pipeflow.custom import DataNode, Fork, calling
from pipeflow_operators.random.choice import choice
from pipeflow_plugins.transforms import geometry, values
from pipeflow_plugins.transforms.known import converter_of, converts
from pipeflow_plugins.transforms.picture import Picture, Unknown

_MOST_IN_ANY_ORDER = 3  # each order is a branch


def name_of(step: Any) -> str:
    return getattr(step, "__name__", None) or type(step).__name__


def converted(step: Any, picture: Picture) -> Picture:
    with calling(name_of(step)):
        return converter_of(step)(step, picture)


def flattened(step: Any) -> list[Any]:
    """The steps that a transform takes in turn."""
    with suppress(Unknown):
        if converter_of(step) is compose:
            return [inner for member in getattr(step, "transforms", step) for inner in flattened(member)]
    return [step]


@converts("Compose", "nn.Sequential")
def compose(step: Any, picture: Picture) -> Picture:
    return _in_turn([step], picture)


@converts("ImageClassification")
def weights_preset(step: Any, picture: Picture) -> Picture:
    """What `transforms()` of torchvision's pretrained weights gives."""
    sampling = {"interpolation": step.interpolation, "antialias": step.antialias}
    picture = geometry.resize(SimpleNamespace(size=step.resize_size, max_size=None, **sampling), picture)
    picture = values.pil_to_tensor(step, geometry.center_crop(SimpleNamespace(size=step.crop_size), picture))
    return values.normalize(step, values.to_dtype(SimpleNamespace(dtype="torch.float32"), picture))


def _in_turn(steps: Sequence[Any], picture: Picture) -> Picture:
    for member in (member for step in steps for member in flattened(step)):
        try:
            picture = converted(member, picture)
        except Unknown as reason:
            raise Unknown(f"it holds {name_of(member)}" + f", {reason}" * bool(reason.args)) from None
    return picture


@converts("RandomApply")
def random_apply(step: Any, picture: Picture) -> Picture:
    members = list(step.transforms)
    with suppress(Unknown):  # these two draw their own coins, and so need no branch
        if len(members) == 1 and (only := converter_of(members[0])) in (values.color_jitter, values.gaussian_blur):
            return only(members[0], picture, step.p)
    return _one_of([members, []], [step.p, 1 - step.p], picture)


@converts("RandomChoice")
def random_choice(step: Any, picture: Picture) -> Picture:
    weights = np.ones(len(step.transforms)) if step.p is None else np.array(step.p, np.float64)
    return _one_of([[member] for member in step.transforms], weights / weights.sum(), picture)


@converts("RandomOrder")
def random_order(step: Any, picture: Picture) -> Picture:
    if len(step.transforms) > _MOST_IN_ANY_ORDER:
        raise Unknown(f"with more than {_MOST_IN_ANY_ORDER} steps")
    orders = list(itertools.permutations(step.transforms))
    return _one_of(orders, np.full(len(orders), 1 / len(orders)), picture)


def _one_of(branches: Sequence[Sequence[Any]], chances: Any, picture: Picture) -> Picture:
    if len(branches) == 1:
        return _in_turn(branches[0], picture)
    picture, ends = picture.settled(""), []

    def traced(steps: Sequence[Any]) -> DataNode:
        ends.append(_in_turn(steps, picture).settled(picture.node.spec.layout))
        if (ends[-1].kind, ends[-1].dtype) != (ends[0].kind, ends[0].dtype):
            raise Unknown("its results differ in type")
        return ends[-1].node

    fork = Fork("one of", choice(len(branches), p=chances), len(branches))
    node = fork.merge(fork.trace([lambda steps=steps: traced(steps) for steps in branches]))
    height, width = np.min([end.least for end in ends], axis=0).tolist()
    return replace(ends[0], node=node, least=(height, width), in_range=all(end.in_range for end in ends))
