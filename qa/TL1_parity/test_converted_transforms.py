"""Converted transforms beside the objects that they were made from."""

import random
import warnings

import numpy as np
import pytest
from PIL import Image

from pipeflow import GraphError, Pipeline, SampleError, fn
from pipeflow_plugins.transforms import convert_transform
from qa.support import DATA

pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
import torch  # noqa: E402
from timm.data import auto_augment, create_transform, random_erasing  # noqa: E402
from torchvision import transforms as v1  # noqa: E402
from torchvision.models import get_weight  # noqa: E402
from torchvision.transforms import InterpolationMode as Mode  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
both = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")


@pytest.fixture(scope="module")
def photos():
    if not (DATA / "imagenet").is_dir():
        pytest.skip("needs the shared ImageNet sample")
    paths = sorted((DATA / "imagenet").rglob("*.JPEG"))[3::7][:6]
    sizes = [(131, 97), (90, 141), (120, 120), (203, 77), (85, 64), (100, 75)]
    return [np.asarray(Image.open(p).convert("RGB").resize(size)) for p, size in zip(paths, sizes, strict=True)]


def pipeline(transform, images, layout="HWC", **settings):
    with Pipeline(len(images), 2, seed=1, **settings) as pipe:
        result = convert_transform(transform, fn.external_source(lambda: images, layout=layout))
        pipe.set_outputs(*(result if isinstance(result, list | tuple) else [result]))
    return pipe


def ours(transform, images, layout="HWC"):
    (batch,) = pipeline(transform, images, layout).run()
    return [np.array(batch[n]) for n in range(len(images))]


def theirs(transform, images):
    results = [transform(Image.fromarray(image)) for image in images]
    return [np.atleast_3d(result) if isinstance(result, Image.Image) else result.numpy() for result in results]


def assert_close(transform, images, levels=1.0):
    """Each image is within a mean of so many levels. A level of a float image is 1/255."""
    with warnings.catch_warnings(action="error"):
        got = ours(transform, images)
    for own, expected in zip(got, theirs(transform, images), strict=True):
        assert (own.shape, own.dtype) == (expected.shape, expected.dtype)
        unit = 1 if own.dtype == np.uint8 else 255
        assert abs(own.astype(float) - expected).mean() * unit <= levels


def fixed_steps(T):
    yield from (T.Resize(size) for size in (48, 150, (40, 71), [33], (8, 8), 3))
    yield from (T.Resize(57, mode) for mode in (Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BICUBIC))
    yield from (T.Resize(50, max_size=70), T.Resize(41, antialias=False))
    yield from (T.CenterCrop(size) for size in (50, (51, 64), 100, (150, 31)))
    yield T.Compose([T.Resize(73), T.CenterCrop(64)])
    yield from (T.Pad(padding, fill=1) for padding in (3, (2, 5), (1, 2, 3, 4)))
    yield from (T.Pad((1, 9, 3, 4), padding_mode=mode) for mode in ("edge", "reflect", "symmetric"))
    yield from (T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1), T.RandomHorizontalFlip(0))
    yield from (
        T.ColorJitter(**{name: (x, x)}) for name in ("brightness", "contrast", "saturation") for x in (0.4, 1.7)
    )
    yield from (T.ColorJitter(hue=(x, x)) for x in (-0.5, -0.13, 0.02, 0.3))
    yield from (T.Grayscale(), T.Grayscale(3), T.RandomGrayscale(1), T.RandomInvert(1), T.RandomSolarize(0.6, 1))
    yield from (T.GaussianBlur(23, (1.7, 1.7)), T.GaussianBlur((3, 7), (2, 2)))
    yield from (T.RandomRotation((25, 25), fill=1), T.RandomAffine((-10, -10), scale=(1.2, 1.2), shear=(9, 9, 20, 20)))
    yield T.RandomAffine((40, 40), center=(10, 30))
    yield T.RandomApply([T.RandomInvert(1), T.CenterCrop(40)], 1)
    yield T.RandomChoice([T.RandomInvert(1), T.CenterCrop(40)], [0, 3])


def steps_for_bytes(T):
    yield from (T.RandomPosterize(3, 1), T.RandomSolarize(100, 1), T.RandomEqualize(1), T.RandomAutocontrast(1))
    yield T.RandomAdjustSharpness(1.8, 1)


def steps_for_pillow(T):
    yield from (T.Resize(57, Mode.LANCZOS), T.RandomRotation((33, 33), expand=True), T.Pad(2, fill=(9, 99, 199)))
    yield from (T.RandomRotation((-70, -70), mode, fill=(9, 99, 199)) for mode in (Mode.BILINEAR, Mode.BICUBIC))


@both
@pytest.mark.parametrize("start", ["PIL", "uint8", "float"])
def test_fixed_steps_are_within_a_mean_of_one_level(T, start, photos):
    first = {"PIL": [], "uint8": [T.PILToTensor()], "float": [T.ToTensor()]}[start]
    steps = [
        *fixed_steps(T),
        *(steps_for_bytes(T) if start != "float" else ()),
        *(() if first else steps_for_pillow(T)),
    ]
    for step in steps:
        print(step)
        assert_close(T.Compose([*first, step]), photos)


def test_conversions_of_type(photos):
    halves = v2.Normalize([0.5], [1])
    for steps in (
        [v1.ToTensor(), v1.Normalize(MEAN, (1, 2, 3)), v1.Pad(2), v1.Normalize(0.1, 2)],
        [v2.ToImage(), v2.Resize(40), v2.ToDtype(torch.float32, scale=True), halves, v2.ToPureTensor()],
        [v2.ToImage(), v2.ToDtype(torch.float16, scale=True), halves],
        [v2.ToImage(), v2.ToDtype(torch.float32)],
        [v1.PILToTensor(), torch.nn.Sequential(v1.CenterCrop(9), v1.ConvertImageDtype(torch.float32))],
        [v1.PILToTensor(), v1.ToPILImage(), v2.Grayscale(), v2.RGB(), v2.Identity()],
        [v1.Grayscale(), v1.ColorJitter(contrast=(0.5, 0.5)), v1.ToTensor(), halves],
        [v2.ToImage(), v2.Resize(None, max_size=50)],
    ):
        print(steps)
        assert_close(v1.Compose(steps), photos)


@pytest.mark.parametrize("options", [{}, {"crop_mode": "squash"}, {"crop_mode": "border"}, {"input_size": (3, 48, 64)}])
def test_timms_evaluation(options, photos):
    assert_close(create_transform(**{"input_size": 64, "interpolation": "bicubic", "std": (1, 1, 1)} | options), photos)


@pytest.mark.parametrize("first", [[], [v1.PILToTensor()], [v1.ToTensor()]], ids=["PIL", "uint8", "float"])
def test_the_transforms_of_pretrained_weights(first, photos):
    for weights in ("ResNet50_Weights.IMAGENET1K_V2", "EfficientNet_B0_Weights.IMAGENET1K_V1"):
        preset = get_weight(weights).transforms(crop_size=45, resize_size=52)
        assert_close(v1.Compose([*first, preset]), photos, levels=1 / min(STD))


@pytest.mark.parametrize("name", sorted(auto_augment.NAME_TO_OP.keys() - {"GaussianBlurRand"}))
def test_each_of_timms_operations(name, photos):
    """Its sign is random, so a result must be one of the two that timm gives."""
    for resample in (Image.BILINEAR, Image.BICUBIC):
        settings = {"translate_const": 31, "img_mean": (124, 116, 104), "interpolation": resample}
        policy = auto_augment.RandAugment([auto_augment.AugmentOp(name, 1, 7, settings)], 1)
        possible, got = np.array(theirs(policy, photos[:1] * 24), float), np.array(ours(policy, photos[:1] * 24))
        distances = abs(got[:, None] - possible).mean(axis=(2, 3, 4))
        assert max(distances.min(axis=0).max(), distances.min(axis=1).max()) <= (1 if "Blur" in name else 0.05)


def features(images):
    """Of each image: each channel's mean and spread, the means of its halves, and its roughness."""
    images = np.array(images, float)
    images = images if images.shape[1] == 3 else images.transpose(0, 3, 1, 2)
    half, rough = images.shape[2] // 2, abs(np.diff(images)).mean(axis=(1, 2, 3))
    halves = [images[:, :, :half].mean(axis=(1, 2, 3)), images[..., :half].mean(axis=(1, 2, 3))]
    return np.column_stack([images.mean(axis=(2, 3)), images.std(axis=(2, 3)), *halves, rough])


def assert_alike(transform, image, count=1500):
    """By the distance between the distribution functions, which leave each other half a level of play."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    with warnings.catch_warnings(action="error"):
        got = ours(transform, [image] * count)
    play = 0.5 if got[0].dtype == np.uint8 else 0.5 / 255 / min(STD)
    first, second = np.sort(features(got), axis=0), np.sort(features(theirs(transform, [image] * count)), axis=0)
    for one, other in [*zip(first.T, second.T, strict=True), *zip(second.T, first.T, strict=True)]:
        ahead = np.searchsorted(one, one, "right") - np.searchsorted(other, one + play, "right")
        assert ahead.max() / count < 2.5 * np.sqrt(2 / count)  # chance exceeds that once in 270,000 times


def random_steps(T):
    tensor = [T.ToTensor(), T.Normalize(MEAN, STD)]
    return {
        "crop": [T.RandomResizedCrop(24), T.RandomHorizontalFlip(0.3), T.RandomVerticalFlip()],
        "padded": [T.RandomCrop(32, padding=(1, 9, 20, 3), fill=200)],
        "mirrored": [T.RandomCrop(32, padding=12, padding_mode="reflect")],
        "order": [T.RandomOrder([T.RandomSolarize(128, 1), T.ColorJitter((0.5, 0.5)), T.RandomInvert(1)])],
        "widened": [T.RandomCrop(56, pad_if_needed=True)],
        "jitter": [T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), T.RandomGrayscale(0.2)],
        "blur": [T.RandomApply([T.GaussianBlur(9)], 0.7), T.RandomSolarize(128, 0.2)],
        "affine": [T.RandomAffine(20, (0.3, 0.1), (0.7, 1.2), 10)],
        "erasing": [*tensor, T.RandomErasing(0.7, value=(3, -2, 1))],
        "noise": [*tensor, T.RandomErasing(0.9, ratio=(0.1, 1), value="random")],
        "rand": [T.RandAugment(magnitude=15)],
        "trivial": [T.TrivialAugmentWide(interpolation=Mode.BILINEAR)],
        "auto": [T.AutoAugment(T.AutoAugmentPolicy.CIFAR10, fill=128)],
    }


@both
@pytest.mark.parametrize("name", random_steps(v1))
def test_random_steps_match_in_distribution(T, name, photos):
    assert_alike(T.Compose(random_steps(T)[name]), photos[0][::3, ::3].copy())


@pytest.mark.parametrize(
    "options",
    [
        {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"},
        {"auto_augment": "rand-m7-n3-mstd101-p0.8-tweights", "interpolation": "random"},
        {"auto_augment": "v0", "re_prob": 0.9, "re_mode": "rand", "re_count": 3},
        {"color_jitter_prob": 0.8, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.5},
    ],
    ids=["deit", "weights", "v0", "jitter"],
)
def test_timms_training_matches_in_distribution(options, photos):
    assert_alike(create_transform(32, is_training=True, **options), photos[0][::2, ::2].copy())


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "rand-m4-n3-p0.9", "rand-m12-mmax12-t3aw", "rand-t3a"])
def test_policy_strings_match_in_distribution(policy, photos, monkeypatch):
    monkeypatch.setitem(globals(), "convert_transform", lambda _, images: fn.timm_augment(images, policy=policy))
    assert_alike(auto_augment.rand_augment_transform(policy), photos[0][::2, ::2].copy())


def test_the_usual_recipe_takes_four_stages(photos):
    steps = [v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    steps += [v1.RandomGrayscale(), v1.ToTensor(), v1.Normalize(MEAN, STD), random_erasing.RandomErasing(device="cpu")]
    stages = [line for line in pipeline(v1.Compose(steps), photos).explain().splitlines() if line.startswith("#")]
    assert len(stages) == 1 + 4 and "ColorJitter + RandomGrayscale" in stages[2]


class Named(v2.RandomResizedCrop):
    def __init__(self):
        super().__init__(20, (1, 1), (1, 1))


class Upside(v1.CenterCrop):
    def forward(self, image):
        return v1.functional.vflip(image)


def test_unknown_steps_run_as_python_on_their_own_types(photos):
    seen = []

    def note(value):
        seen.append(type(value).__name__)
        return value

    steps = [Named(), v1.Lambda(note), Upside(5), np.asarray, v2.ToImage(), note, v2.ToPureTensor()]
    steps += [v1.Pad(-1), v1.RandomApply([v1.Lambda(note)], 1), v1.CenterCrop(14)]
    with pytest.warns(UserWarning) as caught:
        pipe = pipeline(v1.Compose(steps), photos)
    (batch,), (warning,) = pipe.run(), caught
    assert set(seen) == {"Image", "Tensor"}
    assert all(abs(batch.at(n) - x.astype(int)).mean() < 1 for n, x in enumerate(theirs(v1.Compose(steps), photos)))
    for name in ("Lambda", "Upside (it overrides forward)", "note", "negative padding", "it holds Lambda"):
        assert name in str(warning.message) and name in pipe.explain()
    assert "Named" not in str(warning.message)


def test_a_python_step_may_give_several_images(photos):
    stacked = v1.Compose([v1.ToTensor(), v1.FiveCrop(9), torch.stack, v1.Normalize(MEAN, STD)])
    with pytest.warns(UserWarning, match="FiveCrop, stack, Normalize"):
        np.testing.assert_allclose(ours(stacked, photos), theirs(stacked, photos), atol=1e-5)
    with pytest.warns(UserWarning, match="FiveCrop"):
        corners = pipeline(v1.FiveCrop(9), photos).run()
    assert len(corners) == 5 and np.array_equal(corners[3][1], photos[1][-9:, -9:])


def test_a_python_step_must_keep_to_the_kind_of_image_that_the_next_were_converted_for(photos):
    steps = [lambda image: image.convert("HSV") if image.width == 120 else image, v1.Grayscale()]
    with pytest.warns(UserWarning, match="lambda"), pytest.raises(SampleError, match=r"mode=HSV.*convert=False"):
        ours(v1.Compose(steps), photos)


def test_a_chw_node_stands_for_a_tensor(photos):
    tensors, step = [v1.ToTensor()(photo.copy()) for photo in photos], v1.Compose([v1.Resize(30), v1.RandomInvert(1)])
    for own, tensor in zip(ours(step, [tensor.numpy() for tensor in tensors], "CHW"), tensors, strict=True):
        assert abs(own - step(tensor).numpy()).mean() < 1 / 255


def test_mistakes_name_the_transform(photos):
    with pytest.raises(GraphError, match=r"Normalize.*Put ToTensor"):
        pipeline(v1.Normalize(MEAN, STD), photos)
    with pytest.raises(GraphError, match="use Compose"):
        pipeline([v1.ToTensor()], photos)
    with pytest.raises(SampleError, match=r"(?s)RandomCrop.*larger than the image"):
        ours(v1.RandomCrop(90), photos)
