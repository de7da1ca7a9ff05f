"""Operators that draw random numbers."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.random.choice import choice
from pipeflow_operators.random.distributions import beta, coin_flip, normal, uniform

__all__ = ["beta", "choice", "coin_flip", "normal", "uniform"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("random."), name)
