"""Labelled images from TFRecord files: the pipeline and the options of classify_{paddle,jax,keras}.py.

python tfrecord_images.py [TRAIN VAL]
"""

import argparse

import sample_data

from pipeflow import Loader, fn, pipeline_def, tfrecord, types

SIZE = 28
FEATURES = {
    "image/encoded": tfrecord.FixedLenFeature((), tfrecord.string),
    "image/class/label": tfrecord.FixedLenFeature((), tfrecord.int64),  # a scalar, so a batch has the shape (N,)
}


@pipeline_def(batch_size=32, seed=0)
def labelled_images(path, *, training, layout="HWC"):
    # No index file is needed, and the shuffle is over all the records of all the files.
    record = fn.readers.tfrecord(path=path, features=FEATURES, random_shuffle=training)
    images = fn.decoders.image(record["image/encoded"], output_type=types.GRAY)
    if training:
        images = fn.random_resized_crop(images, size=SIZE, random_area=(0.8, 1))
    else:
        images = fn.resize(images, size=SIZE)
    return fn.crop_mirror_normalize(images, std=255, output_layout=layout), record["image/class/label"]


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("train", nargs="?", help="a file, a folder, a glob or a URL")
    parser.add_argument("val", nargs="?", help="likewise")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    if options.train is None:
        root = sample_data.make("digits")
        options.train, options.val = root / "train.tfrecord", root / "val.tfrecord"
    elif options.val is None:
        parser.error("give the validation records after the training records")
    return options


if __name__ == "__main__":
    images, labels = next(iter(Loader(labelled_images(parse_options(__doc__).train, training=True))))
    print(images.shape, labels.shape)
