"""DINO's input: two global and eight local views of each image, from one decode.

The views come as a list of batches, which is what DINO's `MultiCropWrapper` takes. `--draw` saves a sheet of them.
"""

import argparse

import numpy as np
import sample_data
from PIL import Image

from pipeflow import Loader, fn, pipeline_def, recipes


@pipeline_def(batch_size=16, seed=0)
def views(root, global_size=224, local_size=96):
    jpegs, _ = fn.readers.file(file_root=root, random_shuffle=True)
    images = fn.decoders.image(jpegs, device="auto")
    return {"views": recipes.dino_views(images, global_size=global_size, local_size=local_size)}


def as_pixels(batch):
    """Normalised NCHW values as uint8 NHWC."""
    values = batch.transpose(0, 2, 3, 1)
    return np.rint(values * recipes.IMAGENET_STD + recipes.IMAGENET_MEAN).astype(np.uint8)


def sheet(batches):
    """A row for each image, with its views side by side."""
    pixels = [as_pixels(batch) for batch in batches]
    padded = [np.pad(view, [(0, 0), (0, pixels[0].shape[1] - view.shape[1]), (0, 0), (0, 0)]) for view in pixels]
    return Image.fromarray(np.vstack(np.concatenate(padded, axis=2)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", help="a folder with one sub-folder of images for each class")
    parser.add_argument("--draw", metavar="FILE", help="save the views of the last batch as an image")
    options = parser.parse_args()

    count = 0
    with Loader(views(options.root or sample_data.make("images") / "train")) as loader:
        for batch in loader:
            crops = batch["views"]
            count += len(crops[0])
    print(f"{count} images, each with views of", [crop.shape[-1] for crop in crops], "pixels")
    if options.draw:
        sheet(crops).save(options.draw)


if __name__ == "__main__":
    main()
