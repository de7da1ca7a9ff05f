"""The input of SSD300 on COCO: augmented images, and a box and a class for each of its 8,732 anchors.

python ssd_coco.py [IMAGES ANNOTATIONS] [--draw sheet.png]
"""

import argparse
import itertools

import numpy as np
import sample_data
from PIL import Image, ImageDraw

from pipeflow import Loader, fn, pipeline_def
from pipeflow.recipes import IMAGENET_MEAN, IMAGENET_STD

SIZE = 300
STDS = (0.1, 0.1, 0.2, 0.2)  # of the offsets from an anchor


def default_boxes():
    """The anchors of SSD300's six feature maps, as (left, top, right, bottom) in fractions."""
    sides = np.array([21, 45, 99, 153, 207, 261, 315]) / SIZE
    maps = [(38, 8, [2]), (19, 16, [2, 3]), (10, 32, [2, 3]), (5, 64, [2, 3]), (3, 100, [2]), (1, 300, [2])]
    boxes = []
    for (cells, stride, ratios), (side, larger) in zip(maps, itertools.pairwise(sides), strict=True):
        shapes = [(side, side), ((side * larger) ** 0.5,) * 2]
        shapes += [(side * ratio**power, side / ratio**power) for ratio in ratios for power in (0.5, -0.5)]
        centres = (np.arange(cells) + 0.5) * stride / SIZE
        boxes += [(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for w, h in shapes for y in centres for x in centres]
    return np.clip(boxes, 0, 1)


ANCHORS = default_boxes()


def augmented(folder, annotations):
    jpegs, boxes, labels = fn.readers.coco(
        file_root=folder, annotations_file=annotations, ltrb=True, ratio=True, random_shuffle=True
    )
    # The window is drawn from the boxes alone, so only that part of the JPEG is decoded.
    start, size, boxes, labels = fn.random_bbox_crop(
        boxes, labels, thresholds=(0, 0.1, 0.3, 0.5, 0.7, 0.9), scaling=(0.3, 1), aspect_ratio=(0.5, 2), num_attempts=50
    )
    images = fn.resize(fn.decoders.image_slice(jpegs, start, size, device="auto"), size=(SIZE, SIZE))
    images = fn.color_twist(
        images,
        hue=fn.random.uniform(range=(-18, 18)),
        saturation=fn.random.uniform(range=(0.5, 1.5)),
        brightness=fn.random.uniform(range=(0.875, 1.125)),
        contrast=fn.random.uniform(range=(0.5, 1.5)),
    )
    mirror = fn.random.coin_flip()  # one draw for the image and its boxes
    images = fn.crop_mirror_normalize(images, mirror=mirror, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return images, fn.bb_flip(boxes, horizontal=mirror, ltrb=True), labels


@pipeline_def(batch_size=16, seed=0)
def training(folder, annotations):
    images, boxes, labels = augmented(folder, annotations)
    offsets, classes = fn.box_encoder(boxes, labels, anchors=ANCHORS, criteria=0.5, offset=True, stds=STDS)
    return images, offsets, classes


def decode(offsets):
    """Boxes as (left, top, right, bottom), from the targets or from a network's predictions."""
    corners, sizes = ANCHORS[:, :2], ANCHORS[:, 2:] - ANCHORS[:, :2]
    shifts, scales = np.split(offsets * STDS, 2, axis=-1)
    centres, halves = corners + (0.5 + shifts) * sizes, np.exp(scales) * sizes / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def draw(images, offsets, classes):
    """A sheet of the batch's images, with the boxes that their targets stand for."""
    sheet = Image.new("RGB", (4 * SIZE, (len(images) + 3) // 4 * SIZE))
    for n, (image, boxes, labels) in enumerate(zip(images, decode(offsets), classes, strict=True)):
        picture = Image.fromarray((image.transpose(1, 2, 0) * IMAGENET_STD + IMAGENET_MEAN).round().astype(np.uint8))
        pen = ImageDraw.Draw(picture)
        for box, label in zip(boxes[labels > 0] * SIZE, labels[labels > 0], strict=True):  # 0 is the background
            pen.rectangle(box.round().tolist(), outline="yellow", width=2)
            pen.text((box[:2].round() + 4).tolist(), str(label), "yellow")
        sheet.paste(picture, (n % 4 * SIZE, n // 4 * SIZE))
    return sheet


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", metavar="IMAGES", help="such as train2017")
    parser.add_argument("annotations", nargs="?", metavar="ANNOTATIONS", help="such as instances_train2017.json")
    parser.add_argument("--draw", metavar="FILE", help="save a picture of the first batch")
    options = parser.parse_args()
    if options.folder is None:
        root = sample_data.make("coco")
        options.folder, options.annotations = root / "images", root / "instances.json"
    elif options.annotations is None:
        parser.error("give the annotations after the images")

    images, offsets, classes = next(iter(Loader(training(options.folder, options.annotations))))
    print(images.shape, offsets.shape, classes.shape)
    print("anchors with an object:", (classes > 0).sum(axis=1))
    if options.draw:
        draw(images, offsets, classes).save(options.draw)


if __name__ == "__main__":
    main()
