"""Operators that add noise."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.image.effects.noise import gaussian, salt_and_pepper, shot

__all__ = ["gaussian", "salt_and_pepper", "shot"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("noise."), name)
