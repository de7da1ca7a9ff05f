"""Train a temporal shift (TSM) video classifier in PaddlePaddle, and give the top classes for a folder of clips.

python tsm_paddle.py [TRAIN CLIPS] [--weights tsm.pdparams] [--top 2]
"""

import argparse
from pathlib import Path

import paddle
import sample_data
from paddle import nn

from pipeflow import fn, pipeline_def
from pipeflow.plugin.paddle import Loader

FRAMES, SIZE = 8, 32


def normalised(clips):
    # No mirroring: it would turn a move to the left into one to the right.
    return fn.crop_mirror_normalize(clips, crop=(SIZE, SIZE), mean=128, std=64, output_layout="FCHW")


@pipeline_def(batch_size=16, seed=0)
def training(root):
    clips, labels = fn.readers.video(file_root=root, sequence_length=FRAMES, uniform_sample=True, random_shuffle=True)
    return normalised(fn.random_resized_crop(clips, size=SIZE, random_area=(0.5, 1))), labels  # one window per clip


@pipeline_def(batch_size=16, on_error="skip")
def inference(folder):
    clips = fn.readers.video(filenames=folder, sequence_length=FRAMES, uniform_sample=True)
    return normalised(fn.resize(clips, resize_shorter=SIZE * 8 // 7))


class TSM(nn.Layer):
    """A 2-d network on each frame. Between its layers, some channels move one frame forward and some one back."""

    def __init__(self, classes, shift):
        super().__init__()
        self.shift = shift
        self.stem, *blocks = (
            nn.Sequential(nn.Conv2D(inputs, outputs, 3, stride, padding=1), nn.BatchNorm2D(outputs), nn.ReLU())
            for inputs, outputs, stride in [(3, 16, 2), (16, 32, 2), (32, 32, 1)]
        )
        self.blocks, self.head = nn.LayerList(blocks), nn.Linear(32, classes)

    def forward(self, clips):
        x = self.stem(clips.flatten(0, 1))
        for block in self.blocks:
            x = block(nn.functional.temporal_shift(x, FRAMES, self.shift) if self.shift else x)
        return self.head(x.mean(axis=(2, 3))).reshape([len(clips), FRAMES, -1]).mean(axis=1)


def train(model, loader, epochs):
    rate = paddle.optimizer.lr.CosineAnnealingDecay(0.01, epochs * len(loader))
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    for epoch in range(epochs):
        for clips, labels in loader:
            loss = nn.functional.cross_entropy(model(clips), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            rate.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


@paddle.no_grad()
def predict(model, loader, classes, top):
    model.eval()
    for clips in loader:
        scores, guesses = nn.functional.softmax(model(clips)).topk(min(top, len(classes)))
        for n, source in enumerate(loader.info.sources[: loader.info.valid]):
            ranking = zip(guesses[n].tolist(), scores[n].tolist(), strict=True)
            print(f"{source}:", ", ".join(f"{classes[guess]} {score:.2f}" for guess, score in ranking))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="?", type=Path, help="one sub-folder of videos per class")
    parser.add_argument("clips", nargs="?", type=Path, help="a folder of videos to classify")
    parser.add_argument("--weights", type=Path, help="loaded if the file exists, and otherwise trained and saved")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--shift", type=float, default=0.25, help="the share of channels that moves each way")
    parser.add_argument("--top", type=int, default=2)
    options = parser.parse_args()
    if options.train is None:
        root = sample_data.make("clips")
        options.train, options.clips = root / "train", root / "val"
    elif options.clips is None:
        parser.error("give the clips to classify after the training folder")

    paddle.seed(0)
    pipe = training(options.train)
    model = TSM(len(pipe.class_names), options.shift)
    if options.weights and options.weights.exists():
        model.set_state_dict(paddle.load(str(options.weights)))
    else:
        train(model, Loader(pipe), options.epochs)
        if options.weights:
            paddle.save(model.state_dict(), str(options.weights))
    predict(model, Loader(inference(options.clips)), pipe.class_names, options.top)


if __name__ == "__main__":
    main()
