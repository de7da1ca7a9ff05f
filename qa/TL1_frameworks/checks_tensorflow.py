import contextlib
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

import pipeflow
from pipeflow.plugin.tensorflow import Loader
from qa.support.engine import numbers
from qa.support.handover import DTYPES, descend, extremes, made, regression, streamed
from qa.TL1_frameworks.contract import *  # noqa: F403


def train(loader, epochs):
    weights = tf.Variable(tf.zeros((3, 1)))
    for _ in range(epochs):
        for x, y in loader:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x @ weights - y) ** 2)
            weights.assign_sub(0.1 * tape.gradient(loss, weights))
    return weights.numpy()


@pytest.fixture
def framework():
    return SimpleNamespace(
        plugin="tensorflow",
        Loader=Loader,
        Tensor=tf.Tensor,
        address=lambda tensor: np.from_dlpack(tensor).ctypes.data,
        train=train,
        all_types=contextlib.nullcontext,
        widened={},
    )


def linear_model():
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.parametrize("done", [0, 3])
def test_keras_fits_every_batch_once(done):
    reference, loader, model = pipeflow.Loader(regression()), Loader(regression()), linear_model()
    batches = [batch for _ in range(3) for batch in reference]
    if done:
        loader.load_state_dict(reference.state_dict() | {"epoch": 0, "position": 8 * done})
        model.fit(loader.as_dataset(), shuffle=False, verbose=0)
    dataset = loader.as_dataset()
    assert len(dataset) == 8
    validation = Loader(regression(20)).as_dataset()
    history = model.fit(dataset, validation_data=validation, epochs=2 if done else 3, shuffle=False, verbose=0).history
    np.testing.assert_allclose(model.get_weights()[0], descend(batches[done:]), rtol=0, atol=1e-5)
    assert history["val_loss"][-1] < history["val_loss"][0] and loader.state_dict() == reference.state_dict()


def test_keras_fits_a_loader_without_a_length():
    batches, model = list(pipeflow.Loader(regression(30))), linear_model()
    model.fit(Loader(streamed(batches)).as_dataset(), epochs=3, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], descend(batches * 3), rtol=0, atol=1e-5)


def test_a_pass_left_early_is_followed_by_a_whole_epoch():
    dataset = Loader(numbers(40)).as_dataset().prefetch(2)
    for _ in range(5):
        abandoned = iter(dataset)
        next(abandoned)
        assert np.concatenate(list(dataset))[:, 0].tolist() == list(range(40))


def test_the_data_set_takes_every_type_and_ragged_outputs():
    def block(label):
        return np.arange(label * 6, dtype=np.float32).reshape(label, 2, 3)

    def graph(labels):
        types = {dtype.name: made(lambda label, dtype=dtype: extremes(dtype), labels) for dtype in DTYPES}
        return types | {"ragged": made(block, labels)}

    first, last = Loader(numbers(5, graph)).as_dataset()
    for dtype in DTYPES:
        np.testing.assert_array_equal(last[dtype.name].numpy(), extremes(dtype)[None], strict=True)
    assert first["ragged"].to_list() + last["ragged"].to_list() == [block(label).tolist() for label in range(5)]


def test_an_output_that_turns_ragged_needs_a_signature():
    def boxes():
        return Loader(numbers(4, lambda labels: made(lambda n: np.ones((max(n, 1), 4), "f"), labels), batch_size=2))

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"give as_dataset a tf\.RaggedTensorSpec"):
        list(boxes().as_dataset())
    batches = boxes().as_dataset(tf.RaggedTensorSpec([None, None, 4], tf.float32, ragged_rank=1))
    assert [batch.row_lengths().numpy().tolist() for batch in batches] == [[1, 1], [2, 3]]


def test_an_immutable_tensor_is_no_target():
    with pytest.raises(ValueError, match="is read-only"):
        numbers(4).run()[0].copy_to(tf.zeros((4, 1)))
