"""Train a PaddlePaddle image classifier on TFRecord files.

python classify_paddle.py [TRAIN VAL]
"""

import paddle
from paddle import nn
from tfrecord_images import SIZE, labelled_images, parse_options

from pipeflow.plugin.paddle import Loader

options = parse_options(__doc__)
train = Loader(labelled_images(options.train, training=True, layout="CHW"))
val = Loader(labelled_images(options.val, training=False, layout="CHW"))

paddle.seed(0)
model = nn.Sequential(
    nn.Conv2D(1, 16, 5, stride=2, padding=2),
    nn.ReLU(),
    nn.Conv2D(16, 32, 5, stride=2, padding=2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * (SIZE // 4) ** 2, options.classes),
)
optimizer = paddle.optimizer.Adam(0.003, parameters=model.parameters())

for _ in range(options.epochs):
    for images, labels in train:
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

with paddle.no_grad():
    hits = paddle.concat([model(images).argmax(axis=1) == labels for images, labels in val]).numpy()
print(f"accuracy {hits.mean():.1%} on {len(hits)} images")
