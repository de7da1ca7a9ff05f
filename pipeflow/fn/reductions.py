"""Operators that reduce axes."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.tensor.reductions import largest as max
from pipeflow_operators.tensor.reductions import mean, mean_square, rms, std_dev, variance
from pipeflow_operators.tensor.reductions import smallest as min
from pipeflow_operators.tensor.reductions import total as sum

__all__ = ["max", "mean", "mean_square", "min", "rms", "std_dev", "sum", "variance"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("reductions."), name)
