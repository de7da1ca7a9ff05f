"""DALI's older and experimental names for the operators."""

import functools

from pipeflow.graph.registry import alias, entries

_ALSO_EXPERIMENTAL = (
    *("decoders.image", "decoders.image_crop", "decoders.image_random_crop", "decoders.image_slice"),
    *("audio_resample", "equalize", "filter", "median_blur", "peek_image_shape", "remap", "resize", "tensor_resize"),
    *("warp_perspective", "decoders.video"),
)
_OLDER = {
    "audio_decoder": "decoders.audio",
    "caffe2_reader": "readers.caffe2",
    "caffe_reader": "readers.caffe",
    "coco_reader": "readers.coco",
    "coin_flip": "random.coin_flip",
    "file_reader": "readers.file",
    "image_decoder": "decoders.image",
    "image_decoder_crop": "decoders.image_crop",
    "image_decoder_random_crop": "decoders.image_random_crop",
    "image_decoder_slice": "decoders.image_slice",
    "mxnet_reader": "readers.mxnet",
    "nemo_asr_reader": "readers.nemo_asr",
    "normal_distribution": "random.normal",
    "numpy_reader": "readers.numpy",
    "sequence_reader": "readers.sequence",
    "tfrecord_reader": "readers.tfrecord",
    "transform_translation": "transforms.translation",
    "uniform": "random.uniform",
    "video_reader": "readers.video",
    "video_reader_resize": "readers.video_resize",
}
_OTHER_DEFAULTS: dict[str, tuple[str, dict[str, object]]] = {
    "experimental.readers.video": ("readers.video", {"file_list_rounding": "start_down_end_up"}),
    "fast_resize_crop_mirror": ("resize_crop_mirror", {"antialias": False}),
    "readers.sequence_reader": ("readers.sequence", {"step": 3}),  # rocAL's name
}


def register() -> None:
    """Call this once the operators are imported."""
    for name, current in (_OLDER | {f"experimental.{name}": name for name in _ALSO_EXPERIMENTAL}).items():
        alias(entries[current].function, name)
    for name, (current, defaults) in _OTHER_DEFAULTS.items():
        alias(functools.partial(entries[current].function, **defaults), name)
