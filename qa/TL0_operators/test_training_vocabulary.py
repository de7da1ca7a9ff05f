"""Colour jitter, erasing, policy strings, mixing and boxes, against Pillow and their formulas."""

import colorsys
import itertools

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from pipeflow import DataWarning, GraphError, SampleError, fn, types
from pipeflow.cli import main
from pipeflow.samplers import RepeatedAugmentation
from pipeflow.testing.inputs import picture
from pipeflow.testing.running import run_on
from qa.support.engine import epoch_labels, rank_loaders

PHOTO = picture(21, 30)
ENHANCERS = {"brightness": ImageEnhance.Brightness, "contrast": ImageEnhance.Contrast, "saturation": ImageEnhance.Color}


def results(graph, count, image=PHOTO, layout="HWC", **settings):
    return np.array(run_on(graph, [image] * count, layout=layout, **settings))


def nearest(got, candidates):
    """For each result, the closest candidate and its mean distance."""
    distances = abs(got[:, None].astype(float) - np.array(candidates)).mean(axis=(2, 3, 4))
    return distances.argmin(axis=1), distances.min(axis=1)


def test_jitter_is_pillows_in_every_order_equally_often():
    factors, orders = {"brightness": 1.6, "contrast": 0.5, "saturation": 2.5}, []
    for order in itertools.permutations(factors):
        orders.append(Image.fromarray(PHOTO))
        for name in order:
            orders[-1] = ENHANCERS[name](orders[-1]).enhance(factors[name])
    got = results(lambda images: fn.color_jitter(images, **{name: (x, x) for name, x in factors.items()}), 600)
    chosen, distances = nearest(got, orders)
    assert distances.max() < 0.05 and (abs(np.bincount(chosen, minlength=6) - 100) < 40).all()


@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.27])
def test_hue_turns_in_hsv_in_either_layout(turn):
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in PHOTO.reshape(-1, 3) / 255]
    expected = 255 * np.reshape([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv], PHOTO.shape)
    for layout, axes in (("HWC", (0, 1, 2)), ("CHW", (2, 0, 1))):
        (got,) = results(lambda x: fn.color_jitter(x, hue=(turn, turn)), 1, PHOTO.transpose(axes).copy(), layout)
        assert abs(got - expected.transpose(axes)).max() <= 0.501


def test_jitters_ranges_and_chances():
    flat = np.full((2, 2, 3), (100, 100, 40), np.uint8)
    got = results(lambda x: fn.color_jitter(x, brightness=0.5, probability=0.7, grayscale_probability=0.2), 2000, flat)
    grey = got[:, 0, 0, 0] == got[:, 0, 0, 2]
    red = got[~grey, 0, 0, 0]
    assert abs(grey.mean() - 0.2) < 0.03 and abs((red == 100).mean() - 0.307) < 0.04
    assert (red.min(), red.max()) == (50, 149) and abs(red[red != 100].std() - 100 / 12**0.5) < 2


def test_erasing_fills_one_box_of_the_drawn_area_and_shape():
    options = {"probability": 0.6, "scale": (0.1, 0.3), "ratio": (1, 2), "value": (1, 2, 3)}
    got = results(lambda x: fn.random_erasing(x, **options), 1000, np.zeros((3, 60, 60), np.uint8), "CHW")
    assert (got == got[:, :1] * np.arange(1, 4)[:, None, None]).all()
    boxes = got[got.any(axis=(1, 2, 3)), 0]
    heights, widths = boxes.any(axis=2).sum(axis=1), boxes.any(axis=1).sum(axis=1)
    assert abs(len(boxes) - 600) < 50 and (boxes.sum(axis=(1, 2)) == heights * widths).all()
    assert abs((heights * widths).mean() / 3600 - 0.2) < 0.01 and abs(np.median(heights / widths) - 2**0.5) < 0.06
    assert boxes[:, 0].any() and boxes[:, -1].any() and boxes[..., 0].any() and boxes[..., -1].any()


def test_erasing_with_noise_leaves_its_input_to_other_readers():
    def graph(images):
        tensors = fn.crop_mirror_normalize(images)
        return tensors, *(fn.random_erasing(tensors, probability=1, value=kind) for kind in ("random", "random_color"))

    kept, noisy, coloured = map(np.array, run_on(graph, [np.full((30, 30, 3), 99, np.uint8)] * 300, layout="HWC"))
    assert (kept == 99).all() and all(len(np.unique(image)) == 4 for image in coloured)
    for values, error in ((noisy[noisy != 99], 0.02), (np.unique(coloured)[:-1], 0.12)):
        assert abs(values.mean()) < error and abs(values.std() - 1) < error


def test_random_apply_changes_all_inputs_of_some_samples():
    def graph(x):
        return fn.random_apply(x, x + 1, function=lambda a, b: (b, a), probability=0.25)

    first, second = map(np.array, run_on(graph, [np.array(0)] * 1000))
    assert (first + second == 1).all() and abs(first.mean() - 0.25) < 0.05


def test_a_policy_string_gives_pillows_operations_equally_often():
    image, moving = Image.fromarray(picture(21, 30) // 2 + 20), {"resample": Image.BICUBIC, "fillcolor": (9, 99, 199)}
    plain = [ImageOps.autocontrast(image), ImageOps.equalize(image), ImageOps.invert(image)]
    plain += [ImageOps.posterize(image, 2), ImageOps.solarize(image, 77), image.point(lambda v: v + 77 * (v < 128))]
    signed = []
    for s in (0.7, -0.7):
        signed += [kind(image).enhance(1 + 0.9 * s) for kind in (*ENHANCERS.values(), ImageEnhance.Sharpness)]
        maps = (1, 0.3 * s, 0, 0, 1, 0), (1, 0, 0, 0.3 * s, 1, 0), (1, 0, 13.5 * s, 0, 1, 0), (1, 0, 0, 0, 1, 9.45 * s)
        signed += [
            image.rotate(30 * s, **moving),
            *(image.transform((30, 21), Image.AFFINE, m, **moving) for m in maps),
        ]
    options = {"policy": "rand-m7-n1-p0.75-inc1", "fill_value": (9, 99, 199), "interp_type": types.INTERP_CUBIC}
    got = results(lambda x: fn.timm_augment(x, **options), 2000, np.asarray(image))
    chosen, distances = nearest(got, [image, *plain, *signed])
    expected = np.array([500] + [100] * 6 + [50] * 18)
    assert distances.max() < 0.05 and (abs(np.bincount(chosen) - expected) < 4 * expected**0.5).all()


@pytest.mark.parametrize("per_batch", [False, True])
def test_mixed_labels_are_the_smoothed_shares_of_the_pixels(per_batch):
    images = [np.eye(8, dtype=np.float32)[n % 8] * np.ones((9, 11, 1), np.float32) for n in range(400)]
    options = {"num_classes": 8, "label_smoothing": 0.2, "switch_probability": 0.3, "per_batch": per_batch}
    ids = [np.array([n % 8]) for n in range(400)]
    mixed, labels = map(
        np.array, run_on(lambda x, y: fn.mixup_cutmix(x, y, **options), images, ids, layout=["HWC", ""])
    )
    np.testing.assert_allclose(labels, 0.8 * mixed.mean(axis=(1, 2)) + 0.2 / 8, atol=1e-5)
    blended = ((mixed > 0) & (mixed < 1)).any(axis=(1, 2, 3))
    if per_batch:
        assert len(np.unique(labels.max(axis=1).round(4))) == 2  # the other has a partner of its own class
    else:
        assert abs(blended.mean() - 0.7 * 7 / 8) < 0.08 and 50 < (labels[~blended].max(axis=1) < 0.82).sum() < 140


def test_mixing_refuses_a_class_that_is_out_of_range():
    with pytest.raises(SampleError, match="Is num_classes right"):
        run_on(lambda x, y: fn.mixup_cutmix(x, y, num_classes=3), [PHOTO] * 2, [np.array([0]), np.array([3])])


@pytest.mark.parametrize("mix", [fn.mixup, fn.cutmix])
def test_plain_mixing_warns_of_a_class_that_is_out_of_range(mix):
    with pytest.warns(DataWarning, match="no weight to a class id that is not from 0 to 2"):
        run_on(lambda x, y: mix(x, y, num_classes=3), [PHOTO] * 2, [np.array([0]), np.array([3])])


def test_box_formats():
    one = {"xyxy": (10, 20, 40, 30), "xywh": (10, 20, 30, 10), "cxcywh": (25, 25, 30, 10)}
    for source, target in itertools.product(one, one):

        def graph(boxes, formats={"in_fmt": source, "out_fmt": target}):  # noqa: B006
            fractions = fn.box_convert(boxes, to_fractions=(50, 100, 3), **formats)
            return fractions, fn.box_convert(boxes, to_pixels=(2, 1), **formats)

        fractions, pixels = run_on(graph, [np.array([one[source]] * count).reshape(-1, 4) for count in (2, 0, 1)])
        np.testing.assert_allclose(fractions[0], [np.divide(one[target], (100, 50) * 2)] * 2, rtol=1e-6)
        assert pixels[1].shape == (0, 4) and pixels[2].tolist() == [np.multiply(one[target], (1, 2) * 2).tolist()]


def test_a_chw_shape_is_not_taken_for_the_size_of_boxes():
    with pytest.raises(ValueError, match=r"\[3, 50, 100\] is CHW"):
        run_on(lambda x: fn.box_convert(x, in_fmt="xyxy", out_fmt="xywh", to_pixels=(3, 50, 100)), [np.ones((1, 4))])


def test_a_mask_selects_as_numpys_does():
    def graph(x):
        return x[x[:, 0] > 0.5], x[x > 0.5], x[x[:, 0] > 2], x[x[:, 0] > 0.5, 2:], x[x[:, 0] > 0.5, ..., 1]

    boxes = [np.random.default_rng(count).random((count, 4), np.float32) for count in (5, 0, 9000, 1)]
    for n, got in enumerate(zip(*run_on(graph, boxes), strict=True)):
        assert all(map(np.array_equal, got, graph(boxes[n])))
    with pytest.raises(SampleError, match="a mask of shape"):
        run_on(lambda x: x[x[1:, 0] > 0], boxes)


def test_repeats_go_to_different_ranks_and_change_each_epoch():
    loaders = rank_loaders(30, 3, reader={"sampler": RepeatedAugmentation(3)})
    first, second = (np.reshape(epoch_labels(loaders), (3, 10)) for _ in range(2))
    assert (first == first[0]).all() and len(set(first[0])) == 10 and set(first[0]) != set(second[0])
    everything = epoch_labels(rank_loaders(7, 2, reader={"sampler": RepeatedAugmentation(2, num_samples=14)}))
    assert sorted(everything) == sorted([*range(7)] * 2)
    with pytest.raises(ValueError, match="repeats must be a positive integer"):
        RepeatedAugmentation(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fn.color_jitter(x, hue=0.7), "hue must be"),
        (lambda x: fn.color_jitter(x, contrast=(2, 1)), "contrast must be"),
        (lambda x: fn.color_jitter(fn.cast(x, dtype=types.INT16)), "must be uint8"),
        (lambda x: fn.random_erasing(x, scale=(0.5, 2)), "scale must be"),
        (lambda x: fn.random_erasing(x, value="pixel"), "'random', 'random_color'"),
        (lambda x: fn.timm_augment(x, policy="rand-m9-mdst0.5"), "'mdst0.5' in"),
        (lambda x: fn.timm_augment(x, policy="augmix"), 'begin with "rand"'),
        (lambda x: fn.box_convert(x, in_fmt="ltrb", out_fmt="xyxy"), "in_fmt must be one of"),
        (lambda x: fn.boolean_mask(x, x), "must be bool"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(GraphError, match=message):
        results(call, 1)


def test_the_command_lists_and_shows_the_policies(capsys):
    assert main(["ops"]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert {"timm_augment", "auto_aug.auto_augment", "auto_aug.rand_augment", "auto_aug.trivial_augment_wide"} <= names
    assert main(["ops", "rand_augment"]) == 0
    assert capsys.readouterr().out.startswith("from pipeflow.auto_aug.rand_augment import rand_augment\n")


def test_normal_values_in_bulk_are_those_of_the_float64_formula():
    def graph(like):
        options = {"mean": fn.random.uniform(), "stddev": 3, "seed": 5}
        return fn.random.normal(like, **options), fn.random.normal(like, dtype=types.FLOAT64, **options)

    shapes = (3, 5), (0, 4), (300, 400), (1, 1), (200, 100), (250, 200)
    for quick, exact in zip(*run_on(graph, [np.zeros(shape) for shape in shapes]), strict=True):
        assert np.array_equal(quick, exact.astype(np.float32))


@pytest.mark.parametrize(("space", "order"), [(types.RGB, 1), (types.BGR, -1)])
def test_grey_by_itself_is_the_rounded_luma(space, order):
    (got,) = results(lambda x: fn.color_space_conversion(x, image_type=space, output_type=types.GRAY), 1)
    assert abs(got - PHOTO[..., ::order] @ [[0.299], [0.587], [0.114]]).max() <= 0.501
