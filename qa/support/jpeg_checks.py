"""What the CUDA JPEG decoder must do on any GPU. The emulated and the real suite both import these tests."""

import numpy as np
import pytest

from pipeflow import GraphError, fn, pipeline_def, recipes, types
from pipeflow_operators.codecs.jpeg.cuda import jobs
from qa.support.conformance import assert_same, one_epoch, picture
from qa.support.gpu_checks import encode
from qa.support.jpeg import decode_each, pillow_pixels

SIDES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 100, 177]


def random_jpeg(rng):
    """Any size, quality, subsampling, tables, restart interval and orientation."""
    pixels = picture(*rng.choice(SIDES, 2), seed=rng.integers(100), noise=rng.choice([0, 5, 40, 200]))
    options = {"quality": int(rng.choice([1, 20, 60, 75, 90, 97, 100])), "optimize": bool(rng.integers(2))}
    options |= {"restart_marker_blocks": int(rng.choice([0, 0, 1, 2, 7, 50]))}
    kind = [{"mode": "L"}, {"mode": "L", "subsampling": 2}, *({"subsampling": n} for n in (0, 1, 2))][rng.integers(5)]
    return encode(pixels, orientation=int(rng.choice([0, 0, *range(1, 9)])), **kind, **options)


def assert_exact(files, crop_seed=None, on_host=False, output_type=types.RGB):
    for n, (file, ours) in enumerate(zip(files, decode_each(files, crop_seed, output_type=output_type), strict=True)):
        (top, left), expected = ours.start, pillow_pixels(file, output_type)
        expected = expected if crop_seed is None else expected[top:, left:][: len(ours.pixels), : ours.pixels.shape[1]]
        np.testing.assert_array_equal(ours.pixels, expected, f"file {n}", strict=True)
        assert on_host is None or ours.on_host == on_host, f"file {n}"


@pytest.mark.parametrize("output_type", [types.RGB, types.BGR, types.GRAY])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))])
def test_any_baseline_file_gives_pillows_pixels(gpu, seed, output_type):
    rng = np.random.default_rng([seed, output_type])
    files = [random_jpeg(rng) for _ in range(40)]
    for crop_seed in (None, seed, seed + 100):
        # A small image in black-and-white noise at quality 100 can be slow to synchronise.
        assert_exact(files, crop_seed, None, output_type)
    assert sum(result.on_host for result in decode_each(files, output_type=output_type)) <= 1


def test_the_subsamplings_of_other_encoders(gpu):
    av, cv2 = pytest.importorskip("av"), pytest.importorskip("cv2")
    files = []
    for n, shape in enumerate([(1, 1), (2, 3), (3, 4), (5, 5), (17, 33), (64, 48), (91, 125)]):
        pixels = picture(*shape, seed=n)
        settings = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440]
        files.append(cv2.imencode(".jpg", pixels, [*settings, cv2.IMWRITE_JPEG_RST_INTERVAL, n % 3])[1].tobytes())
        for layout in ("yuvj444p", "yuvj422p"):  # FFmpeg gives every component two rows of blocks
            encoder = av.CodecContext.create("mjpeg", "w")
            (encoder.height, encoder.width), encoder.pix_fmt, encoder.time_base = shape, layout, 1
            files.append(bytes(encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format=layout))[0]))
    for crop_seed in (None, 0, 1, 2):
        assert_exact(files, crop_seed)


def test_files_whose_components_share_their_tables(gpu):
    restarts = [{}, {"restart_marker_blocks": 40}, {"optimize": True}]
    files = [encode(picture(200, 300, noise=10), keep_rgb=True, quality=70, **options) for options in restarts]
    assert_exact(files)
    assert_exact(files, crop_seed=1)


def test_what_the_format_allows_around_the_data(gpu):
    plain, restarts = (encode(picture(60, 80), restart_marker_rows=rows) for rows in (0, 1))
    wide_tables = encode(picture(60, 80, noise=0), qtables=[[300] * 64, [2] * 63 + [1000]])
    second_image, padded = plain + encode(picture(90, 20)), restarts.replace(b"\xff\xd1", b"\xff\xff\xff\xd1")
    assert_exact([wide_tables, second_image, padded, plain[:-2] + b"spare bytes\xff\xd9", plain + bytes(3000)])


def test_other_files_go_to_the_host_in_the_same_batch(gpu):
    pixels = picture(50, 70)
    others = [encode(pixels, progressive=True), encode(pixels, mode="CMYK"), encode(pixels, "PNG")]
    files = [file for other in others for file in (encode(pixels), other)]
    assert_exact(files, on_host=None)
    assert [result.on_host for result in decode_each(files)] == [False, True] * 3


def test_an_image_that_never_synchronises_goes_to_the_host(gpu, tmp_path):
    flat = np.full((3200, 3200, 3), 255, np.uint8)
    flat[:16, :40] = picture(16, 40)
    (tmp_path / "flat.jpg").write_bytes(encode(flat, subsampling=0, optimize=True))
    (tmp_path / "plain.jpg").write_bytes(encode(picture(50, 70)))

    @pipeline_def(batch_size=2, prefetch_queue_depth=0)
    def corners(device):
        encoded = fn.readers.file(files=sorted(tmp_path.iterdir()))[0]
        return (
            fn.decoders.image_crop(encoded, crop=40, crop_pos_x=0, crop_pos_y=0, device=device, jpeg_backend="cuda"),
        )

    pipe = corners("mixed")
    tallies = pipe.profile(seconds=0).tallies
    assert set(tallies) == {"images decoded on the GPU", "images decoded on the host, as slow to synchronise"}
    assert len(set(tallies.values())) == 1
    assert_same(one_epoch(pipe)[0], one_epoch(corners("cpu"))[0])


def damaged(rng, file):
    data, scan = bytearray(file), file.index(b"\xff\xda")
    for _ in range(rng.choice([1, 1, 2, 10])):
        at = int(rng.integers(2, scan + 14) if rng.random() < 0.35 else rng.integers(scan, len(file)))
        patches = [
            rng.bytes(1),
            rng.bytes(1),
            rng.bytes(20),
            b"\xff",
            bytes(300),
            b"\xff\0" * 40,
            b"\xff\xd3" * 300,
            b"",
        ]
        data[at : at + rng.choice([0, 1, 1, 1, 50])] = patches[rng.integers(len(patches))]
    return bytes(data)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 40))])
def test_damaged_files_give_the_hosts_pixels_or_its_error(gpu, seed):
    rng = np.random.default_rng(seed)
    files = [damaged(rng, random_jpeg(rng)) for _ in range(150)]
    crop_seed, limit = seed if seed % 2 else None, {"max_pixels": 1_000_000}
    ours, theirs = (decode_each(files, crop_seed, device, **limit) for device in ("mixed", "cpu"))
    for n, (result, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert result.error == expected.error, f"file {n}"
        np.testing.assert_array_equal(result.pixels, expected.pixels, f"file {n}")
    routes = {"refused" if result.error else result.on_host for result in ours}
    assert routes == {"refused", True, False}


def test_a_batch_beyond_the_memory_limit_is_decoded_in_parts(gpu, monkeypatch):
    jobs.complete.load()  # with the real limit, so that only the grouping sees the small one
    monkeypatch.setattr(jobs, "MOST_MEMORY", 200_000)
    # The last is over the limit by itself, as the self-test's images are when a real card runs that.
    assert_exact([*(encode(picture(100, 120, seed=n)) for n in range(6)), encode(picture(200, 240))])


def test_the_route_does_not_change_a_training_run(gpu, tmp_path):
    rng = np.random.default_rng(5)
    for n in range(12):
        (tmp_path / f"{n}.jpg").write_bytes(random_jpeg(rng))

    @pipeline_def(batch_size=5, seed=3)
    def training(backend):
        encoded = fn.readers.file(files=sorted(tmp_path.iterdir()), random_shuffle=True)[0]
        images = fn.resize(fn.decoders.image_random_crop(encoded, device="mixed", jpeg_backend=backend), size=24)
        return (fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=recipes.IMAGENET_MEAN, std=60),)

    assert_same(one_epoch(training("cuda"))[0], one_epoch(training("libjpeg"))[0])


def test_real_files(gpu, data):
    files = [path.read_bytes() for path in sorted((data / "imagenet").glob("*/*"))[::25]]
    assert_exact(files, crop_seed=0)


@pytest.mark.parametrize("option", [{"use_fast_idct": True}, {"cache_size": 1}, {"reduced_scale": True}])
def test_options_that_only_libjpeg_has_are_refused(gpu, option):
    with pytest.raises(GraphError, match=next(iter(option))):
        decode_each([], **option)
