"""Operators that only some samples take."""

from collections.abc import Callable
from typing import Any

from pipeflow.custom import DataNode, Fork, PerSample, operator
from pipeflow_operators.random.distributions import coin_flip


@operator(gpu=True)
def random_apply(
    *inputs: DataNode,
    function: Callable[..., Any],
    probability: PerSample[float] = 0.5,
    seed: int | None = None,
    name: str | None = None,
) -> Any:
    """Take each sample through a function with some probability. Its operators see only the samples that take it.

    >>> fn.random_apply(images, function=lambda images: fn.gaussian_blur(images, sigma=1.5), probability=0.6)

    Args:
        function: Called once, while tracing, with the inputs. It returns a node for each, of the same type and rank.
        probability: The chance that a sample takes it. The others stay as they are.
    """
    if not inputs or not callable(function):
        raise TypeError("give the inputs, and a function of them, as in random_apply(images, function=fn.flip)")
    fork = Fork("random_apply", coin_flip(probability=probability, seed=seed, name=name))
    return fork.merge(fork.trace([function, lambda *kept: kept if len(kept) > 1 else kept[0]], *inputs))
