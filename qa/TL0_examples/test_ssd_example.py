"""The SSD example's targets give its boxes back, and the boxes sit on their objects."""

import numpy as np
from PIL import Image
from scipy import ndimage

from pipeflow import Loader, pipeline_def
from pipeflow.recipes import IMAGENET_MEAN, IMAGENET_STD
from qa.support.examples import call, load

example = load("ssd_coco")


def epochs(pipe, count):
    loader = Loader(pipe)
    return [sample for _ in range(count) for batch in loader for sample in zip(*batch, strict=True)]


def test_ssd_coco(data):
    files = data / "coco" / "polygons" / "images", data / "coco" / "polygons" / "instances.json"
    before_encoding = pipeline_def(example.augmented, batch_size=16, seed=0)(*files)
    errors, boxes_seen = [], 0
    for (_, offsets, classes), (_, boxes, labels) in zip(
        epochs(example.training(*files), 5), epochs(before_encoding, 5), strict=True
    ):
        assert offsets.shape == (8732, 4) and len(boxes)
        distances = abs(example.decode(offsets)[classes > 0, None] - boxes).max(axis=2)
        distances[classes[classes > 0, None] != labels] = np.inf
        errors += [distances.min(axis=1).max(), *distances.min(axis=0)]  # no target is made up, and no box is lost
        boxes_seen += len(boxes)
    print(f"{boxes_seen} boxes, largest error {max(errors):.2g}")
    assert max(errors) < 1e-5


def test_boxes_sit_on_their_objects():
    root, overlaps = load("sample_data").make("coco"), []
    centres = (np.arange(300) + 0.5) / 300
    for image, offsets, classes in epochs(example.training(root / "images", root / "instances.json"), 3):
        pixels = image.transpose(1, 2, 0) * IMAGENET_STD + IMAGENET_MEAN
        chroma = np.ptp(pixels, axis=2)
        # The classes are red, green and blue on grey, and stay so under the colour twist.
        seen = np.where(chroma > max(chroma.max() / 2, 15), 1 + pixels.argmax(axis=2), 0)
        assert classes.any() == seen.any()
        targets = np.column_stack([example.decode(offsets), classes])[classes > 0]
        for left, top, right, bottom, label in np.unique(targets.round(4), axis=0):
            box = np.outer((top < centres) & (centres < bottom), (left < centres) & (centres < right))
            blobs, _ = ndimage.label(seen == label)
            thing = blobs == np.bincount(blobs[box]).argmax()
            overlaps.append((box & thing).sum() / (box | thing).sum() if blobs[thing].any() else 0)
    print(f"{len(overlaps)} boxes, IoU {min(overlaps):.3f} at least and {np.mean(overlaps):.3f} on average")
    assert len(overlaps) > 60 and min(overlaps) > 0.9


def test_the_drawing(tmp_path, capsys):
    assert "(16, 3, 300, 300) (16, 8732, 4) (16, 8732)" in call("ssd_coco", "--draw", tmp_path / "a.png", capsys=capsys)
    sheet = np.asarray(Image.open(tmp_path / "a.png"))
    assert sheet.shape == (1200, 1200, 3) and (sheet == (255, 255, 0)).all(axis=2).any()
