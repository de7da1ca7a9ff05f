"""The standard ImageNet pipelines, for a folder with one sub-folder per class."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeflow import pipeline_def, types
from pipeflow.custom import Context, DataNode, DeviceName, Resampling, calling, emit
from pipeflow.types import Array, DALIInterpType, DataType
from pipeflow_operators.decoders.image import image, image_random_crop
from pipeflow_operators.image.geometry.normalize import crop_mirror_normalize
from pipeflow_operators.image.geometry.resampling import Resample
from pipeflow_operators.image.geometry.resize import resize
from pipeflow_operators.image.geometry.sizing import filter_arguments
from pipeflow_operators.random.distributions import coin_flip
from pipeflow_operators.readers.file import file
from pipeflow_operators.tensor.cast import cast

__all__ = ["IMAGENET_MEAN", "IMAGENET_STD", "evaluation", "training"]

IMAGENET_MEAN = (0.485 * 255, 0.456 * 255, 0.406 * 255)
IMAGENET_STD = (0.229 * 255, 0.224 * 255, 0.225 * 255)


@pipeline_def
def training(
    root: str | os.PathLike[str],
    *,
    size: int = 224,
    random_area: Sequence[float] = (0.08, 1.0),
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: DataType = types.FLOAT,
    device: DeviceName = "auto",
    shard_id: int = 0,
    num_shards: int = 1,
) -> dict[str, DataNode]:
    """Shuffle, crop at random, resize, flip at random and normalise. Also takes `Pipeline`'s settings.

    Gives "image", in CHW, and "label", int64 of shape (1,), on the same device.
    """
    encoded, labels = file(file_root=root, random_shuffle=True, shard_id=shard_id, num_shards=num_shards, name="Reader")
    images = resize(image_random_crop(encoded, random_area=random_area, device=device), size=size)
    return _outputs(crop_mirror_normalize(images, mirror=coin_flip(), mean=mean, std=std, dtype=dtype), labels)


@pipeline_def
def evaluation(
    root: str | os.PathLike[str],
    *,
    size: int = 224,
    resize_shorter: int = 256,
    interp_type: DALIInterpType = types.INTERP_LINEAR,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: DataType = types.FLOAT,
    device: DeviceName = "auto",
    shard_id: int = 0,
    num_shards: int = 1,
) -> dict[str, DataNode]:
    """Resize, crop the centre and normalise, as torchvision's `Resize` and `CenterCrop` do. Outputs as `training`."""
    encoded, labels = file(file_root=root, shard_id=shard_id, num_shards=num_shards, name="Reader")
    images = image(encoded, device=device)
    with calling("recipes.evaluation"):
        if not (isinstance(size, int | np.integer) and 0 < size <= resize_shorter):
            raise ValueError(f"size must be an integer from 1 to resize_shorter={resize_shorter}, not {size}")
        filters = filter_arguments(interp_type, None, None)
        images = emit(CentreLikeTorchvision(True, None, resize_shorter, size), images, **filters)
    return _outputs(crop_mirror_normalize(images, mean=mean, std=std, dtype=dtype), labels)


@dataclass(frozen=True)
class CentreLikeTorchvision(Resample):
    """torchvision truncates the longer side and rounds the crop's corner to even. DALI's way shifts the picture."""

    shorter: int
    size: int

    def plan(self, ctx: Context, sizes: Array, min_filter: Array, mag_filter: Array) -> Resampling:
        resized = self.shorter * sizes // sizes.min(axis=1, keepdims=True)
        corner, scale = np.rint((resized - self.size) / 2), sizes / resized
        size = sizes * 0 + self.size
        return self.resampling(size, corner * scale, (corner + size) * scale, min_filter, mag_filter)


def _outputs(images: DataNode, labels: DataNode) -> dict[str, DataNode]:
    labels = cast(labels, dtype=types.INT64)
    return {"image": images, "label": labels.gpu() if images.device == "gpu" else labels}
