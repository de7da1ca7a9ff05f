"""Operators on files."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.io.file import read

__all__ = ["read"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("io.file."), name)
