"""`pipeflow demo`: a few seconds of training through the real pipeline. The network is NumPy, so it needs no extra."""

import argparse
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeflow import DataNode, DatasetError, Loader, SampleWarning, fn, pipeline_def
from pipeflow.types import Array
from pipeflow_operators.readers.file import DEFAULT_FILTERS
from pipeflow_operators.readers.listing import scan_folders

PATTERNS = ("columns", "grid", "rings", "rows")

_SECONDS = 4.0
_LEAST_STEPS = 150  # on a busy machine, go on for up to `_MOST_SECONDS` to take this many
_MOST_SECONDS = 15.0
_BATCH_SIZE = 32
_SIZE = 32
_PATCH = 4
_FEATURES = 64
_MOST_HELD_OUT = 1000
_IMAGE_FILTERS = [pattern for pattern in DEFAULT_FILTERS if pattern not in ("*.flac", "*.ogg", "*.wav")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help="class folders (default: generated JPEGs)")


def run(options: argparse.Namespace) -> int:
    if options.folder is not None:
        _learn(Path(options.folder).expanduser())
        return 0
    with tempfile.TemporaryDirectory(prefix="pipeflow-demo-") as temporary:
        print(f"Generating JPEGs of {', '.join(PATTERNS)}", flush=True)
        generate(Path(temporary))
        _learn(Path(temporary))
    return 0


def generate(root: Path, per_class: int = 150, seed: int = 0) -> None:
    """Class folders of JPEGs. Only the pattern tells the class: size, colours, spacing and noise are random."""
    rng = np.random.default_rng(seed)
    for pattern in PATTERNS:
        (root / pattern).mkdir(parents=True)
        for n in range(per_class):
            height, width = rng.integers(96, 160, 2)
            y, x = np.indices((height, width)) - rng.uniform(0.3, 0.7, (2, 1, 1)) * [[[height]], [[width]]]
            frequency = 2 * np.pi / rng.uniform(16, 28)
            rows, columns, rings = np.sin(frequency * np.stack([y, x, np.hypot(y, x)]))
            wave = {"columns": columns, "grid": rows * columns, "rings": rings, "rows": rows}[pattern]
            pixels = rng.uniform(90, 165, 3) + wave[..., None] * rng.uniform(40, 90, 3)
            pixels += rng.normal(0, 12, (height, width, 1))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / pattern / f"{n:04}.jpg", quality=85)


@pipeline_def(batch_size=_BATCH_SIZE, seed=0, on_error="skip")
def _pipeline(root: Path, names: list[str], labels: Array, *, training: bool) -> tuple[DataNode, DataNode]:
    encoded, label = fn.readers.file(file_root=root, files=names, labels=labels, random_shuffle=training)
    images = fn.decoders.image_random_crop(encoded, random_area=(0.5, 1)) if training else fn.decoders.image(encoded)
    images = fn.resize(images, size=_SIZE)
    mirror = fn.random.coin_flip() if training else 0
    return fn.crop_mirror_normalize(images, mirror=mirror, mean=128, std=64, output_layout="HWC"), label


def _learn(root: Path) -> None:
    names, labels = _list(root)
    held_out = _hold_out(labels)
    classes = int(labels.max()) + 1
    print(f"{len(names)} files in {classes} classes, {held_out.sum()} of them held out", flush=True)
    scored, measure = held_out, "Held-out accuracy"
    if not held_out.any():
        scored, measure = labels < _MOST_HELD_OUT, "Training accuracy (one image per class leaves none to hold out)"

    def loader(chosen: Array, *, training: bool) -> Loader:
        files = [names[index] for index in np.flatnonzero(chosen)]
        return Loader(_pipeline(root, files, labels[chosen], training=training, error_budget=len(files)))

    network, reported = _Network(classes), set[str]()
    with warnings.catch_warnings(action="ignore", category=SampleWarning):  # `_epoch` reports each file only once
        with loader(~held_out, training=True) as training:
            rate = _train(network, training, reported)
        with loader(scored, training=False) as evaluation:
            results = [(network.predict(images), truth) for images, truth in _epoch(evaluation, reported)]
    guesses, truths = map(np.concatenate, zip(*results, strict=True))
    chance = np.bincount(truths).max() / len(truths)
    print(f"Speed: {rate:,.0f} images/s, loading and training together")
    print(f"{measure}: {np.mean(guesses == truths):.1%} on {len(truths)} images (guessing gives {chance:.1%})")


def _list(root: Path) -> tuple[list[str], Array]:
    """The images, and their classes numbered without gaps."""
    try:
        names, folders, _ = scan_folders(str(root), _IMAGE_FILTERS, ("*",), case_sensitive=False)
    except OSError as error:
        raise DatasetError(f"cannot read {error.filename}: {error.strerror}") from error
    except DatasetError as error:
        raise DatasetError(f"{root} has no images in sub-folders; the demo needs one sub-folder per class") from error
    labels = np.unique(folders, return_inverse=True)[1]
    if labels.max() == 0:
        raise DatasetError(f"{root} has only one sub-folder with images; the demo needs at least two classes")
    return names, labels


def _hold_out(labels: Array) -> Array:
    """A mask of about a fifth of each class. `labels` are sorted."""
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(place_in_class % 5 == 1))
    return np.isin(np.arange(len(labels)), chosen[:_MOST_HELD_OUT])


def _epoch(loader: Loader, reported: set[str]) -> Iterator[tuple[Array, Array]]:
    """The valid samples of each batch. Warns of bad files that are not yet in `reported`."""
    for images, labels in loader:
        for failure in loader.pipe.failures:
            if failure.source not in reported:
                reported.add(failure.source)
                print(f"warning: skipped {failure.source}: {failure.reason}", file=sys.stderr)
        assert loader.info is not None
        if valid := loader.info.valid:
            yield images[:valid], labels[:valid, 0]


def _train(network: "_Network", loader: Loader, reported: set[str]) -> float:
    """Returns images per second."""
    start, images_seen, next_report = time.perf_counter(), 0, 0.0
    losses: list[float] = []
    while True:
        epoch = loader.epoch
        for images, labels in _epoch(loader, reported):
            losses.append(network.learn(images, labels))
            images_seen += len(labels)
            elapsed = time.perf_counter() - start
            done = elapsed >= (_SECONDS if network.steps >= _LEAST_STEPS else _MOST_SECONDS)
            if done or elapsed >= next_report:
                progress = f"{elapsed:5.1f} s  epoch {epoch:3}  {images_seen:7,} images  loss {np.mean(losses):.3f}"
                print(progress, flush=True)
                losses, next_report = [], elapsed + 0.5
            if done:
                return images_seen / elapsed


class _Network:
    """A strided convolution, ReLU, global average pooling and a linear layer, trained with Adam."""

    def __init__(self, classes: int) -> None:
        inputs = _PATCH * _PATCH * 3
        filters = np.random.default_rng(0).normal(0, inputs**-0.5, (inputs, _FEATURES))
        initial = (filters, np.zeros(_FEATURES), np.zeros((_FEATURES, classes)), np.zeros(classes))
        self.steps = 0
        self._weights: list[Array] = [array.astype(np.float32) for array in initial]
        self._moments = [(np.zeros_like(array), np.zeros_like(array)) for array in self._weights]

    def predict(self, images: Array) -> Array:
        return np.asarray(self._forward(images)[-1].argmax(axis=1))

    def learn(self, images: Array, labels: Array) -> float:
        """Take one step. Returns the cross-entropy before it."""
        patches, hidden, pooled, logits = self._forward(images)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        truth = np.arange(len(labels)), labels
        d_logits = np.exp(logits)
        d_logits[truth] -= 1
        d_logits /= len(labels)
        d_hidden = (hidden > 0) * (d_logits @ self._weights[2].T)[:, None] / hidden.shape[1]
        d_filters = (patches.mT @ d_hidden).sum(axis=0)
        self._adam(d_filters, d_hidden.sum(axis=(0, 1)), pooled.T @ d_logits, d_logits.sum(axis=0))
        return float(-logits[truth].mean())

    def _forward(self, images: Array) -> tuple[Any, Any, Any, Any]:
        filters, filter_bias, linear, bias = self._weights
        side = _SIZE // _PATCH
        patches = images.reshape(-1, side, _PATCH, side, _PATCH * 3).swapaxes(2, 3).reshape(len(images), side**2, -1)
        # One small product per image: a single large one would start BLAS threads that compete with the workers.
        hidden = np.maximum(patches @ filters + filter_bias, 0)
        pooled = hidden.mean(axis=1)
        return patches, hidden, pooled, pooled @ linear + bias

    def _adam(self, *gradients: Array) -> None:
        self.steps += 1
        rate = 0.01 * (1 - 0.99**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for weights, gradient, (mean, square) in zip(self._weights, gradients, self._moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            weights -= rate * mean / (np.sqrt(square) + 1e-8)
