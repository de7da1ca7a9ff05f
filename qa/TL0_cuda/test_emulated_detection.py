"""Boxes and mixing on the emulated GPU, with the inputs that the docstrings' examples lack."""

from functools import partial

import numpy as np
import pytest

from pipeflow import fn
from qa.support.boxes import numbered, random_boxes
from qa.support.conformance import assert_same, picture, run_on


def encoded(images, boxes, labels):
    return fn.box_encoder(
        fn.bb_flip(boxes, ltrb=True), labels, anchors=np.tile(random_boxes(150), (2, 1)), criteria=0.3
    )


def moved(images, boxes, labels):
    return list(fn.warp_together(images, boxes=boxes, labels=labels, translate=(0.5, 0)).values())


@pytest.mark.parametrize("counts", [(0,), (3, 0, 40)])
@pytest.mark.parametrize("graph", [encoded, moved, fn.mixup, fn.cutmix, partial(fn.mosaic, size=(20, 45))])
def test_planar_images_with_many_boxes_or_none(gpu, graph, counts):
    images, boxes = [picture(9, 40, seed=n).transpose(2, 0, 1) for n in counts], list(map(random_boxes, counts))
    results = (run_on(graph, images, boxes, numbered(boxes), layout=["CHW", "", ""], device=d) for d in ("gpu", "cpu"))
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs, 1 if theirs[0].dtype == np.uint8 else 1e-6)
