"""One job, from the import to its first batch. Prints the seconds that took, and a checksum of the batch.

It uses only what every release has, so that it can run in another checkout.
"""

import sys
import time
import zlib
from pathlib import Path


def crops(fn, data):
    jpegs, labels = fn.readers.file(file_root=data / "imagenet", random_shuffle=True)
    return fn.resize(fn.decoders.image_random_crop(jpegs), size=(224, 224)), labels


def normalized(fn, images, mirror):
    return fn.crop_mirror_normalize(images, mirror=mirror, mean=(124, 116, 104), std=(58, 57, 57))


def readme(fn, data):
    images, labels = crops(fn, data)
    return normalized(fn, images, fn.random.coin_flip()), labels


def rand_augment(fn, data):
    from pipeflow.auto_aug import rand_augment

    images, labels = crops(fn, data)
    images = rand_augment.rand_augment(images, n=2, m=9, shape=(224, 224))
    return normalized(fn, images, fn.random.coin_flip()), labels


def detection(fn, data):
    coco = data / "coco" / "polygons"
    jpegs, boxes, labels = fn.readers.coco(
        file_root=coco / "images", annotations_file=coco / "instances.json", ltrb=True, ratio=True
    )
    start, size, boxes, labels = fn.random_bbox_crop(boxes, labels, thresholds=(0, 0.3, 0.7), scaling=(0.3, 1))
    images = fn.resize(fn.decoders.image_slice(jpegs, start, size), size=(300, 300))
    images, mirror = fn.color_twist(images, hue=fn.random.uniform(range=(-18, 18))), fn.random.coin_flip()
    anchors = [value / 8 for y in range(7) for x in range(7) for value in (x, y, x + 2, y + 2)]
    boxes, labels = fn.box_encoder(fn.bb_flip(boxes, horizontal=mirror, ltrb=True), labels, anchors=anchors)
    return normalized(fn, images, mirror), boxes, labels


JOBS = {job.__name__: job for job in (readme, rand_augment, detection)}


def main(job, data):
    start = time.perf_counter()
    from pipeflow import fn, pipeline_def

    define = pipeline_def(JOBS[job], batch_size=64, seed=0, enable_conditionals=job == "rand_augment")
    batch = define(fn, Path(data)).run()
    print(time.perf_counter() - start, zlib.crc32(b"".join(output.as_array().tobytes() for output in batch)))


if __name__ == "__main__":
    main(*sys.argv[1:])
