"""Pixels, objects and polygons of masks, against SciPy and by distribution."""

from collections import Counter

import numpy as np
import pytest
from scipy import ndimage, stats

from pipeflow import GraphError, SampleError, fn
from pipeflow_operators.segmentation.blobs import find_blobs
from qa.support.conformance import assert_same, run_on

S = fn.segmentation
MASK = np.uint8([[1, 0, 2, 2, 0], [0, 1, 0, 2, 0], [3, 1, 0, 0, 1]])
OBJECTS = {(0, 0, 1, 1): 1, (1, 1, 3, 2): 1, (2, 4, 3, 5): 1, (0, 2, 2, 4): 2, (2, 0, 3, 1): 3}


def assert_drawn(samples, chances):
    counts = Counter(tuple(sample.tolist()) for sample in samples)
    assert counts.keys() == chances.keys()
    expected = np.array(list(chances.values())) / sum(chances.values()) * len(samples)
    assert len(counts) == 1 or stats.chisquare([counts[key] for key in chances], expected).pvalue > 1e-3


@pytest.mark.parametrize(
    ("mask", "options", "eligible"),
    [
        (MASK, {"foreground": 0}, MASK >= 0),
        (MASK, {}, MASK > 0),
        (MASK, {"threshold": 1.5}, MASK > 1),
        (MASK, {"value": 1}, MASK == 1),
        (MASK, {"value": 259}, MASK >= 0),
        (MASK * 85, {"threshold": 255}, MASK >= 0),
        (MASK == 2, {}, MASK == 2),
        (np.float32(MASK) / 4, {"threshold": 0.25}, MASK > 1),
        (np.pad(MASK[None], [(1, 1), (30, 30), (80, 5)]), {}, np.pad(MASK[None], [(1, 1), (30, 30), (80, 5)])),
    ],
)
def test_each_eligible_pixel_is_as_likely(mask, options, eligible):
    pixels = run_on(lambda a: S.random_mask_pixel(a, **{"foreground": 1, **options}), [mask] * 300)
    assert_drawn(pixels, dict.fromkeys(map(tuple, np.argwhere(eligible).tolist()), 1))


@pytest.mark.parametrize("shape", [(40,), (1, 1), (30, 1), (23, 31), (9, 8, 11), (4, 5, 3, 6)])
def test_blobs_are_scipys(shape):
    mask = np.random.default_rng(0).choice(np.int8([-1, 0, 7]), shape, p=(0.2, 0.3, 0.5))
    expected = [
        (value, [axis.start for axis in box], [axis.stop for axis in box])
        for value in (-1, 0, 7)
        for box in ndimage.find_objects(ndimage.label(mask == value)[0])
    ]
    values, boxes = find_blobs(mask)
    assert sorted((value, *box) for value, box in zip(values.tolist(), boxes.tolist(), strict=True)) == sorted(expected)


@pytest.mark.parametrize(
    ("options", "chances", "whole"),
    [
        ({}, [1, 1, 1, 3, 3], 0),
        ({"ignore_class": True}, [1, 1, 1, 1, 1], 0),
        ({"ignore_class": True, "k_largest": 2}, [0, 1, 0, 1, 0], 0),
        ({"k_largest": 1}, [0, 1, 0, 1, 1], 0),
        ({"classes": (3, 9, 2), "class_weights": (1, 5, 3)}, [0, 0, 0, 3, 1], 0),
        ({"class_weights": (0, 1)}, [0, 0, 0, 1, 0], 0),
        ({"threshold": (2, 1), "foreground_prob": 0.5}, [0, 1, 0, 1, 0], 2),
        ({"threshold": 3}, [0] * 5, 1),
    ],
)
def test_objects_are_drawn_with_the_right_chances(options, chances, whole):
    boxes = run_on(lambda a: S.random_object_bbox(a, format="box", **options), [MASK] * 300)
    expected = dict(zip([*OBJECTS, (0, 0, 3, 5)], [*chances, whole], strict=True))
    assert_drawn(boxes, {box: chance for box, chance in expected.items() if chance})


def test_formats_and_classes_agree():
    def graph(mask):
        options = {"seed": 1, "foreground_prob": 0.7}
        sized = S.random_object_bbox(mask, output_class=True, **options)
        return *sized, *S.random_object_bbox(mask, format="start_end", **options)

    for anchor, shape, label, start, end in zip(*run_on(graph, [MASK] * 30 + [MASK[:0]]), strict=True):
        assert_same([anchor, anchor + shape], [start, end])
        assert label == OBJECTS.get((*start, *end), 0)


POLYGONS = np.int32([[0, 0, 3], [1, 3, 7], [2, 7, 10], [0, 10, 13]])
VERTICES = np.arange(26, dtype=np.float32).reshape(13, 2)


@pytest.mark.parametrize(("reindex", "first", "second"), [(False, [2, 0, 0], [1]), (True, [0, 1, 1], [0])])
def test_select_masks(reindex, first, second):
    ids = [np.int32([2, 0]), np.int32([]), np.int32([5, 6]), np.int32([1])]
    inputs = [POLYGONS, POLYGONS[:0], POLYGONS, POLYGONS], [VERTICES, VERTICES[:0], VERTICES, -VERTICES]
    polygons, vertices = run_on(lambda *a: S.select_masks(*a, reindex_masks=reindex), ids, *inputs)
    tables = np.column_stack([first, [0, 3, 6], [3, 6, 9]]), POLYGONS[:0], POLYGONS[:0], [[*second, 0, 4]]
    assert_same(polygons, list(map(np.int32, tables)))
    assert_same(vertices, [VERTICES[[7, 8, 9, 0, 1, 2, 10, 11, 12]], VERTICES[:0], VERTICES[:0], -VERTICES[3:7]])


@pytest.mark.parametrize(("ids", "count", "message"), [([1, 1], 13, "twice"), ([1], 12, "do not exist")])
def test_bad_polygons_cost_their_sample(ids, count, message):
    with pytest.raises(SampleError, match=message):
        run_on(S.select_masks, [np.int32([0]), np.int32(ids)], [POLYGONS] * 2, [VERTICES, VERTICES[:count]])


@pytest.mark.parametrize(
    ("operator", "options", "message"),
    [
        (S.random_mask_pixel, {"value": 1, "threshold": 1}, "takes the place of threshold"),
        (S.random_object_bbox, {"classes": (1, 2), "background": 2}, "must differ"),
        (S.random_object_bbox, {"classes": (1, 2), "class_weights": 1}, "must be 2 numbers"),
        (S.random_object_bbox, {"threshold": (1, 2, 3)}, "1 or 2 values"),
        (S.random_object_bbox, {"ignore_class": True, "output_class": True}, "does not go with"),
    ],
)
def test_mistakes(operator, options, message):
    with pytest.raises(GraphError, match=message):
        run_on(lambda mask: operator(mask, **options), [MASK])
