"""The cache of decoded images, and decoding at a reduced scale."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeflow import GraphError, Loader, SampleWarning, fn, pipeline_def, types
from pipeflow.graph.trace import emit
from pipeflow_operators.decoders.decode import DecodeImage
from qa.support.conformance import Given, assert_same, picture, run_on
from qa.support.imaging import exif


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{n}.{'jpg' if n % 4 else 'png'}" for n in range(40)]
    for n, path in enumerate(paths):
        Image.fromarray(picture(64, 96, seed=n)).save(path, exif=exif(n % 8 + 1))
    return paths


@pytest.fixture
def decoded(monkeypatch):
    """The epoch of each image that is decoded."""
    epochs, original = [], DecodeImage._decoded

    def counting(self, ctx, *arguments):
        epochs.extend(ctx.samples.epochs[arguments[-1]].tolist())
        return original(self, ctx, *arguments)

    monkeypatch.setattr(DecodeImage, "_decoded", counting)
    return epochs


@pipeline_def(batch_size=8, num_threads=2, seed=3)
def training(paths, **options):
    encoded, _ = fn.readers.file(files=paths, random_shuffle=True)
    return fn.resize(fn.decoders.image_random_crop(encoded, **options), size=12)


def epochs(pipe, count=3):
    with Loader(pipe) as loader:
        return [image for _ in range(count) for batch in loader for image in batch]


@pytest.mark.parametrize("options", [{}, {"reduced_scale": True}, {"dtype": types.FLOAT, "output_type": types.GRAY}])
@pytest.mark.parametrize("megabytes", [1e-5, 0.3, 50])
def test_a_cache_of_any_size_changes_nothing(files, megabytes, options):
    paths = files + files[:8]
    assert_same(epochs(training(paths, cache_size=megabytes, **options)), epochs(training(paths, **options)))


@pytest.mark.parametrize("share", [0.25, 0.5, 1])
def test_a_small_cache_helps_in_proportion_and_keeps_its_budget(files, decoded, share):
    budget = share * len(files) * (64 * 96 * 3 + 256)
    epochs(training(files, cache_size=budget / 2**20), 4)
    assert [decoded.count(epoch) for epoch in (2, 3)] == [len(files) * (1 - share)] * 2


def test_a_changed_file_is_decoded_anew(files):
    with Loader(training(files[1:2], cache_size=9, prefetch_queue_depth=0)) as loader:
        assert next(iter(loader)).std() > 5
        Image.new("RGB", (96, 64), "white").save(files[1])
        assert next(iter(loader)).min() == 255


def test_files_that_differ_in_one_bit_are_told_apart():
    encoded = io.BytesIO()
    Image.new("L", (44, 3)).save(encoded, "PPM")
    variants = np.tile(np.frombuffer(encoded.getvalue(), np.uint8), (132 * 8, 1))
    variants[:, -132:] = np.packbits(np.eye(132 * 8, dtype=bool), axis=1)

    @pipeline_def(batch_size=44, prefetch_queue_depth=1)
    def decode():
        source = emit(Given("", lambda n: variants[n % len(variants)]))
        return fn.decoders.image(source, output_type=types.GRAY, cache_size=9)

    pipe = decode()
    images = np.concatenate([pipe.run()[0].as_array() for _ in range(48)])
    np.testing.assert_array_equal(images.reshape(-1, 132), np.tile(variants[:, -132:], (2, 1)))


def test_a_bad_file_is_never_served_from_the_cache(files):
    files[0].write_bytes(files[0].read_bytes()[:-2000])
    with pytest.warns(SampleWarning) as warned:
        images = epochs(training(files, cache_size=9, on_error="skip"))
    assert sum(warning.category is SampleWarning for warning in warned) == 3
    with pytest.warns(SampleWarning):
        assert_same(images, epochs(training(files, on_error="skip")))


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 2}, {"progressive": True}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("factor", [2, 4, 8])
def test_a_reduced_window_equals_pillows_draft(factor, mode, options):
    encoded = io.BytesIO()
    Image.fromarray(picture(400, 560)).convert(mode).save(encoded, "JPEG", quality=95, exif=exif(6), **options)
    draft = Image.open(encoded)
    draft.draft(mode, (560 // factor, 400 // factor))
    expected = np.array(ImageOps.exif_transpose(draft).convert("RGB"))[-320 // factor :, 40 // factor : -40 // factor]

    def graph(data):
        return fn.resize(fn.decoders.image_crop(data, crop=320, crop_pos_y=1, reduced_scale=True), size=320 // factor)

    assert_same(run_on(graph, [np.frombuffer(encoded.getvalue(), np.uint8)]), [expected])


def test_reduced_photographs_stay_close(data):
    paths = sorted((data / "imagenet").glob("*/*"))[:16]
    exact, reduced = (np.array(epochs(training(paths, reduced_scale=flag), 1), float) for flag in (False, True))
    assert 0 < abs(exact - reduced).mean() < 1.5


def test_nvjpeg_is_refused(files):
    with pytest.raises(GraphError, match="libjpeg"):
        training(files, cache_size=1, jpeg_backend="nvjpeg")
