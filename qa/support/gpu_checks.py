"""Tests that hold for any GPU. The emulated and the real suite both import them, and supply the `gpu` fixture."""

import io
import re
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeflow import DeviceError, GraphError, Loader, SampleError, SampleWarning, fn, pipeline_def, types
from pipeflow.graph.registry import entries
from qa.support.boxes import numbered, random_boxes
from qa.support.conformance import assert_same, make_folder, one_epoch, picture, run_example, run_on

GPU_EXAMPLES = [example for entry in entries.values() if "gpu" in entry.backends for example in entry.examples]
# These only move or convert values, so nothing excuses a difference.
EXACT = {"cast", "crop", "flip", "one_hot", "random.coin_flip", "random.normal", "random.uniform"}
EXACT |= {"decoders.image", "decoders.image_crop", "decoders.image_random_crop", "decoders.image_slice"}
EXACT |= {"cast_like", "cat", "center_crop", "copy", "element_extract", "erase", "expand_dims", "grid_mask", "pad"}
EXACT |= {"lookup_table", "median_blur", "paste", "permute_batch", "posterize", "random_crop", "reinterpret", "reshape"}
EXACT |= {"sequence_rearrange", "slice", "solarize", "squeeze", "stack", "transpose"}
CHAINS = [
    "fn.crop_mirror_normalize(fn.resize(images, size=(9, 35)), mirror=fn.random.coin_flip(), mean=120, std=60)",
    "fn.crop_mirror_normalize(fn.random_resized_crop(images, size=33), std=64, dtype=types.FLOAT16)",
    "fn.crop(fn.resize(fn.flip(images, vertical=1), size=(40, 7), interp_type=types.INTERP_CUBIC), crop=(30, 5))",
    "fn.resize(fn.crop_mirror_normalize(images, pad_output=True), size=(13, 5), interp_type=types.INTERP_LANCZOS3)",
    "fn.resize(fn.decoders.image(encoded, output_type=types.GRAY).gpu() if device == 'gpu' else "
    "fn.decoders.image(encoded, output_type=types.GRAY), size=(6, 50))",
    "fn.resize(fn.cast(images, dtype=types.FLOAT16), size=(5, 6), dtype=types.FLOAT)",
    "fn.flip(fn.cast(images, dtype=types.INT64))",
    "fn.cast(fn.crop_mirror_normalize(images, mean=128, std=0.4), dtype=types.INT8)",
    "fn.cast(fn.random.normal(images, stddev=1e10), dtype=types.INT32)",
    "fn.flip(fn.resize(images, size=8).cpu())",
]
VIEWS = [
    f"(lambda images: {views})(fn.decoders.image(encoded, device=device))"
    for views in (
        "[fn.random_resized_crop(images, size=size, random_area=(0.05, 0.4)) for size in (9, 5, 5)]",
        "(fn.flip(images), fn.crop(images, crop=30, out_of_bounds_policy='pad'), fn.resize(images, size=7) + 1)",
        "(small := fn.resize(images, size=7), fn.resize(images, size=small.shape()[:2] * 2))",
        "(fn.flip(images), fn.cond(fn.random.coin_flip(), lambda: fn.resize(images, size=3), lambda: fn.flip(images)))",
    )
]
CHAINS += VIEWS
# nvJPEG on the workers, with its Huffman stage on the GPU, on the engines, beside libjpeg and not at all; and our own.
DECODERS = {
    "workers": {"jpeg_backend": "nvjpeg"},
    "huffman": {"hybrid_huffman_threshold": 0},
    "hardware": {"hw_decoder_load": 1},
    "mixture": {"hw_decoder_load": 0.5, "hybrid_huffman_threshold": 12_800},
    "default": {},
    "cuda": {"jpeg_backend": "cuda"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("images"))


def encode(pixels, kind="JPEG", mode=None, orientation=None, **options):
    image, exif, encoded = Image.fromarray(pixels), Image.Exif(), io.BytesIO()
    if orientation:
        exif[0x0112] = orientation
    image.convert(mode or image.mode).save(encoded, kind, exif=exif, **options)
    return encoded.getvalue()


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    """Every kind of JPEG that takes another route, and a PNG."""
    kinds = {f"subsampling{n}": {"subsampling": n} for n in range(3)}
    kinds |= {f"orientation{n}": {"orientation": n} for n in range(2, 9)}
    kinds |= {"progressive": {"progressive": True}, "grey": {"mode": "L"}, "cmyk": {"mode": "CMYK"}}
    kinds |= {"rgb": {"keep_rgb": True}, "restarts": {"restart_marker_rows": 1}, "png": {"kind": "PNG"}}
    root = tmp_path_factory.mktemp("jpegs")
    for n, (name, options) in enumerate(kinds.items()):
        (root / name).write_bytes(encode(picture(97 + 5 * n, 130 - 3 * n, seed=n, noise=5), quality=92, **options))
    (root / "tiny").write_bytes(encode(picture(5, 3, noise=0), subsampling=0))
    return sorted(root.iterdir())


def assert_decoded_alike(actual, expected, names):
    """nvJPEG rounds differently from libjpeg in the inverse transform, the upsampling and the colour conversion."""
    for ours, theirs, name in zip(actual, expected, names, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        error = abs(ours.astype(float) - theirs)
        assert error.mean() <= 1 and error.max() <= 6, f"{name}: mean {error.mean():.2f}, largest {error.max()}"


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("example", GPU_EXAMPLES + CHAINS)
def test_the_gpu_agrees_with_the_cpu(gpu, folder, example, optimize):
    if "{data}" in example:
        pytest.importorskip("av", reason="the formats extra is not installed")
    outputs = (run_example(example, folder, device, optimize=optimize) for device in ("gpu", "cpu"))
    for ours, theirs in zip(*outputs, strict=True):
        if example.startswith("fn.decoders") and theirs[0].dtype == np.uint8:
            assert [sample.shape for sample in ours] == [sample.shape for sample in theirs]
            assert (
                np.mean(np.concatenate([abs(a.astype(int) - b).ravel() for a, b in zip(ours, theirs, strict=True)])) < 1
            )
        elif set(re.findall(r"fn\.([\w.]+)\(", example)) <= EXACT or theirs[0].dtype.kind == "b":
            assert_same(ours, theirs)
        elif theirs[0].dtype.kind == "f" and "resize" not in example and "normalize" not in example:
            largest = max(1, *(abs(sample).max(initial=0) for sample in theirs))
            assert_same(ours, theirs, tolerance=largest * (1e-3 if theirs[0].dtype == np.float16 else 1e-4))
        else:  # fused multiply-add may tip the rounding to one uint8 level, which normalising scales down
            assert_same(ours, theirs, tolerance=1 / 55 if "std=6" in example else 1)
            differing = sum((abs(a.astype(float) - b) > 0.01).sum() for a, b in zip(ours, theirs, strict=True))
            assert differing <= 0.02 * sum(sample.size for sample in ours)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("output_type", [types.RGB, types.BGR, types.GRAY])
def test_whole_images_agree_with_pillow(gpu, jpegs, decoder, output_type):
    @pipeline_def(batch_size=6, num_threads=3, seed=0)
    def decode():
        return (
            fn.decoders.image(
                fn.readers.file(files=jpegs)[0], device="mixed", output_type=output_type, **DECODERS[decoder]
            ),
        )

    mode = "L" if output_type == types.GRAY else "RGB"
    expected = [np.atleast_3d(ImageOps.exif_transpose(Image.open(path)).convert(mode)) for path in jpegs]
    expected = [image[..., ::-1] for image in expected] if output_type == types.BGR else expected
    assert_decoded_alike(one_epoch(decode())[0], expected, jpegs)


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_decoded_region_is_that_part_of_the_whole_image(gpu, jpegs, decoder):
    @pipeline_def(batch_size=8, num_threads=3, seed=0)
    def decode():
        encoded = fn.readers.file(files=jpegs * 4)[0]
        return (fn.decoders.image_random_crop(encoded, random_area=(0.002, 1), device="mixed", **DECODERS[decoder]),)

    assert_same(one_epoch(decode())[0], one_epoch(decode(optimize=False, batch_size=5, num_threads=1))[0], tolerance=1)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_bad_files_are_handled_as_on_the_cpu(gpu, jpegs, tmp_path, on_error, decoder):
    good, png = jpegs[-2].read_bytes(), encode(picture(40, 40), "PNG")
    table = good.index(b"\xff\xc4") + 5
    bad = {"half": good[: len(good) // 2], "empty": b"", "html": b"<html>", "png": png[: len(png) // 2]}
    bad["table"] = good[:table] + b"\x09" + good[table + 1 :]  # more codes of one bit than there can be
    for name, data in bad.items():
        (tmp_path / name).write_bytes(data)
    files = [path for pair in zip(jpegs[-6:-1], (tmp_path / name for name in bad), strict=True) for path in pair]

    @pipeline_def(batch_size=4, num_threads=2, seed=0, on_error=on_error)
    def decode(device):
        encoded, labels = fn.readers.file(files=files)
        return fn.resize(fn.decoders.image(encoded, device=device, **DECODERS[decoder]), size=32), labels

    def epoch(device):
        images, labels, raised = [], [], []
        with Loader(decode(device)) as loader:
            batches = iter(loader)
            while len(labels) < len(loader):
                try:
                    batch = next(batches)
                    images += list(batch[0])
                    labels.append(batch[1].tolist())
                except SampleError as error:
                    raised.append(error)
            return images, labels, [error.source for error in raised + loader.pipe.failures]

    with pytest.warns(SampleWarning) if on_error != "raise" else np.errstate():
        (images, labels, failed), (expected, expected_labels, _) = epoch("mixed"), epoch("cpu")
    assert failed == [str(tmp_path / name) for name in bad]
    assert labels == expected_labels
    assert_decoded_alike(images, expected, range(len(images)))


def encoded_boxes(images, boxes, labels):
    return fn.box_encoder(
        fn.bb_flip(boxes, ltrb=True), labels, anchors=np.tile(random_boxes(150), (2, 1)), criteria=0.3
    )


def moved(images, boxes, labels):
    return list(fn.warp_together(images, boxes=boxes, labels=labels, translate=(0.5, 0)).values())


@pytest.mark.parametrize("counts", [(0,), (3, 0, 40)])
@pytest.mark.parametrize("graph", [encoded_boxes, moved, fn.mixup, fn.cutmix, partial(fn.mosaic, size=(20, 45))])
def test_planar_images_with_many_boxes_or_none(gpu, graph, counts):
    images, boxes = [picture(9, 40, seed=n).transpose(2, 0, 1) for n in counts], list(map(random_boxes, counts))
    results = (run_on(graph, images, boxes, numbered(boxes), layout=["CHW", "", ""], device=d) for d in ("gpu", "cpu"))
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs, 1 if theirs[0].dtype == np.uint8 else 1e-6)


def test_a_nan_reaches_only_the_pixels_that_use_it(gpu):
    image = np.ones((16, 16, 3), np.float32)
    image[6, 9] = np.nan

    @pipeline_def(batch_size=1)
    def enlarge():
        return fn.resize(types.Constant(image, layout="HWC").gpu(), size=32, interp_type=types.INTERP_NN)

    np.testing.assert_array_equal(enlarge().run()[0].as_cpu().at(0), image.repeat(2, axis=0).repeat(2, axis=1))


def test_auto_takes_the_gpu_and_explain_says_so(gpu, folder):
    @pipeline_def(batch_size=2)
    def decode():
        return fn.resize(fn.decoders.image(fn.readers.file(file_root=folder)[0], device="auto"), size=8)

    pipe = decode()
    (batch,) = pipe.run()
    assert batch.as_tensor().__dlpack_device__() == (2, pipe.device_id)
    assert "gpu  decoders.image + resize" in pipe.explain() and "CUDA decoder" in pipe.explain()
    with pytest.raises(TypeError, match="as_cpu"):
        batch.as_array()
    pipe.close()
    assert batch.as_cpu().as_array().shape == (2, 8, 8, 3)


@pytest.mark.parametrize(
    ("example", "advice"),
    [
        ("fn.peek_image_shape(encoded.gpu())", r"no GPU form.*\.cpu\(\)"),
        ("fn.decoders.image(encoded.gpu())", "mixed"),
        ("fn.flip(images, device='cpu')", r"\.cpu\(\)"),
        ("fn.flip(images, horizontal=labels)", r"horizontal is on the GPU.*\.cpu\(\)"),
        ("fn.readers.file(file_root=root, device='gpu')", "no GPU form"),
    ],
)
def test_misplaced_data_is_an_error_while_tracing(gpu, folder, example, advice):
    with pytest.raises(GraphError, match=advice):
        run_example(example, folder, "gpu")


def test_a_cpu_only_pipeline_refuses_the_gpu(gpu, folder):
    with pytest.raises(DeviceError, match="auto"):
        run_example("images", folder, "gpu", device_id=types.CPU_ONLY_DEVICE_ID)
