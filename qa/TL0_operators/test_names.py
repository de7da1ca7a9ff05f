"""Older names, the names in errors, and those on the operators' page. Nothing here is compiled."""

import re
from operator import attrgetter

import numpy as np
import pytest

from pipeflow import GraphError, auto_aug, fn, ops, types
from pipeflow.graph.registry import entries
from qa.contact_sheet import TILES
from qa.support import ROOT

IMAGE = types.Constant(np.zeros((2, 2, 3), np.uint8), layout="HWC")


def test_older_and_experimental_names():
    assert fn.image_decoder is fn.experimental.decoders.image is fn.decoders.image
    assert ops.COCOReader().func is fn.readers.coco and ops.TFRecordReader().func is fn.readers.tfrecord
    assert ops.ROIRandomCrop().func is fn.roi_random_crop and ops.Caffe2Reader().func is fn.readers.caffe2


def test_output_dtype_stands_for_dtype():
    assert fn.crop_mirror_normalize(IMAGE, output_dtype=types.FLOAT16, image_type=types.RGB).spec.dtype == np.float16
    for key in ("dtype", "output_dtype"):
        assert fn.resize_mirror_normalize(IMAGE, size=2, **{key: types.UINT8}).spec.dtype == np.uint8
    with pytest.raises(GraphError, match="dtype or output_dtype, not both"):
        fn.rotate(IMAGE, angle=1, dtype=types.FLOAT, output_dtype=types.FLOAT)
    with pytest.raises(GraphError, match="'output_dtype' is not supported"):
        fn.flip(IMAGE, output_dtype=types.FLOAT)


def test_the_page_names_operators_that_exist_and_the_sheet_shows_those_for_images():
    table = (ROOT / "docs" / "operators.md").read_text().split("|---|---|\n")[1].split("\n\n")[0]
    *groups, policies = (re.findall(r"`([\w.*]+)`", row.split(" | ")[1]) for row in table.splitlines())
    assert all(attrgetter(name)(auto_aug) and name in TILES for name in policies)
    for n, group in enumerate(groups):
        for pattern in group:
            names = {name for name in entries if re.fullmatch(pattern, name)}
            assert names, pattern
            assert n > 3 or names <= TILES.keys()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("resize(x, size=9, antialias=fn.random.coin_flip())", "antialias must be a constant, not a node"),
        ("rotate(x, angle=9, fill_value=fn.random.uniform())", "fill_value must be a constant, not a node"),
        ("resize(x, size=9, antialias='False')", "antialias must be True or False, not 'False'"),
        ("resize(x, size=9, interp_type='cubic')", "interp_type must be a constant from pipeflow.types or one node"),
        ("resize(x, size=[[1, 2], [3]])", "size must be numbers or one node"),
        ("crop(x, crop=2, fill_values='red')", "fill_values must be numbers"),
        ("one_hot(x, num_classes=2, on_value=(1, 2))", "on_value must be a number"),
        ("reductions.sum(x, axis_names=0)", "axis_names must be a string"),
        ("resize(x, resize_shorter=np.nan)", "resize_shorter must be from"),
        ("hsv(x, value=np.nan)", "value must be finite"),
        ("resize_crop(x, resize_width=9, resize_height=9, x_drift=2)", "x_drift must be from 0 to 1"),
        ("resize_crop_mirror(x, size=9, mirror=0.5)", "mirror must be an integer"),
        ("flip(x, p=0.5)", "the argument 'p' is not supported. There are horizontal, vertical"),
        ("erase(clip, anchor=fn.per_frame(np.ones((1, 3))), shape=(1, 1, 1))", "anchor cannot have a value for each"),
        ("paste(clip, ratio=fn.per_frame(np.ones(1)), fill_value=0)", "ratio cannot have a value for each frame"),
    ],
)
def test_a_mistake_names_the_operator_the_line_and_the_argument(call, message):
    names = {"fn": fn, "np": np, "x": IMAGE, "clip": fn.stack(IMAGE, axis_name="F")}
    with pytest.raises(GraphError) as caught:
        eval(compile(f"\nfn.{call}", "script.py", "eval"), names)
    assert str(caught.value).startswith(f"{call.partition('(')[0]} (script.py:2): {message}")
