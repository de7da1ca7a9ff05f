"""The input of a 3D U-Net: patches of .npy volumes and of their masks, more often around an object than by chance.

python segmentation_3d.py [FOLDER] [--patch 32]
"""

import argparse

import sample_data

from pipeflow import Loader, fn, math, pipeline_def


@pipeline_def(batch_size=4, seed=0)
def patches(root, patch=32, foreground=0.4):
    masks = fn.readers.numpy(file_root=root, file_filter="*_y.npy", random_shuffle=True)
    voxels, size = masks[0], [patch] * 3

    # The box of a random object, or else the whole volume; then a window that covers as much of it as it can.
    start, end = fn.segmentation.random_object_bbox(voxels, foreground_prob=foreground, format="start_end")
    room = math.max(voxels.shape(), patch)  # a volume that is too thin is padded
    corner = fn.roi_random_crop(crop_shape=size, roi_start=start, roi_end=end, in_shape=room)
    masks = fn.slice(masks, start=corner, shape=size, axes=(1, 2, 3), out_of_bounds_policy="pad")

    # Of the image, only that window is read. Readers of one pipeline shuffle alike, so the files stay paired.
    images = fn.readers.numpy(
        file_root=root,
        file_filter="*_x.npy",
        random_shuffle=True,
        roi_start=corner,
        roi_shape=size,
        roi_axes=(1, 2, 3),
        out_of_bounds_policy="pad",
    )
    images = fn.noise.gaussian(images * fn.random.uniform(range=(0.9, 1.1)), stddev=0.05)

    flips = {axis: fn.random.coin_flip() for axis in ("horizontal", "vertical", "depthwise")}  # drawn once, for both
    return {
        "image": fn.flip(fn.reshape(images, layout="CDHW"), **flips),
        "mask": fn.flip(fn.reshape(masks, layout="CDHW"), **flips),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", metavar="FOLDER", help="with *_x.npy images and *_y.npy masks, as CDHW")
    parser.add_argument("--patch", type=int, default=32, help="the side of a patch, in voxels")
    options = parser.parse_args()

    for batch in Loader(patches(options.root or sample_data.make("volumes"), options.patch)):
        print(batch["image"].shape, "foreground voxels:", (batch["mask"] > 0).sum(axis=(1, 2, 3, 4)))


if __name__ == "__main__":
    main()
