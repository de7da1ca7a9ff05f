"""mixup, CutMix and mosaic. Each sample's pixels tell where they came from, so the labels can be read off them."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from pipeflow import GraphError, Loader, SampleWarning, fn, pipeline_def, types
from qa.support.boxes import around, numbered, random_boxes, sized
from qa.support.conformance import FILES, assert_same, make_folder, picture, run_on

MOSAIC = partial(fn.mosaic, size=(40, 50))


def ids(count):
    return [np.int32([n]) for n in range(count)]


def arranged(clip, layout):
    """An FHWC clip, or a part of it, in another layout."""
    part = clip[tuple(slice(None) if axis in layout else 0 for axis in "FHWC")]
    return np.einsum(f"{''.join(axis for axis in 'FHWC' if axis in layout)}->{layout}", part).copy()


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(
    ("layout", "dtype", "tolerance"),
    [("HWC", "u1", 0.501), ("CHW", "f4", 1e-4), ("FHWC", "u1", 0.501), ("HW", "f2", 0.07)],
)
def test_mixup_blends_pixels_as_it_does_labels(count, layout, dtype, tolerance):
    clips = [np.stack([picture(9, 13, seed=2 * n + frame) for frame in (0, 1)]) for n in range(count)]
    images = [arranged(clip, layout).astype(dtype) for clip in clips]
    mixed, labels = run_on(partial(fn.mixup, num_classes=count), images, ids(count), layout=[layout, ""])
    assert mixed[0].dtype == dtype and labels[0].dtype == np.float32
    np.testing.assert_allclose(mixed, np.tensordot(np.float64(labels), images, 1), atol=tolerance, rtol=0)
    np.testing.assert_allclose(np.sum(labels, axis=1), 1, atol=1e-6)
    used = np.array(labels) > 0
    assert used.diagonal().all() and (used.sum(axis=0) == min(count, 2)).all()


def test_mixup_weights_follow_alpha_and_probability():
    count = 1500
    vectors = list(np.eye(count, dtype=np.float32))
    _, labels = run_on(partial(fn.mixup, alpha=3.0, probability=0.6), [np.zeros((1, 1), np.uint8)] * count, vectors)
    own = np.diagonal(labels)
    assert np.mean(own < 1) == pytest.approx(0.6, abs=0.04)
    assert stats.kstest(own[own < 1], stats.beta(3, 3).cdf).pvalue > 1e-3


def traceable(n, height, width):
    """A clip whose pixels hold their sample's number, from 1, and their own row and column."""
    frame = np.dstack([np.full((height, width), n + 1), *np.mgrid[:height, :width]])
    return np.stack([frame, frame + np.array([0, 100, 100])])


@pytest.mark.parametrize("count", [1, 3, 12])
@pytest.mark.parametrize("operator", [fn.cutmix, MOSAIC])
def test_pieces_are_whole_and_labels_follow_their_areas(operator, count):
    sizes = [(20, 30) if operator is fn.cutmix else (10 + 2 * n, 35 - 2 * n) for n in range(count)]
    images = [np.uint8(traceable(n, *size)[0]) for n, size in enumerate(sizes)]
    mixed, labels = run_on(partial(operator, num_classes=count), images, ids(count))
    for n, (image, label) in enumerate(zip(mixed, labels, strict=True)):
        shown = np.bincount(image[..., 0].ravel(), minlength=count + 1)[1:]
        np.testing.assert_allclose(label, shown / shown.sum(), atol=1e-6)
        if operator is fn.cutmix:
            assert_same([image[..., 1:]], [images[n][..., 1:]])
        elif count > 3:
            assert shown[n] and np.count_nonzero(shown) == 4
            corners = []
            for source in np.flatnonzero(shown):
                y, x = np.nonzero(image[..., 0] == source + 1)
                (origin,) = np.unique(np.column_stack([y, x]) - image[y, x, 1:], axis=0)
                corners.append({tuple(origin + np.multiply(sizes[source], far)) for far in np.ndindex(2, 2)})
                assert len(y) == np.prod(np.minimum(origin + sizes[source], (40, 50)) - origin.clip(0))
            assert any(10 <= y <= 30 and 12 <= x <= 38 for y, x in set.intersection(*corners))


def test_cutmix_areas_are_those_of_the_papers_procedure():
    rng, count = np.random.default_rng(0), 1000
    half = np.floor(np.sqrt(1 - rng.beta(2, 2, (20 * count, 1))) * (20, 30) / 2)
    centre = rng.integers((20, 30), size=half.shape)
    expected = ((centre + half).clip(0, (20, 30)) - (centre - half).clip(0)).prod(axis=1)
    mixed = run_on(partial(fn.cutmix, alpha=2.0), [np.full((20, 30), n, np.int16) for n in range(count)])
    assert stats.ks_2samp([(image != n).sum() for n, image in enumerate(mixed)], expected).pvalue > 1e-3


@pytest.mark.parametrize(("layout", "dtype"), [("CHW", "f4"), ("FHWC", "u1"), ("CFHW", "f2"), ("HW", "i8")])
@pytest.mark.parametrize("operator", [fn.cutmix, partial(fn.mosaic, size=(40, 50), fill_value=7)])
def test_one_seed_mixes_every_layout_alike(operator, layout, dtype):
    clips = [traceable(n, 20, 30).astype(np.uint8) for n in range(5)]
    frames = ([clip[frame] for clip in clips] for frame in (0, 1))

    def graph(*inputs):
        return [operator(images, seed=3) for images in inputs]

    inputs = [arranged(clip, layout).astype(dtype) for clip in clips]
    mixed, *by_frame = run_on(graph, inputs, *frames, layout=[layout, "HWC", "HWC"])
    assert_same(mixed, [arranged(np.stack(pair), layout).astype(dtype) for pair in zip(*by_frame, strict=True)])


@pytest.mark.parametrize("least", [0, 0.5])
@pytest.mark.parametrize("operator", [fn.cutmix, MOSAIC, partial(MOSAIC, probability=0.5)])
def test_boxes_enclose_what_is_seen_of_their_objects(operator, least):
    masks, boxes, labels = [], [], []
    for n in range(24):
        corners = np.array([(1, 2, 12, 9 + n % 5), (14 + n % 7, 6, 29, 19)])[: n % 3]
        masks.append(np.zeros((20, 30), np.uint8))
        labels.append(np.int32(2 * n + 1 + np.arange(len(corners))))
        for (left, top, right, bottom), label in zip(corners, labels[-1], strict=True):
            masks[-1][top:bottom, left:right] = label
        boxes.append(np.float32(corners / (30, 20, 30, 20)))
    whole = np.bincount(np.ravel(masks))
    for mask, moved, names in zip(*run_on(partial(operator, min_visibility=least), masks, boxes, labels), strict=True):
        seen = np.bincount(mask.ravel(), minlength=len(whole))
        assert sorted(names) == [n for n in range(1, len(whole)) if seen[n] and seen[n] >= least * whole[n]]
        expected = np.array([around(mask == name) for name in names]).reshape(-1, 4)
        np.testing.assert_allclose(moved * np.tile(mask.shape[::-1], 2), expected, atol=1e-4)


def test_mixup_puts_boxes_together_with_their_weights():
    boxes = [sized(random_boxes(count)) * 8 for count in (2, 3)]
    images = [np.full((8, 8), n, np.float32) for n in (0, 1)]
    graph = partial(fn.mixup, bbox_layout="xyWH", normalized=False, output_weights=True)
    mixed, moved, labels, weights = run_on(graph, images, boxes, numbered(boxes))
    assert_same(moved, [np.vstack(boxes), np.vstack(boxes[::-1])], 1e-5)
    assert labels[0].tolist() == [1, 2, 1, 2, 3]
    np.testing.assert_allclose(weights[0], np.repeat([1 - mixed[0][0, 0], mixed[0][0, 0]], (2, 3)), atol=1e-6)
    assert_same(run_on(graph, images[:1], boxes[:1], numbered(boxes[:1]))[1], boxes[:1], 1e-5)


@pytest.mark.parametrize("operator", [fn.mixup, fn.cutmix, MOSAIC])
def test_short_batches_and_skipped_samples(tmp_path, operator):
    (make_folder(tmp_path) / "class0" / "0.jpg").write_bytes(b"no image")

    @pipeline_def(batch_size=3, on_error="skip")
    def mixed():
        encoded, labels = fn.readers.file(file_root=tmp_path)
        return operator(fn.resize(fn.decoders.image(encoded), size=8), labels, num_classes=3)

    with Loader(mixed()) as loader, pytest.warns(SampleWarning):
        labels = [batch[1] for batch in loader]
    assert list(map(len, labels)) == [2, 3, 1]
    np.testing.assert_allclose(np.vstack(labels), np.eye(3)[np.arange(1, len(FILES)) // 3], atol=1e-6)


@pytest.mark.parametrize(
    ("graph", "error", "message"),
    [
        (fn.mixup, GraphError, "need num_classes"),
        (partial(fn.cutmix, num_classes=2), ValueError, "Resize or crop them first"),
        (lambda a, _: fn.mixup(fn.cast(a, dtype=types.INT32)), GraphError, "Cast them first"),
        (lambda a, _: MOSAIC(a, types.Constant(random_boxes(2))), GraphError, "Boxes need their labels"),
        (lambda a, _: fn.mixup(a, alpha=0), GraphError, "alpha must be"),
        (lambda a, _: MOSAIC(a, center_range=(0.5, 1.5)), GraphError, "center_range must be"),
        (lambda a, labels: MOSAIC(a, labels, labels), GraphError, "boxes must be 2-d"),
    ],
)
def test_mistakes(graph, error, message):
    with pytest.raises(error, match=message):
        run_on(graph, [picture(4, 4), picture(4, 5)], ids(2))
