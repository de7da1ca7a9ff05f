"""Train a Keras image classifier on TFRecord files.

python classify_keras.py [TRAIN VAL]
"""

import keras
from tfrecord_images import labelled_images, parse_options

from pipeflow.plugin.tensorflow import Loader

options = parse_options(__doc__)
train = Loader(labelled_images(options.train, training=True))
val = Loader(labelled_images(options.val, training=False))

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.layers.Conv2D(16, 5, strides=2, padding="same", activation="relu"),
        keras.layers.Conv2D(32, 5, strides=2, padding="same", activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(options.classes),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.003), loss, metrics=["accuracy"])

# Each pass over the data set is one of the loader's epochs, with its own shuffle and crops.
model.fit(train.as_dataset(), epochs=options.epochs, shuffle=False, verbose=2)

count = val.samples_left
_, accuracy = model.evaluate(val.as_dataset(), verbose=0)
print(f"accuracy {accuracy:.1%} on {count} images")
