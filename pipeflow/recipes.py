"""Standard pipelines, for a folder with one sub-folder per class, and standard steps for pipelines of your own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import fn, math, pipeline_def, types
from pipeflow.custom import Context, DataNode, DeviceName, Resampling, calling, emit, require_nodes
from pipeflow.types import Array, DALIInterpType, DataType
from pipeflow_operators.arguments import whole
from pipeflow_operators.decoders.image import image, image_random_crop
from pipeflow_operators.image.effects.by_chance import RandomFlip, RandomSolarize, random_blur
from pipeflow_operators.image.geometry.normalize import crop_mirror_normalize
from pipeflow_operators.image.geometry.resampling import Resample
from pipeflow_operators.image.geometry.resize import resize
from pipeflow_operators.image.geometry.sizing import filter_arguments
from pipeflow_operators.random.distributions import coin_flip
from pipeflow_operators.readers.file import file
from pipeflow_operators.tensor.cast import cast

__all__ = ["IMAGENET_MEAN", "IMAGENET_STD", "dino", "dino_views", "evaluation", "training", "whisper_log_mel"]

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
    shard_id: int | None = None,
    num_shards: int | None = None,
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
    shard_id: int | None = None,
    num_shards: int | None = None,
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


def dino_views(
    images: DataNode,
    *,
    global_size: int = 224,
    global_area: Sequence[float] = (0.4, 1.0),
    local_size: int = 96,
    local_area: Sequence[float] = (0.05, 0.4),
    local_count: int = 8,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: DataType = types.FLOAT,
) -> list[DataNode]:
    """DINO's (Caron et al., 2021) two global and then its local views of uint8 RGB images, each normalised and in CHW.

    A view is a random crop that is resized bicubically, and at random flipped, jittered in colour, made grey and
    blurred. The second may also be solarised.
    """

    def view(size: int, area: Sequence[float], blur: float, solarize: float = 0) -> DataNode:
        crop = fn.random_resized_crop(images, size=size, random_area=area, interp_type=types.INTERP_CUBIC)
        ranges: dict[str, Any] = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}
        crop = fn.color_jitter(emit(RandomFlip(0, 0.5), crop), probability=0.8, grayscale_probability=0.2, **ranges)
        crop = random_blur(crop, blur, (0.1, 2.0), (13, 13))
        crop = emit(RandomSolarize(solarize, 128), crop) if solarize else crop
        return crop_mirror_normalize(crop, mean=mean, std=std, dtype=dtype)

    with calling("recipes.dino_views"):
        require_nodes(images)
        if images.spec.dtype != np.uint8 or images.spec.ndim != 3 or images.spec.layout not in ("", "HWC"):
            raise ValueError(f"the input must be decoded uint8 HWC images, not {images.spec}")
        views = [view(global_size, global_area, blur=1.0), view(global_size, global_area, blur=0.1, solarize=0.2)]
        return views + [view(local_size, local_area, blur=0.5) for _ in range(whole("local_count", local_count, 0))]


@pipeline_def
def dino(
    root: str | os.PathLike[str],
    *,
    global_size: int = 224,
    local_size: int = 96,
    local_count: int = 8,
    dtype: DataType = types.FLOAT,
    device: DeviceName = "auto",
    shard_id: int | None = None,
    num_shards: int | None = None,
) -> dict[str, Any]:
    """Shuffle, decode once and make `dino_views`. Gives "views", a list, and "label" as `training` does."""
    encoded, labels = file(file_root=root, random_shuffle=True, shard_id=shard_id, num_shards=num_shards, name="Reader")
    sizes: dict[str, Any] = {"global_size": global_size, "local_size": local_size, "local_count": local_count}
    views = dino_views(image(encoded, device=device), dtype=dtype, **sizes)
    return {"views": views, "label": _outputs(views[0], labels)["label"]}


def whisper_log_mel(audio: DataNode, *, n_mels: int = 80, seconds: int = 30) -> DataNode:
    """Whisper's input features, as `WhisperFeatureExtractor` gives them: float32 of shape (n_mels, 100 * seconds).

    Args:
        audio: One channel of floats at 16 kHz, as from `fn.decoders.audio(..., sample_rate=16000, downmix=True)`.
        n_mels: 80, or 128 for large-v3.
        seconds: The audio is cut, or padded with silence, to this length.
    """
    with calling("recipes.whisper_log_mel"):
        require_nodes(audio)
        if audio.spec.ndim != 1 or audio.spec.dtype.kind != "f":
            advice = "Decode it with sample_rate=16000, downmix=True and dtype=types.FLOAT"
            raise ValueError(f"the audio must be 1-d floats, not {audio.spec}. {advice}")
        length = 16_000 * whole("seconds", seconds)
        window = np.hanning(401)[:-1]
        power = fn.spectrogram(
            fn.pad(audio[:length], shape=length), window_length=400, window_step=160, window_fn=window
        )
        bands = fn.mel_filter_bank(power, nfilter=whole("n_mels", n_mels), sample_rate=16_000)[:, :-1]
        levels = fn.to_decibels(bands, multiplier=1, reference=1, cutoff_db=-10)
        return (math.max(levels, fn.reductions.max(levels) - 8) + 4) / 4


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
