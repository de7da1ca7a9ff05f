"""DALI's older and experimental names for the operators."""

import functools
import sys

from pipeflow.dali.functions import dl_tensor_python_function, dump_image
from pipeflow.graph.registry import Namespace, absent, alias, entries

_ALSO_EXPERIMENTAL = (
    *("decoders.image", "decoders.image_crop", "decoders.image_random_crop", "decoders.image_slice"),
    *("audio_resample", "equalize", "filter", "median_blur", "peek_image_shape", "remap", "resize", "tensor_resize"),
    *("warp_perspective", "decoders.video", "debayer", "dilate", "erode"),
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
_ABSENT = {
    "optical_flow": "Compute the flow beforehand, or call a model such as torchvision's RAFT in fn.python_function",
    "decoders.inflate": "Call the lz4 package in fn.python_function",
    "experimental.inflate": "Call the lz4 package in fn.python_function",
    "experimental.inputs.video": "Feed the file's bytes to fn.decoders.video",
    "experimental.readers.fits": "Read the files with astropy in fn.readers.dataset",
}


def register() -> None:
    """Call this once the operators are imported."""
    for name, current in (_OLDER | {f"experimental.{name}": name for name in _ALSO_EXPERIMENTAL}).items():
        alias(entries[current].function, name)
    for name, (current, defaults) in _OTHER_DEFAULTS.items():
        alias(functools.partial(entries[current].function, **defaults), name)
    for function in (dl_tensor_python_function, dump_image):
        alias(function, function.__name__)
    absent.update(_ABSENT)
    for prefix in ("experimental", "experimental.decoders", "experimental.readers"):
        sys.modules[f"pipeflow.fn.{prefix}"] = Namespace(f"{prefix}.")  # so that it can be imported from
