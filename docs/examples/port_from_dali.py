"""A DALI script, ported. To run it under DALI, replace the package's name in the two imports with `nvidia.dali`.

python port_from_dali.py [ROOT] [--save epoch.pt]
"""

import argparse

import sample_data
import torch

from pipeflow import fn, pipeline_def, types
from pipeflow.plugin.pytorch import DALIGenericIterator, LastBatchPolicy


# Shuffles and random numbers differ between the libraries, so here each image's label chooses its augmentation.
@pipeline_def(enable_conditionals=True)
def augmented(root):
    jpegs, labels = fn.readers.file(file_root=root, pad_last_batch=True, name="Reader")
    images = fn.decoders.image(jpegs, device="cpu", output_type=types.RGB)
    images = fn.resize(images, resize_shorter=256, interp_type=types.INTERP_TRIANGULAR)
    odd = labels[0] & 1
    if odd:
        images = fn.brightness_contrast(images, brightness=0.9, contrast=1.2)
    else:
        images = fn.gaussian_blur(images, sigma=1.5)
    images = fn.crop_mirror_normalize(
        images,
        dtype=types.FLOAT,
        output_layout="CHW",
        crop=(224, 224),
        mean=[0.485 * 255, 0.456 * 255, 0.406 * 255],
        std=[0.229 * 255, 0.224 * 255, 0.225 * 255],
        mirror=odd,
    )
    return images, fn.cast(labels, dtype=types.INT64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", help="one sub-folder of images per class")
    parser.add_argument("--save", metavar="FILE", help="keep the epoch's batches, to compare them")
    options = parser.parse_args()

    root = options.root or str(sample_data.make("images") / "val")
    pipe = augmented(root, batch_size=32, num_threads=2, device_id=None)
    pipe.build()
    iterator = DALIGenericIterator(
        [pipe], ["data", "label"], reader_name="Reader", last_batch_policy=LastBatchPolicy.PARTIAL, auto_reset=True
    )
    kept = []
    for (batch,) in iterator:
        print(tuple(batch["data"].shape), f"mean {batch['data'].mean():.3f}")
        if options.save:
            kept.append(batch)
    if options.save:
        torch.save(kept, options.save)


if __name__ == "__main__":
    main()
