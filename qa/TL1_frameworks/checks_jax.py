from types import SimpleNamespace

import jax
import numpy as np
import pytest

from pipeflow.plugin.jax import Loader
from qa.support.engine import numbers
from qa.support.handover import made
from qa.TL1_frameworks.contract import *  # noqa: F403


def train(loader, epochs):
    gradient = jax.jit(jax.grad(lambda weights, x, y: ((x @ weights - y) ** 2).mean()))
    weights = jax.numpy.zeros((3, 1))
    for _ in range(epochs):
        for x, y in loader:
            weights -= 0.1 * gradient(weights, x, y)
    return np.asarray(weights)


@pytest.fixture
def framework():
    return SimpleNamespace(
        plugin="jax",
        Loader=Loader,
        Tensor=jax.Array,
        address=lambda array: array.unsafe_buffer_pointer(),
        train=train,
        all_types=lambda: jax.enable_x64(True),
        widened={},
    )


def test_integers_narrow_but_never_wrap():
    batches = iter(Loader(numbers(4, lambda labels: made(lambda n: np.int64(n << 30), labels), batch_size=2)))
    first = next(batches)
    assert (first.dtype, first.tolist()) == (np.int32, [0, 1 << 30])
    with pytest.raises(OverflowError, match="set jax_enable_x64"):
        next(batches)


def test_host_outputs_follow_the_computation_to_its_device():
    assert not next(iter(Loader(numbers(4)))).committed


def test_an_immutable_tensor_is_no_target():
    with pytest.raises(ValueError, match="is read-only"):
        numbers(4).run()[0].copy_to(jax.numpy.zeros((4, 1)))
