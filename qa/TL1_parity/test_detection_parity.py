"""Boxes, points and masks beside DALI and torchvision: values where they are fixed, and else distributions."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import pipeflow
from qa.support.boxes import numbered, random_boxes, sized, ssd300_anchors
from qa.support.conformance import assert_same, picture, run_on

dali = pytest.importorskip("nvidia.dali")
torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ANCHORS = ssd300_anchors()
DRAWS = 3000


def both(expression, **inputs):
    """Our outputs and DALI's for an expression over lists of samples, each a list of lists of samples."""

    def graph(library, *nodes):
        names = {
            "fn": library.fn,
            "T": library.fn.transforms,
            "types": library.types,
            "anchors": ANCHORS.ravel().tolist(),
        }
        outputs = eval(expression, names | dict(zip(inputs, nodes, strict=True)))
        return list(outputs) if isinstance(outputs, tuple | list) else [outputs]

    layouts = ["HWC" if name == "images" else "" for name in inputs]
    with dali.Pipeline(len(next(iter(inputs.values()))), 1, None, seed=1, prefetch_queue_depth=1) as pipe:
        sources = zip(inputs.values(), layouts, strict=True)
        pipe.set_outputs(*graph(dali, *(dali.fn.external_source([s], cycle=True, layout=axes) for s, axes in sources)))
    theirs = [[np.array(sample) for sample in batch] for batch in pipe.run()]
    return run_on(lambda *nodes: graph(pipeflow, *nodes), *inputs.values(), layout=layouts), theirs


@pytest.fixture(scope="module")
def coco(data):
    """Real annotations, and then an image without any."""
    samples = []
    for name in ("polygons", "pixelwise"):
        content = json.loads((data / "coco" / name / "instances.json").read_text())
        for image in content["images"]:
            found = [entry for entry in content["annotations"] if entry["image_id"] == image["id"]]
            start, size = np.hsplit(np.array([entry["bbox"] for entry in found]).reshape(-1, 4), 2)
            boxes = np.float32(np.hstack([start, start + size]) / ([image["width"], image["height"]] * 2)).clip(0, 1)
            labels = np.int32([entry["category_id"] for entry in found])
            samples.append((boxes, labels, np.int32([image["height"], image["width"]])))
    samples.append((boxes[:0], labels[:0], np.int32([480, 640])))
    boxes, labels, shapes = map(list, zip(*samples, strict=True))
    inputs = {"boxes": boxes, "labels": labels, "shape": shapes, "xywh": list(map(sized, boxes))}
    inputs["pixels"] = [np.float32(b * np.tile(shape[::-1], 2)) for b, shape in zip(boxes, shapes, strict=True)]
    inputs["points"] = [sample.reshape(-1, 2) for sample in boxes]
    inputs["angle"] = [np.array(47 * n - 300, np.float32) for n in range(len(boxes))]
    inputs["coin"] = [np.array(n % 2, np.int32) for n in range(len(boxes))]
    return inputs


EXACT = {
    "T.translation(T.rotation(angle=angle, center=(3.0, 4.0)), offset=(1.0, -2.0), reverse_order=True)": 1e-5,
    "T.rotation(T.scale(scale=2.0, ndim=3), angle=angle, axis=(1.0, -2.0, 3.0), center=(3.0, 4.0, 1.0))": 1e-5,
    "T.shear(T.scale(scale=(2.0, 3.0), center=(1.0, 5.0)), angles=(10.0, -35.0), center=(3.0, 4.0))": 1e-5,
    "T.shear(shear=(1.0, 2.0, 3.0, 4.0, 5.0, 6.0), center=(1.0, 2.0, 3.0))": 1e-5,
    "T.crop(from_start=(3.0, 1.0), from_end=(1.0, 2.5), to_start=1.0, to_end=(2.0, -4.0), absolute=True)": 1e-5,
    "T.combine(T.rotation(angle=angle), T.shear(shear=(1, 5)), T.translation(offset=(1, 2)), reverse_order=True)": 1e-5,
    "fn.coord_transform(points, MT=T.rotation(angle=angle, center=(0.5, 0.5)))": 1e-6,
    "fn.coord_transform(pixels, M=(1.0, 0, 0, 2, 0, 0.5, -1, 0), T=(3.0, 4.0))": 1e-3,
    "fn.coord_transform(fn.cast(pixels, dtype=types.UINT8), M=1.317, T=-20.0, dtype=types.UINT8)": 0,
    "fn.coord_flip(points, layout='yx', flip_x=coin, flip_y=1, center_y=0.3)": 1e-6,
    "fn.bb_flip(boxes, ltrb=True, horizontal=coin, vertical=1)": 0,
    "fn.bb_flip(xywh, vertical=coin)": 1e-6,
    "fn.bbox_paste(boxes, ratio=2.5, paste_x=0.1, paste_y=0.8, ltrb=True)": 1e-6,
    "fn.bbox_paste(xywh, ratio=1.5)": 1e-6,
    "fn.bbox_rotate(boxes, labels, angle=angle, input_shape=shape)": 1e-5,
    "fn.bbox_rotate(boxes, labels, angle=angle, input_shape=shape, keep_size=True, remove_threshold=0.8)": 1e-5,
    "fn.bbox_rotate(xywh, angle=angle, input_shape=shape, bbox_layout='xyWH', mode='fixed', size=(500, 700))": 1e-5,
    "fn.bbox_rotate(pixels, labels, angle=angle, input_shape=shape, bbox_normalized=False, mode='halfway')": 1e-3,
    "fn.box_encoder(boxes, labels, anchors=anchors)": 1e-6,
    "fn.box_encoder(boxes, labels, anchors=anchors, criteria=0.3, offset=True, scale=300.0, "
    "means=(0.1, 0.0, -0.1, 0.2), stds=(0.1, 0.1, 0.2, 0.2))": 1e-4,
    "fn.random_bbox_crop(boxes, labels, output_bbox_indices=True)": 1e-6,
}


@pytest.mark.parametrize("expression", EXACT)
def test_values(coco, expression):
    for ours, theirs in zip(*both(expression, **coco), strict=True):
        assert_same(ours, theirs, EXACT[expression])


def test_small_boxes_break_ties_between_anchors_alike():
    boxes = [random_boxes(20, n) / np.float32(1 + n % 6) + np.float32(n % 6 / 8) for n in range(60)]
    ours, theirs = both("fn.box_encoder(boxes, labels, anchors=anchors)[1]", boxes=boxes, labels=numbered(boxes))
    assert_same(ours[0], theirs[0])


def test_select_masks():
    polygons, vertices = np.int32([[0, 0, 3], [1, 3, 7], [2, 7, 10]]), random_boxes(10)
    for reindex in (True, False):
        expression = f"fn.segmentation.select_masks(ids, polygons, vertices, reindex_masks={reindex})"
        inputs = {"ids": [np.int32([2, 0]), np.int32([1])], "polygons": [polygons] * 2, "vertices": [vertices] * 2}
        for ours, theirs in zip(*both(expression, **inputs), strict=True):
            assert_same(ours, theirs)


def assert_alike(ours, theirs):
    """Each output's sizes, and each of its first and last values, have one distribution."""
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine[0].dtype, mine[0].ndim) == (other[0].dtype, other[0].ndim)
        first, second = (np.array([[a.size, *np.resize(a, 6), a.sum()] for a in s]).round(5) for s in (mine, other))
        assert stats.ks_2samp(first, second, method="asymp").pvalue.min() > 1e-4


CROP = "fn.random_bbox_crop(boxes, labels, output_bbox_indices=True, quiet=True, {})".format
SSD = "scaling=(0.3, 1.0), aspect_ratio=(0.5, 2.0), thresholds=(0.0, 0.1, 0.3, 0.5, 0.7, 0.9)"


@pytest.mark.parametrize(
    "expression",
    [
        CROP(SSD),
        CROP(f"{SSD}, num_attempts=50, all_boxes_above_threshold=False, input_shape=(640, 480)"),
        CROP(f"{SSD}, threshold_type='overlap', allow_no_crop=False, bbox_prune_threshold=0.4, num_attempts=4"),
        CROP("scaling=(0.3, 0.6), aspect_ratio=(2.0, 2.0), allow_no_crop=False"),
        CROP("scaling=(0.8, 1.5), aspect_ratio=(0.7, 1.2), bbox_prune_threshold=0.0"),
        CROP("scaling=(0.3, 0.7), thresholds=(0.9,), allow_no_crop=False, total_num_attempts=20"),
        CROP("crop_shape=(200, 700), input_shape=(480, 640), shape_layout='HW', allow_no_crop=False"),
        "fn.random_bbox_crop(cubes, scaling=(0.3, 1.0), aspect_ratio=(0.5, 2.0, 1.0, 3.0, 0.7, 1.5), thresholds=0.01)",
        "fn.random_bbox_crop(cubes, scaling=(0.3, 1.0), bbox_layout='xyzXYZ')",
        "fn.ssd_random_crop(images, boxes, labels, num_attempts=5)[1:]",
        "fn.roi_random_crop(crop_shape=(5, 9), roi_start=(2, 1), roi_end=(12, 4), in_shape=(20, 12))",
        "fn.random_crop_generator(shape, random_area=(0.2, 0.6), random_aspect_ratio=(0.8, 1.6))",
        "fn.random.beta(alpha=0.3, beta=2.0, shape=(2,))",
        "fn.batch_permutation(allow_repetitions=True, no_fixed_points=True)",
        "fn.random.choice(boxes, p=(0.2, 0.3, 0.5), shape=(2,))",
    ],
)
def test_distributions(expression):
    boxes = np.float32([[0.1, 0.2, 0.5, 0.6], [0.45, 0.4, 0.95, 0.9], [0.2, 0.1, 0.7, 0.8]])
    sample = {"boxes": boxes, "labels": np.int32([1, 2, 3]), "cubes": random_boxes(2, 1, 3)}
    sample |= {"images": picture(40, 40, 1), "shape": np.int64([480, 640, 3])}
    assert_alike(*both(expression, **{name: [value] * DRAWS for name, value in sample.items()}))


@pytest.mark.parametrize(
    "expression",
    [
        "random_mask_pixel(mask, foreground=1, threshold=0.5)",
        "random_object_bbox(mask, output_class=True, foreground_prob=0.8)",
        "random_object_bbox(mask, format='box', ignore_class=True, k_largest=3)",
        "random_object_bbox(mask, format='start_end', threshold=(4, 6), background=1, class_weights=(1.0, 2.0, 5.0))",
    ],
)
def test_real_masks(data, expression):
    path = sorted((data / "coco" / "pixelwise" / "pixelwise_masks").glob("*.png"))[0]
    values = np.array(Image.open(path).convert("L"))[::12, ::12]
    mask = np.unique(values, return_inverse=True)[1].astype(np.int32)
    assert mask.max() > 1
    assert_alike(*both(f"fn.segmentation.{expression}", mask=[mask] * DRAWS))


@pytest.mark.parametrize("rescue", [True, False])
def test_the_matcher_is_torchvisions(coco, rescue):
    matcher = torchvision.models.detection._utils.Matcher(0.6, 0.3, rescue)
    boxes = [sample for sample in coco["boxes"] if len(sample)]
    options = {"high_threshold": 0.6, "low_threshold": 0.3, "allow_low_quality_matches": rescue}
    anchors = random_boxes(5000)  # those of SSD tie, and torchvision allows no rounding in a tie
    ours = run_on(lambda node: pipeflow.fn.box_iou_matcher(node, anchors=anchors, **options), boxes)
    overlaps = (torchvision.ops.box_iou(torch.tensor(sample), torch.tensor(anchors)) for sample in boxes)
    assert_same(ours, [matcher(iou).int().numpy() for iou in overlaps])


def test_boxes_move_as_in_torchvision(coco):
    from torchvision.transforms.v2 import functional

    def graph(image, boxes):
        options = {"horizontal": 1, "angle": 25, "scale": 1.3, "translate": (0.1, -0.2), "normalized": False}
        return pipeflow.fn.warp_together(image, boxes=boxes, **options)["boxes"]

    images = [np.zeros(shape, np.uint8) for shape in coco["shape"]]
    for ours, boxes, image in zip(run_on(graph, images, coco["pixels"]), coco["pixels"], images, strict=True):
        boxes = torchvision.tv_tensors.BoundingBoxes(
            boxes, format="XYXY", canvas_size=image.shape, clamping_mode="hard"
        )
        shift = [0.1 * image.shape[1], -0.2 * image.shape[0]]
        theirs = functional.affine(functional.horizontal_flip(boxes), -25, shift, 1.3, [0, 0])
        np.testing.assert_allclose(ours, theirs[torchvision.ops.box_area(theirs) > 0], atol=1e-2)
