"""Operators that do input and output."""

from typing import Any

from pipeflow.fn.io import file
from pipeflow.graph.registry import Namespace

__all__ = ["file"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("io."), name)
