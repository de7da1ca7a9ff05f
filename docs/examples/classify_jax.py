"""Train a JAX image classifier on TFRecord files.

python classify_jax.py [TRAIN VAL]
"""

import jax
import jax.numpy as jnp
from jax.example_libraries import optimizers, stax
from tfrecord_images import SIZE, labelled_images, parse_options

from pipeflow.plugin.jax import Loader

options = parse_options(__doc__)
# Either policy keeps the batches' shape, so each jitted function compiles once.
train = Loader(labelled_images(options.train, training=True), last_batch="drop")
val = Loader(labelled_images(options.val, training=False), last_batch="pad")

initialise, network = stax.serial(
    stax.Conv(16, (5, 5), (2, 2), "SAME"),
    stax.Relu,
    stax.Conv(32, (5, 5), (2, 2), "SAME"),
    stax.Relu,
    stax.Flatten,
    stax.Dense(options.classes),
    stax.LogSoftmax,
)
start, update, weights_of = optimizers.adam(0.003)


def loss(weights, images, labels):
    return -jnp.take_along_axis(network(weights, images), labels[:, None], axis=1).mean()


@jax.jit
def learn(step, state, images, labels):
    return step + 1, update(step, jax.grad(loss)(weights_of(state), images, labels), state)


@jax.jit
def is_right(state, images, labels):
    return network(weights_of(state), images).argmax(axis=1) == labels


step, state = 0, start(initialise(jax.random.key(0), (-1, SIZE, SIZE, 1))[1])
for _ in range(options.epochs):
    for images, labels in train:
        step, state = learn(step, state, images, labels)

hits = jnp.concatenate([is_right(state, *batch)[: val.info.valid] for batch in val])  # without the padding
print(f"accuracy {hits.mean():.1%} on {len(hits)} images")
