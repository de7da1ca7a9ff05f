"""Annotations stay on their pixels, whatever the transform."""

import cv2
import numpy as np
import pytest

from pipeflow import GraphError, SampleError, fn
from qa.support.boxes import around, sized
from qa.support.conformance import assert_same, picture, run_on

BOXES = np.float32([(2, 3, 22, 25), (50, 30, 90, 60), (96, 60, 118, 78)])
INSTANCES = np.zeros((3, 80, 120), bool)
for _mask, (_left, _top, _right, _bottom) in zip(INSTANCES, BOXES.astype(int), strict=True):
    _mask[_top:_bottom, _left:_right] = True
MASK = (INSTANCES * np.int32([1, 2, 3])[:, None, None]).sum(axis=0, dtype=np.int32)
# The centres of each box's top left and bottom right pixels.
KEYPOINTS = np.dstack([BOXES.reshape(3, 2, 2) + np.float32([[0.5], [-0.5]]), np.full((3, 2), 2, np.float32)])
SAMPLE = {"boxes": BOXES, "labels": np.int32([1, 2, 3]), "masks": MASK, "instance_masks": INSTANCES}
SAMPLE |= {"keypoints": KEYPOINTS}


def moved(image, samples, **options):
    """A dict of outputs for each dict of annotations."""
    names = []

    def graph(images, *nodes):
        outputs = fn.warp_together(images, **dict(zip(samples[0], nodes, strict=True)), **options)
        names.extend(outputs)
        return list(outputs.values())

    outputs = run_on(graph, [image] * len(samples), *([sample[key] for sample in samples] for key in samples[0]))
    return [dict(zip(names, values, strict=True)) for values in zip(*outputs, strict=True)]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, [1, 2, 3]),
        ({"size": (100, 100), "mode": "not_larger", "vertical": 1}, [1, 2, 3]),
        ({"size": (90, 60), "mode": "not_smaller"}, [2]),
        ({"crop_start": (0.3, 0.25), "crop_shape": (0.6, 0.7), "size": (128, 96), "horizontal": 1}, [2, 3]),
        ({"angle": 33, "scale": (0.7, 0.6), "shear": (10, -5), "size": (200, 220)}, [1, 2, 3]),
        ({"translate": (0.25, 0)}, [1, 2]),
        ({"matrix": (0, 2, 5, 1.5, 0, 3), "size": (190, 170)}, [1, 2, 3]),
    ],
)
def test_everything_lands_on_its_object(options, labels):
    ramps = np.float32(np.dstack(np.mgrid[:80, :120][::-1]) + 0.5)  # each pixel holds its own (x, y)
    (out,) = moved(ramps, [SAMPLE], normalized=False, output_bbox_indices=True, fill_value=None, **options)
    assert out["labels"].tolist() == labels == (out["bbox_indices"] + 1).tolist()
    assert np.unique(out["masks"]).tolist() == [0, *labels] and out["masks"].dtype == np.int32
    assert_same(list(out["instance_masks"]), [out["masks"] == label for label in labels])
    np.testing.assert_allclose(out["boxes"], [around(mask) for mask in out["instance_masks"]], atol=1)
    points, visible = out["keypoints"], out["keypoints"][..., 2] > 0
    assert visible.any() and not points[~visible].any()
    x, y = np.moveaxis(points[..., :2] - 0.5, -1, 0).copy()
    found = cv2.remap(out["images"], x, y, cv2.INTER_LINEAR)
    np.testing.assert_allclose(found[visible], KEYPOINTS[out["bbox_indices"]][visible][:, :2], atol=0.05)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"horizontal": 1}, np.fliplr),
        ({"vertical": 1}, np.flipud),
        ({"angle": 90}, np.rot90),
        ({"crop_start": (0.25, 0.5)}, lambda a: a[4:, 2:]),
        ({"translate": (0.25, 0), "fill_value": 9}, lambda a: np.hstack([a[:, :2] * 0 + 9, a[:, :6]])),
        ({"size": (8, 12), "mode": "not_larger"}, lambda a: np.pad(a, [(0, 0), (2, 2), (0, 0)])),
    ],
)
def test_directions(options, expected):
    assert_same([moved(picture(8, 8), [{}], **options)[0]["images"]], [expected(picture(8, 8))])


def test_fractions_and_sizes_give_what_pixels_and_corners_do():
    options = {"angle": 20, "size": (50, 70), "scale": 1.2}
    (plain,) = moved(MASK, [SAMPLE], normalized=False, **options)
    relative = {"boxes": sized(BOXES) / (120, 80, 120, 80), "keypoints": KEYPOINTS / (120, 80, 1)}
    (other,) = moved(MASK, [relative], bbox_layout="xyWH", **options)
    np.testing.assert_allclose(other["boxes"] * (70, 50, 70, 50), sized(plain["boxes"]), atol=1e-4)
    np.testing.assert_allclose(other["keypoints"] * (70, 50, 1), plain["keypoints"], atol=1e-4)


@pytest.mark.parametrize(
    ("limit", "labels"), [({}, [1, 2, 3]), ({"min_visibility": 0.6}, [2, 3]), ({"min_size": 19}, [2])]
)
def test_small_remains_are_dropped(limit, labels):
    (out,) = moved(MASK, [SAMPLE], normalized=False, crop_start=(0.1, 0), **limit)
    assert out["labels"].tolist() == labels and len(out["keypoints"]) == len(out["instance_masks"]) == len(labels)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"horizontal": 1}, [(0.5, 0.1, 2), (0, 0, 0), (0.75, 0.5, 1)]),
        ({"horizontal": 1, "vertical": 1}, [(0.5, 0.9, 2), (0.75, 0.5, 1), (0, 0, 0)]),
        ({"matrix": (-1, 0, 120, 0, 1, -20)}, [(0, 0, 0), (0, 0, 0), (0.75, 0.25, 1)]),
    ],
)
def test_pairs_trade_places_in_a_mirror(options, expected):
    face = np.float32([(0.5, 0.1, 2), (0.25, 0.5, 1), (0, 0, 0)])
    for out in moved(MASK, [{"keypoints": np.stack([face] * n)} for n in (2, 1)], flip_pairs=[(1, 2)], **options):
        np.testing.assert_allclose(out["keypoints"], [expected] * len(out["keypoints"]), atol=1e-6)


def test_points_without_visibility_go_wherever_they_land():
    (out,) = moved(MASK, [{"keypoints": np.float32([(0.75, 0.5)])}], translate=(0.5, 0))
    assert out["keypoints"].tolist() == [[1.25, 0.5]]


def test_an_image_without_objects():
    nothing = {key: value if key == "masks" else value[:0] for key, value in SAMPLE.items()}
    for samples in ([nothing], [SAMPLE, nothing]):
        out = moved(MASK, samples, normalized=False, size=(8, 9), horizontal=1, flip_pairs=[(0, 1)])[-1]
        assert [out[key].shape for key in SAMPLE] == [(0, 4), (0,), (8, 9), (0, 8, 9), (0, 2, 3)]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"masks": MASK.T.copy()}, "the mask's size"),
        ({"instance_masks": INSTANCES[:, 1:]}, "the instance masks' size"),
        ({"labels": np.int32([1])}, "3 boxes have"),
        ({"keypoints": KEYPOINTS[:, :1]}, "flip_pairs names point 1"),
    ],
)
def test_annotations_that_do_not_fit_cost_their_sample(bad, message):
    with pytest.raises(SampleError, match=message):
        moved(MASK, [SAMPLE, SAMPLE | bad], flip_pairs=[(0, 1)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix": np.eye(2, 3), "crop_start": 0.1}, "takes the place of"),
        ({"flip_pairs": [(0, 1), (1, 2)]}, "at most once"),
        ({"scale": 0}, "scale must be"),
        ({"mode": "fit"}, "mode must be"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(GraphError, match=message):
        moved(MASK, [SAMPLE], **options)
