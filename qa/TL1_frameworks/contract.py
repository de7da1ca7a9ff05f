"""What every framework's loader must do. A `framework` fixture gives `Loader`, `Tensor`, `address` and `train`."""

import gc
import re

import numpy as np
import pytest

import pipeflow
from pipeflow.cli.demo import generate
from pipeflow.pipeline import runner_of
from qa.support import ROOT
from qa.support.engine import numbers
from qa.support.handover import DTYPES, WEIGHTS, descend, extremes, made, regression


def test_the_memory_is_shared_and_outlives_the_pipeline(framework, monkeypatch):
    pipe = numbers(100, lambda labels: {"x": made(lambda label: np.full((50, 1, 9), label, np.float32), labels)})
    addresses = []

    fetch = runner_of(pipe).fetch

    def noting_fetch(step):
        batches, info = fetch(step)
        addresses.append(batches[0].data_ptr())
        return batches, info

    with monkeypatch.context() as patch:
        patch.setattr(runner_of(pipe), "fetch", noting_fetch)
        batches = iter(framework.Loader(pipe))
        kept = next(batches)["x"]
        assert sum(1 for _ in batches) == 24
    assert isinstance(kept, framework.Tensor) and framework.address(kept) == addresses[0]
    assert len(set(addresses)) < 15, "dropped tensors must give their buffers back"
    pipe.close()
    del pipe, batches, noting_fetch
    gc.collect()
    np.testing.assert_array_equal(kept + 1, np.broadcast_to(np.arange(1, 5)[:, None, None, None], (4, 50, 1, 9)))


def test_a_real_image_batch_is_shared(framework, tmp_path):
    generate(tmp_path, per_class=1)
    pipe = pipeflow.recipes.training(tmp_path, size=32, batch_size=3, device="cpu")
    tensor = pipe.run()["image"].as_tensor()
    assert framework.address(framework.Loader(pipe).convert(tensor)) == tensor.data_ptr()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type(framework, dtype):
    with framework.all_types():
        (batch,) = framework.Loader(numbers(2, lambda labels: made(lambda label: extremes(dtype), labels)))
    assert np.asarray(batch).dtype == framework.widened.get(dtype.name, dtype)
    assert np.asarray(batch).tolist() == [extremes(dtype).tolist()] * 2


def test_scalar_empty_and_ragged_outputs(framework):
    def graph(labels):
        shapes = np.float32, lambda n: np.zeros((2, 0), np.int32), lambda n: np.full((n, 3), n, np.float32)
        return tuple(made(function, labels) for function in shapes)

    (scalars, empty, ragged), (scalar, _, last) = framework.Loader(numbers(5, graph))
    assert np.asarray(scalars).tolist() == [0, 1, 2, 3] and tuple(scalar.shape) == (1,)
    assert tuple(empty.shape) == (4, 2, 0)
    assert isinstance(last, list) and all(isinstance(sample, framework.Tensor) for sample in ragged + last)
    for n, sample in enumerate(ragged + last):  # samples start at any multiple of 12 bytes, and a kernel reads them
        np.testing.assert_array_equal(sample * 2 + 1, np.full((n, 3), 2 * n + 1))


def test_a_sample_without_axes(framework):
    pipe = numbers(4, lambda labels: made(np.float32, labels))
    sample = framework.Loader(pipe).convert(pipe.run()[0][3])
    assert tuple(sample.shape) == () and float(sample * 2) == 6


def test_training_steps_are_those_of_plain_gradient_descent(framework):
    reference = pipeflow.Loader(regression())
    expected = descend(batch for _ in range(3) for batch in reference)
    weights = framework.train(framework.Loader(regression()), epochs=3)
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(weights, WEIGHTS, atol=0.05)


def test_a_bad_sample_leaves_the_loop_usable(framework):
    batches = iter(framework.Loader(numbers(6, lambda labels: made(lambda n: np.int32(6 // (n - 1)), labels))))
    with pytest.raises(pipeflow.SampleError, match="by zero"):
        next(batches)
    assert [np.asarray(batch).tolist() for batch in batches] == [[-6, 6, 3], [2, 1]]


def test_outputs_on_a_gpu_that_the_framework_lacks(framework, gpu):
    with pytest.raises(pipeflow.DeviceError, match=r"outputs are on GPU 3, but \w+ sees 0 GPU"):
        framework.Loader(numbers(4, lambda labels: labels.gpu(), device_id=3))


def test_the_manual(framework, tmp_path, monkeypatch):
    generate(tmp_path / "imagenet" / "train", per_class=6)
    monkeypatch.chdir(tmp_path)
    setup, *blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "frameworks.md").read_text(), re.DOTALL)
    own = [block for block in blocks if f"plugin.{framework.plugin} " in block]
    assert own
    exec(setup + "".join(own), {"__name__": "manual"})
