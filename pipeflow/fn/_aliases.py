"""DALI's older and experimental names for the operators."""

import functools

from pipeflow.graph.registry import alias, entries

_ALSO_EXPERIMENTAL = (
    *("decoders.image", "decoders.image_crop", "decoders.image_random_crop", "decoders.image_slice"),
    *("audio_resample", "equalize", "filter", "median_blur", "peek_image_shape", "remap", "resize", "tensor_resize"),
    "warp_perspective",
)
_OLDER = {
    "audio_decoder": "decoders.audio",
    "coco_reader": "readers.coco",
    "coin_flip": "random.coin_flip",
    "image_decoder": "decoders.image",
    "image_decoder_crop": "decoders.image_crop",
    "image_decoder_random_crop": "decoders.image_random_crop",
    "image_decoder_slice": "decoders.image_slice",
    "nemo_asr_reader": "readers.nemo_asr",
    "normal_distribution": "random.normal",
    "numpy_reader": "readers.numpy",
    "transform_translation": "transforms.translation",
    "uniform": "random.uniform",
    "video_reader": "readers.video",
    "video_reader_resize": "readers.video_resize",
}


def register() -> None:
    """Call this once the operators are imported."""
    for name, current in (_OLDER | {f"experimental.{name}": name for name in _ALSO_EXPERIMENTAL}).items():
        alias(entries[current].function, name)
    alias(functools.partial(entries["resize_crop_mirror"].function, antialias=False), "fast_resize_crop_mirror")
