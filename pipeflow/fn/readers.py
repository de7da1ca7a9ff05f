"""Operators that read a data set."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.readers.file import file

__all__ = ["file"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("readers."), name)
