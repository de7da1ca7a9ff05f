"""Reporting a bad keyword argument under the name that the user wrote."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from inspect import Parameter
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import numpy as np

from pipeflow.graph.node import DataNode
from pipeflow.graph.scalar import ScalarConstant

T = TypeVar("T")

_MOST_AXES = 64  # longer lists are data, such as labels, and too long to look through
_KINDS = {
    bool: "True or False",
    str: "a string",
    IntEnum: "a constant from pipeflow.types",
    float: "a number",
    list: "numbers",
    DataNode: "one node",
}


def as_meant(arguments: Mapping[str, Any], parameters: Mapping[str, Parameter], *, open_ended: bool) -> dict[str, Any]:
    """Keywords as DALI reads them: None is the default, and a whole float or a constant node will do for a number."""
    meant = {}
    for key, value in arguments.items():
        leaves = _leaves(parameters[key].annotation) if key in parameters else {Any} if open_ended else set()
        if value is None and not leaves & {NoneType, Any, Parameter.empty}:
            continue
        if leaves & {int, float, bool} and not leaves & {Any, object}:
            value = _as_numbers(value, integers=int in leaves and float not in leaves, keeps_node=DataNode in leaves)
        meant[key] = value
    return meant


def _as_numbers(value: Any, *, integers: bool, keeps_node: bool = False) -> Any:
    if isinstance(value, ScalarConstant) and not keeps_node:
        value = value.value
    if type(value).__module__ == "torch" and hasattr(value, "tolist"):
        value = value.tolist()
    if type(value) in (list, tuple) and len(value) <= _MOST_AXES:
        return type(value)(_as_numbers(item, integers=integers) for item in value)
    # Products such as 0.07 * 100 may lie just above the whole number.
    is_whole = isinstance(value, float | np.floating) and np.isfinite(value) and abs(float(value) - int(value)) < 1e-9
    return int(value) if integers and is_whole else value


def input_sets(inputs: Sequence[Any], parameters: Mapping[str, Parameter]) -> list[Sequence[Any]]:
    """Where an input is a list of nodes, the operator is called for each of them."""
    positional = [p for p in parameters.values() if p.kind < p.KEYWORD_ONLY]
    lists = {
        n: value
        for n, value in enumerate(inputs if positional else ())
        if isinstance(value, list) and value and all(isinstance(item, DataNode) for item in value)
        if DataNode in _leaves(positional[min(n, len(positional) - 1)].annotation)
    }
    if len(counts := {len(nodes) for nodes in lists.values()} - {1}) > 1:
        raise ValueError(f"the lists of inputs must have one length, not {sorted(counts)}")
    return [
        [lists[n][turn % len(value)] if n in lists else value for n, value in enumerate(inputs)]
        for turn in range(max(counts, default=1))
    ]


def _leaves(annotation: Any) -> set[Any]:
    """The types that an annotation allows, alone or in a sequence."""
    if get_origin(annotation) in (Union, UnionType, Sequence, list, tuple):
        return set().union(*map(_leaves, get_args(annotation))) - {Any}
    return {Any} if isinstance(annotation, str) else {get_origin(annotation) or annotation}


def check_kind(name: str, value: Any, annotation: Any) -> None:
    """Refuse what is plainly of another kind. Values, and annotations of other types, are the operator's business."""
    kinds = _kinds_of(annotation)
    if value is None or not kinds <= _KINDS.keys() or any(_may_be(kind, value) for kind in kinds):
        return
    if isinstance(value, DataNode):
        raise TypeError(f"{name} must be a constant, not a node: it is the same for all samples")
    named = kinds - {list} if IntEnum in kinds else kinds - {float} if list in kinds else kinds
    raise TypeError(f"{name} must be {' or '.join(_KINDS[kind] for kind in _KINDS if kind in named)}, not {value!r}")


def _kinds_of(annotation: Any) -> set[Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return set().union(*map(_kinds_of, parts))
    if origin is Literal:
        return {type(part) for part in parts}
    if origin is np.ndarray or (origin is Sequence and parts in ((int,), (float,))):
        return {list}
    if isinstance(annotation, type) and issubclass(annotation, IntEnum):
        return {IntEnum}
    return {float if annotation is int else annotation if isinstance(annotation, type) else object} - {NoneType}


def _may_be(kind: Any, value: Any) -> bool:
    if kind in (bool, IntEnum):
        return isinstance(value, int | np.integer | np.bool_)
    if kind is str:
        return isinstance(value, str | os.PathLike)
    if kind is DataNode:
        return isinstance(value, DataNode)
    if not isinstance(value, list | tuple):
        return not isinstance(value, str | DataNode)
    try:
        return (kind is list or len(value) == 1) and np.asarray(value).dtype.kind in "biuf"
    except ValueError:  # it is ragged
        return False


@contextlib.contextmanager
def passing(passes: Mapping[str, str], given: Collection[str]) -> Iterator[None]:
    """Turn a complaint about an argument that was passed on under another name into one about the given argument."""
    try:
        yield
    except (ValueError, TypeError) as error:
        subject, _, complaint = str(error).partition(" ")
        if subject not in given and (own := [name for name in given if passes.get(name) == subject]):
            error.args = (f"{own[0]} {complaint}",)
        raise


def take_options(kind: type[T], keywords: dict[str, Any]) -> T:
    """A dataclass of the keywords that are its fields, which are removed from `keywords`."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: keywords.pop(name) for name in names if name in keywords})
