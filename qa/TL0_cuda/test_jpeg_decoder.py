"""The CUDA JPEG decoder's bodies, with bounds checks on, and the choice between it and the host."""

import itertools

import numpy as np
import pytest

from pipeflow import DeviceError, fn, pipeline_def
from pipeflow_operators.codecs.jpeg.cuda import batch, entropy, pixels
from pipeflow_operators.codecs.jpeg.cuda.trial import Trial
from qa.support.conformance import picture
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating
from qa.support.emulator.runners import run_body, run_ir
from qa.support.gpu_checks import encode
from qa.support.jpeg import decode_each
from qa.support.jpeg_checks import *  # noqa: F403
from qa.support.jpeg_checks import assert_exact

SMALL = encode(picture(40, 56), quality=95)


def test_the_compiled_ir_gives_pillows_pixels():
    files = [
        SMALL,
        encode(picture(33, 20), subsampling=1, restart_marker_blocks=2),
        encode(picture(50, 40), keep_rgb=True),
    ]
    with emulating(EmulatedDevice(run_ir)):
        assert_exact(files, crop_seed=0)


def test_the_walk_alone_makes_the_result_exact():
    def without_repairs(kernel, grid, parameters):
        if kernel is not entropy.synchronise or next(rounds) == 0:
            run_body(kernel, grid, parameters)

    rounds = itertools.count()
    with emulating(EmulatedDevice(without_repairs)):
        assert_exact([encode(picture(64, 96), quality=90)])
    assert next(rounds) == entropy.ROUNDS


def test_what_lies_after_the_stream_changes_nothing(gpu, monkeypatch):
    # The decoder looks ahead into memory that it has not written, and the usual poison reads as a scan's padding.
    monkeypatch.setattr("qa.support.emulator.device.POISON", 0)
    assert_exact([encode(picture(9, 20, seed=n), optimize=True, restart_marker_blocks=n % 2) for n in range(8)])


def test_any_batch_takes_the_same_launches_and_two_uploads(gpu):
    rng = np.random.default_rng(0)
    for count in (1, 30):
        del gpu.launches[:], gpu.uploads[:]
        decode_each([encode(picture(*rng.integers(1, 200, 2)), optimize=True) for _ in range(count)])
        assert sum(kernel in batch.KERNELS for kernel in gpu.launches) == len(batch.KERNELS) - 1 + entropy.ROUNDS
        assert len(gpu.uploads) == 3  # the third is for the stage that follows


@pipeline_def(batch_size=2, num_threads=4, prefetch_queue_depth=0)
def decoding(file=SMALL, **options):
    encoded = fn.readers.dataset([file])
    return fn.decoders.image_crop(encoded, crop=8, device="mixed", **options)


@pytest.mark.parametrize(
    ("verdict", "options", "route", "reason"),
    [
        (Trial(None, 9000, 1000), {}, "on the GPU", "because its self-test ran at 9,000 images/s, against 2,000"),
        (Trial(None, 1500, 1000), {}, "on the host", "and no others, because its self-test ran at 1,500 images/s"),
        (Trial("its pixels differ"), {}, "on the host", "is not used: its pixels differ"),
        (Trial(None, 9000, 1000), {"use_fast_idct": True}, "on the host", "is not used: use_fast_idct"),
        (Trial(None, 1, 1000), {"jpeg_backend": "cuda"}, "on the GPU", "as jpeg_backend asks"),
        (Trial(None, 9000, 1000), {"hybrid_huffman_threshold": 0}, "by nvJPEG", "over 0 pixels: nvJPEG"),
    ],
)
def test_the_route_follows_the_self_test_and_is_explained(verdict, options, route, reason):
    with emulating(EmulatedDevice(), verdict):
        pipe = decoding(**options)
        assert list(pipe.profile(seconds=0).tallies) == [f"images decoded {route}"]
        assert reason in pipe.explain()
        pipe.close()


def test_timing_never_sends_a_large_image_to_nvjpeg(gpu):
    pipe = decoding(encode(picture(1001, 1000, noise=3), quality=30))
    assert list(pipe.profile(seconds=0).tallies) == ["images decoded on the GPU"]
    pipe.close()


def test_the_self_test_passes_and_notices_a_wrong_kernel(caplog):
    with emulating(EmulatedDevice(), verdict=None):
        assert "its self-test ran at" in decoding().explain()

    def without_rows(kernel, grid, parameters):
        if kernel is not pixels.transform_rows:
            run_body(kernel, grid, parameters)

    with emulating(EmulatedDevice(without_rows), verdict=None), pytest.raises(DeviceError, match="pixels differ"):
        decoding(jpeg_backend="cuda").build()
    assert "pixels differ" in caplog.text
