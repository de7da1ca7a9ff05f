"""Moving, cropping and encoding boxes, against formulas and against what happens to pixels."""

import numpy as np
import pytest

from pipeflow import GraphError, Pipeline, SampleError, fn, types
from qa.support.boxes import around, intersection, iou, numbered, random_boxes, sized, ssd300_anchors, volume
from qa.support.conformance import assert_same, make_folder, run_on

BOXES = [random_boxes(count) for count in (3, 0, 1, 12)]
ANCHORS = ssd300_anchors()


@pytest.mark.parametrize("ltrb", [True, False])
def test_flip_and_paste(ltrb):
    def graph(boxes):
        flips = (fn.bb_flip(boxes, ltrb=ltrb), fn.bb_flip(boxes, horizontal=0, vertical=1, ltrb=ltrb))
        return *flips, fn.bbox_paste(boxes, ratio=4, paste_x=1, paste_y=0.2, ltrb=ltrb)

    formulas = (
        lambda x, y, right, bottom: (1 - right, y, 1 - x, bottom),
        lambda x, y, right, bottom: (x, 1 - bottom, right, 1 - y),
        lambda x, y, right, bottom: ((x + 3) / 4, (y + 0.6) / 4, (right + 3) / 4, (bottom + 0.6) / 4),
    )
    written = (lambda boxes: boxes) if ltrb else sized
    for moved, formula in zip(run_on(graph, list(map(written, BOXES))), formulas, strict=True):
        assert_same(moved, [written(np.stack(formula(*boxes.T), axis=1)) for boxes in BOXES], 1e-6)


@pytest.mark.parametrize("options", [{}, {"size": (150, 131)}, {"keep_size": True}])
def test_a_rotated_box_encloses_its_rotated_pixels(options):
    mask, box = np.zeros((81, 120), np.uint8), np.float32([[40, 25, 90, 50]])
    mask[25:50, 40:90] = 1
    angles = [np.array(angle, np.float32) for angle in (0, 20, 90, -130, 225)]

    def graph(mask, box, angle):
        moved = fn.bbox_rotate(box, angle=angle, input_shape=(81, 120), bbox_normalized=False, **options)
        return fn.rotate(mask, angle=angle, fill_value=0, interp_type=types.INTERP_NN, **options), moved

    for pixels, moved in zip(*run_on(graph, [mask] * 5, [box] * 5, angles), strict=True):
        np.testing.assert_allclose(moved[0], around(pixels), atol=1)


def test_rotation_drops_boxes_with_their_labels():
    boxes = [np.float32([[0, 0, 0.1, 0.2], [0.4, 0.4, 0.2, 0.2]]), np.zeros((0, 4), np.float32)]
    options = {"angle": 80, "input_shape": (100, 200, 3), "keep_size": True, "mode": "fixed", "bbox_layout": "xyWH"}
    moved, labels = run_on(lambda *inputs: fn.bbox_rotate(*inputs, **options), boxes, numbered(boxes))
    assert_same(moved, [np.float32([[0.45, 0.3, 0.1, 0.4]]), boxes[1]], 1e-6)
    assert [sample.tolist() for sample in labels] == [[2], []]


def crops(boxes, **options):
    def graph(boxes, labels):
        return fn.random_bbox_crop(boxes, labels, **{"allow_no_crop": False, "output_bbox_indices": True, **options})

    return zip(boxes, *run_on(graph, boxes, numbered(boxes)), strict=True)


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize(
    ("options", "satisfied"),
    [
        ({"thresholds": 0.01}, lambda boxes, window: iou(boxes, window).min() >= 0.01),
        ({"thresholds": 0.02, "all_boxes_above_threshold": False}, lambda b, window: iou(b, window).max() >= 0.02),
        (
            {"thresholds": 0.2, "threshold_type": "overlap", "bbox_prune_threshold": 0.6},
            lambda boxes, window: (intersection(boxes, window)[:, 0] >= 0.2 * volume(boxes)).all(),
        ),
    ],
)
def test_a_crop_meets_its_constraints_and_keeps_the_right_boxes(ndim, options, satisfied):
    samples = [random_boxes(n % 4, n, ndim) for n in range(40)]
    samples = [boxes for boxes in samples if (volume(boxes) > 0.01).all()]
    dropped = 0
    for boxes, start, size, moved, labels, indices in crops(
        samples, scaling=(0.3, 1), aspect_ratio=(0.5, 2), **options
    ):
        window = np.hstack([start, start + size])[None]
        assert window.min() >= 0 and window.max() <= 1 + 1e-6 and 0.3 <= size.min() >= size.max() / 2
        assert not len(boxes) or (satisfied(boxes, window) and len(moved))
        centres = boxes.reshape(-1, 2, ndim).mean(axis=1)
        inside = ((centres >= start) & (centres <= start + size)).all(axis=1)
        if "bbox_prune_threshold" in options:
            inside = intersection(boxes, window)[:, 0] >= 0.6 * volume(boxes)
        assert indices.tolist() == np.flatnonzero(inside).tolist() == (labels - 1).tolist()
        assert_same([moved], [((boxes[inside] - np.tile(start, 2)) / np.tile(size, 2)).clip(0, 1)], 1e-5)
        dropped += (~inside).sum()
    assert dropped


def test_fixed_windows_are_whole_pixels_and_may_overhang():
    options = {"crop_shape": (8, 7, 3), "input_shape": (10, 5, 3), "shape_layout": "HWC"}
    results = list(crops([BOXES[1]] * 200, **options))
    assert {tuple(result[1]) for result in results} == {(x, y) for x in (-2, -1, 0) for y in (0, 1, 2)}
    assert {tuple(result[2]) for result in results} == {(7, 8)}


def test_one_aspect_ratio_is_met_exactly_in_pixels():
    for _, _, size, *_ in crops(BOXES, scaling=(0.3, 1), aspect_ratio=1.5, input_shape=(400, 100)):
        assert size[0] * 400 / (size[1] * 100) == pytest.approx(1.5) and size.max() <= 1


def test_no_crop_is_drawn_like_a_threshold():
    results = crops([BOXES[1]] * 900, thresholds=(0.1, 0.5), scaling=(0.3, 0.9), allow_no_crop=True)
    assert np.mean([(size == 1).all() for _, _, size, *_ in results]) == pytest.approx(1 / 3, abs=0.05)


def test_impossible_constraints_give_the_best_window_and_a_warning():
    box = np.float32([[0.2, 0.2, 0.8, 0.8]])
    with pytest.warns(UserWarning, match="no window met the constraints"):
        ((_, start, size, *_),) = crops([box], thresholds=0.9, scaling=0.5)
    assert iou(box, np.hstack([start, start + size])[None]) == pytest.approx(0.25 / 0.36)


def test_other_layouts_and_slightly_overhanging_boxes():
    (_, _, _, moved, *_), *_ = crops([np.float32([[0.5, 0.25, -0.001, 0.6]])], bbox_layout="HWyx")
    np.testing.assert_allclose(moved, [[0.499, 0.25, 0, 0.6]], atol=1e-6)


def test_ssd_crop_keeps_boxes_on_their_pixels():
    image, box = np.zeros((200, 300, 1), np.uint8), np.float32([[0.2, 0.3, 0.7, 0.8]])
    image[60:160, 60:210] = 1
    images, boxes, _ = run_on(fn.ssd_random_crop, [image] * 30, [box] * 30, numbered([box] * 30))
    assert len({crop.shape for crop in images}) > 10
    for crop, moved in zip(images, boxes, strict=True):
        np.testing.assert_allclose(moved[0] * np.tile(crop.shape[1::-1], 2), around(crop[..., 0]), atol=1.01)


def test_the_window_reaches_the_decoder(tmp_path):
    with Pipeline(batch_size=2) as pipe:
        images = fn.decoders.image(fn.readers.file(file_root=make_folder(tmp_path))[0])
        images, *annotations = fn.ssd_random_crop(images, types.Constant(BOXES[2]), types.Constant([1]))
        pipe.set_outputs(fn.resize(images, size=8), *annotations)
    assert "decoders.image + ssd_random_crop + resize" in pipe.explain()
    pipe.close()


def encoded_by_formula(boxes, labels, anchors, criteria):
    overlaps = np.vstack([np.zeros(len(anchors)), iou(boxes, anchors)])
    for number, row in enumerate(overlaps[1:], 1):
        overlaps[number, len(row) - 1 - row[::-1].argmax()] = 2
    chosen = (len(boxes) - overlaps[::-1].argmax(axis=0)) * (overlaps.max(axis=0) > criteria)
    corners = np.where(chosen[:, None], np.vstack([np.zeros(4), boxes])[chosen], anchors)
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, sized(corners)[:, 2:]]), np.append(0, labels)[chosen]


def test_box_encoder():
    anchors, means, stds = random_boxes(1003, 5), (0.1, 0.2, 0.3, 0.4), (0.1, 0.1, 0.2, 0.2)
    samples = [*BOXES, BOXES[0][[0, 1, 0]]]

    def graph(*inputs):
        options = {"anchors": anchors, "criteria": 0.4}
        return *fn.box_encoder(*inputs, **options), fn.box_encoder(
            *inputs, **options, offset=True, means=means, stds=stds
        )[0]

    own, _ = encoded_by_formula(BOXES[1], [], anchors, 1)
    for boxes, labels, *results in zip(
        samples, numbered(samples), *run_on(graph, samples, numbered(samples)), strict=True
    ):
        expected, classes = encoded_by_formula(boxes, labels, anchors, 0.4)
        offsets = np.hstack([(expected - own)[:, :2] / own[:, 2:], np.log(expected / own)[:, 2:]])
        offsets = (offsets - means) / stds * (classes > 0)[:, None]
        assert_same(results, [np.float32(expected), np.int32(classes), np.float32(offsets)], 2e-5)


def test_a_box_without_area_is_not_encoded():
    boxes = [np.float32([[0.5, 0.5, 0.5, 0.7], [0, 0, np.nan, 1]])]
    offsets, labels = run_on(lambda *a: fn.box_encoder(*a, anchors=ANCHORS, offset=True), boxes, numbered(boxes))
    assert offsets[0].shape == (8732, 4) and not offsets[0].any() and not labels[0].any()


@pytest.mark.parametrize("rescue", [True, False])
def test_box_iou_matcher(rescue):
    samples = [*BOXES, BOXES[0][[0, 1, 0]], np.float32([[0.5, 0.5, 0.52, 0.53]])]
    results = run_on(lambda a: fn.box_iou_matcher(a, anchors=ANCHORS, allow_low_quality_matches=rescue), samples)
    assert (results.pop(1) == -1).all() and (results[-1] == 0).any() == rescue
    for boxes, matches in zip(filter(len, samples), results, strict=True):
        overlaps = iou(boxes, ANCHORS)
        best, rescued = overlaps.max(axis=0), (overlaps > overlaps.max(axis=1, keepdims=True) - 1e-6).any(axis=0)
        expected = np.select([(best >= 0.5) | (rescued & rescue), best >= 0.4], [overlaps.argmax(axis=0), -2], -1)
        assert_same([matches], [np.int32(expected)])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda b, n: fn.random_bbox_crop(b, crop_shape=(2, 2)), "needs input_shape"),
        (lambda b, n: fn.random_bbox_crop(b, bbox_layout="xyXH"), "bbox_layout must have"),
        (lambda b, n: fn.random_bbox_crop(b, scaling=(1, 0.5)), "scaling must be a range"),
        (lambda b, n: fn.random_bbox_crop(b, thresholds=(0, 2)), "from 0 to 1"),
        (lambda b, n: fn.random_bbox_crop(n, b), "boxes must be 2-d"),
        (lambda b, n: fn.bbox_paste(b, ratio=0.5), "ratio must be"),
        (lambda b, n: fn.bbox_rotate(b, angle=1, input_shape=(4, 4), shape_layout="CHW"), "too few"),
        (lambda b, n: fn.box_encoder(b, n, anchors=(0, 0, 1)), "4 values each"),
        (lambda b, n: fn.box_encoder(b, b, anchors=ANCHORS), "labels must be integers"),
        (lambda b, n: fn.box_iou_matcher(b, anchors=ANCHORS, low_threshold=0.6), "is above high_threshold"),
    ],
)
def test_mistakes_are_found_while_tracing(graph, message):
    with pytest.raises(GraphError, match=message):
        run_on(graph, BOXES, numbered(BOXES))


@pytest.mark.parametrize(
    ("graph", "bad", "message"),
    [
        (fn.random_bbox_crop, [[10, 10, 50, 60]], "not pixels"),
        (fn.random_bbox_crop, [[0.5, 0.5, 0.2, 0.2]], "ends before it starts"),
        (fn.random_bbox_crop, [[0, 0, 1, 1]] * 2, r"2 boxes have \[1\] labels"),
        (lambda *a: fn.box_encoder(*a, anchors=ANCHORS), [[0, 0, 1]], "4 values, not 3"),
        (lambda boxes, _: fn.bb_flip(boxes), [[0, 0, 1]], "a box has 4 values"),
    ],
)
def test_bad_boxes_cost_their_sample(graph, bad, message):
    inputs = [BOXES[2], np.float32(bad), BOXES[2]], numbered([BOXES[2]] * 3)
    with pytest.raises(SampleError, match=message) as caught:
        run_on(graph, *inputs)
    assert caught.value.index == 1
