"""The operators. Those of other packages appear here too, under their registered names."""

from typing import Any

from pipeflow.building.flow import interleave, keep_if, pack
from pipeflow.external.forms import as_text, ragged
from pipeflow.external.function import python_function
from pipeflow.external.source import external_source
from pipeflow.fn import _aliases, decoders, io, noise, random, readers, reductions, segmentation, transforms
from pipeflow.graph.registry import Namespace
from pipeflow_operators.audio.augment import spec_augment
from pipeflow_operators.audio.decibels import to_decibels
from pipeflow_operators.audio.mel import mel_filter_bank, mfcc
from pipeflow_operators.audio.preemphasis import preemphasis_filter
from pipeflow_operators.audio.resample import audio_resample, resample
from pipeflow_operators.audio.silence import nonsilent_region
from pipeflow_operators.audio.spectrum import power_spectrum, spectrogram
from pipeflow_operators.auto_aug.timm_augment import timm_augment
from pipeflow_operators.coordinates.points import coord_flip, coord_transform
from pipeflow_operators.coordinates.windows import random_crop_generator, roi_random_crop
from pipeflow_operators.decoders.peek import peek_image_shape
from pipeflow_operators.detection.anchors import box_encoder, box_iou_matcher
from pipeflow_operators.detection.crop import random_bbox_crop, ssd_random_crop
from pipeflow_operators.detection.formats import box_convert
from pipeflow_operators.detection.moves import bb_flip, bbox_paste, bbox_rotate
from pipeflow_operators.detection.together import warp_together
from pipeflow_operators.image.colour.brightness import (
    brightness,
    brightness_contrast,
    brightness_fixed,
    color_temp,
    contrast,
    exposure,
)
from pipeflow_operators.image.colour.jitter import color_jitter
from pipeflow_operators.image.colour.spaces import color_space_conversion
from pipeflow_operators.image.colour.tables import gamma_correction, lookup_table, posterize, solarize
from pipeflow_operators.image.colour.twist import color_twist, hsv, hue, saturation
from pipeflow_operators.image.effects.erase import erase
from pipeflow_operators.image.effects.fog import fog
from pipeflow_operators.image.effects.grid_mask import grid_mask
from pipeflow_operators.image.effects.jitter import jitter
from pipeflow_operators.image.effects.jpeg import jpeg_compression_distortion
from pipeflow_operators.image.effects.multi_paste import multi_paste
from pipeflow_operators.image.effects.noise import snp_noise
from pipeflow_operators.image.effects.paste import paste
from pipeflow_operators.image.effects.rain import rain
from pipeflow_operators.image.effects.random_erasing import random_erasing
from pipeflow_operators.image.effects.shading import blend, vignette
from pipeflow_operators.image.effects.snow import snow
from pipeflow_operators.image.filters.clahe import clahe
from pipeflow_operators.image.filters.custom import filter
from pipeflow_operators.image.filters.debayer import debayer
from pipeflow_operators.image.filters.histogram import autocontrast, equalize
from pipeflow_operators.image.filters.linear import blur, gaussian_blur, laplacian
from pipeflow_operators.image.filters.median import median_blur
from pipeflow_operators.image.filters.morphology import dilate, erode
from pipeflow_operators.image.filters.sharpness import sharpness
from pipeflow_operators.image.geometry.crop import center_crop, crop
from pipeflow_operators.image.geometry.flip import flip
from pipeflow_operators.image.geometry.normalize import crop_mirror_normalize
from pipeflow_operators.image.geometry.random_crop import random_crop, random_resized_crop
from pipeflow_operators.image.geometry.resize import resize, tensor_resize
from pipeflow_operators.image.geometry.resize_presets import (
    pixelate,
    resize_crop,
    resize_crop_mirror,
    resize_mirror_normalize,
)
from pipeflow_operators.image.geometry.slice_array import slice_array as slice
from pipeflow_operators.image.warps.fields import remap, water
from pipeflow_operators.image.warps.lenses import fish_eye, lens_correction, sphere
from pipeflow_operators.image.warps.projective import rotate, warp_affine, warp_perspective
from pipeflow_operators.mixing.operators import cutmix, mixup, mixup_cutmix, mosaic
from pipeflow_operators.random.apply import random_apply
from pipeflow_operators.random.choice import batch_permutation
from pipeflow_operators.tensor.arithmetic import tensor_add_tensor_float, tensor_mul_scalar_float
from pipeflow_operators.tensor.cast import cast, cast_like
from pipeflow_operators.tensor.choose import cond, switch
from pipeflow_operators.tensor.fill import constant, full, full_like, ones, ones_like, zeros, zeros_like
from pipeflow_operators.tensor.join import cat, stack
from pipeflow_operators.tensor.masking import boolean_mask
from pipeflow_operators.tensor.normalize import normalize
from pipeflow_operators.tensor.one_hot import one_hot
from pipeflow_operators.tensor.pad import pad
from pipeflow_operators.tensor.properties import get_property, shapes
from pipeflow_operators.tensor.rearrange import copy, permute_batch, sequence_rearrange, transpose
from pipeflow_operators.tensor.reshape import expand_dims, nop, per_frame, reinterpret, reshape, squeeze
from pipeflow_operators.tensor.subscript import element_extract
from pipeflow_operators.text.tokenize import tokenize

__all__ = [
    "as_text",
    "audio_resample",
    "autocontrast",
    "batch_permutation",
    "bb_flip",
    "bbox_paste",
    "bbox_rotate",
    "blend",
    "blur",
    "boolean_mask",
    "box_convert",
    "box_encoder",
    "box_iou_matcher",
    "brightness",
    "brightness_contrast",
    "brightness_fixed",
    "cast",
    "cast_like",
    "cat",
    "center_crop",
    "clahe",
    "color_jitter",
    "color_space_conversion",
    "color_temp",
    "color_twist",
    "cond",
    "constant",
    "contrast",
    "coord_flip",
    "coord_transform",
    "copy",
    "crop",
    "crop_mirror_normalize",
    "cutmix",
    "debayer",
    "decoders",
    "dilate",
    "element_extract",
    "equalize",
    "erase",
    "erode",
    "expand_dims",
    "exposure",
    "external_source",
    "filter",
    "fish_eye",
    "flip",
    "fog",
    "full",
    "full_like",
    "gamma_correction",
    "gaussian_blur",
    "get_property",
    "grid_mask",
    "hsv",
    "hue",
    "interleave",
    "io",
    "jitter",
    "jpeg_compression_distortion",
    "keep_if",
    "laplacian",
    "lens_correction",
    "lookup_table",
    "median_blur",
    "mel_filter_bank",
    "mfcc",
    "mixup",
    "mixup_cutmix",
    "mosaic",
    "multi_paste",
    "noise",
    "nonsilent_region",
    "nop",
    "normalize",
    "one_hot",
    "ones",
    "ones_like",
    "pack",
    "pad",
    "paste",
    "peek_image_shape",
    "per_frame",
    "permute_batch",
    "pixelate",
    "posterize",
    "power_spectrum",
    "preemphasis_filter",
    "python_function",
    "ragged",
    "rain",
    "random",
    "random_apply",
    "random_bbox_crop",
    "random_crop",
    "random_crop_generator",
    "random_erasing",
    "random_resized_crop",
    "readers",
    "reductions",
    "reinterpret",
    "remap",
    "resample",
    "reshape",
    "resize",
    "resize_crop",
    "resize_crop_mirror",
    "resize_mirror_normalize",
    "roi_random_crop",
    "rotate",
    "saturation",
    "segmentation",
    "sequence_rearrange",
    "shapes",
    "sharpness",
    "slice",
    "snow",
    "snp_noise",
    "solarize",
    "spec_augment",
    "spectrogram",
    "sphere",
    "squeeze",
    "ssd_random_crop",
    "stack",
    "switch",
    "tensor_add_tensor_float",
    "tensor_mul_scalar_float",
    "tensor_resize",
    "timm_augment",
    "to_decibels",
    "tokenize",
    "transforms",
    "transpose",
    "vignette",
    "warp_affine",
    "warp_perspective",
    "warp_together",
    "water",
    "zeros",
    "zeros_like",
]

_aliases.register()


def __getattr__(name: str) -> Any:
    return getattr(Namespace(""), name)
