"""Damage is reported, the frames that pass are the intact file's, and those away from the damage do pass."""

import functools
import io
import warnings

import av
import numpy as np
import pytest

from pipeflow import Loader, fn, pipeline_def
from qa.support.datasets.media import moving_picture, write_video

NOISE = np.random.default_rng(0).integers(0, 24, (60, 48, 64, 3), np.uint8)
FRAMES = [moving_picture(n) + noise for n, noise in enumerate(NOISE)]
H264, FRONT = {"x264-params": "keyint=10:bframes=2:scenecut=0:qp=15"}, {"movflags": "faststart"}
HEVC = {"codec": "libx265", "x265-params": "keyint=10:open-gop=0:qp=15:log-level=none:pools=none:frame-threads=1"}
KINDS = {
    "h264.mp4": {**H264, "muxer": FRONT},
    "fragments.mp4": {**H264, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "h264.mkv": {**H264, "muxer": {"cluster_time_limit": "350"}},
    "h264.ts": H264,
    "h264.m2ts": H264,
    "h264.flv": H264,
    "hevc.mp4": {**HEVC, "muxer": FRONT},
    "av1.mp4": {"codec": "libsvtav1", "g": "10", "crf": "8", "svtav1-params": "lp=1", "muxer": FRONT},
    "vp9.webm": {"codec": "libvpx-vp9", "g": "10", "cpu-used": "8", "muxer": {"cluster_time_limit": "350"}},
    "mpeg4.avi": {"codec": "mpeg4", "g": "10", "qmax": "2"},
    "mpeg4.mp4": {"codec": "mpeg4", "g": "10", "qmax": "2", "muxer": FRONT},
    "mpeg2.mpeg": {"codec": "mpeg2video", "g": "10", "qmax": "2"},
    "mjpeg.mov": {"codec": "mjpeg", "pixels": "yuvj420p", "muxer": FRONT},
    "wmv2.wmv": {"codec": "wmv2", "g": "10", "qmax": "2"},
    "raw.h264": H264,
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")

    @functools.cache
    def make(name):
        with av.open(str(path := write_video(folder / name, FRAMES, **KINDS[name]))) as container:
            return path.read_bytes(), [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]

    return make


def read(path, data, batch_size=64):
    """The frames that pass, by number, and how many fail."""
    path.write_bytes(data)

    @pipeline_def(batch_size=batch_size, num_threads=1, on_error="skip", error_budget=1000)
    def frames():
        return fn.readers.video(filenames=path, sequence_length=1, enable_frame_num=True)

    with warnings.catch_warnings(action="ignore"), Loader(pipe := frames()) as loader:
        found = {number.item(): clip[0] for batch in loader for clip, number in zip(*batch, strict=True)}
    return found, len(pipe.failures)


def wrong(found, expected, name=""):
    if name.startswith("raw"):  # it has no times to tell how many frames were lost, so later numbers may shift
        return [n for n, frame in found.items() if not any(np.array_equal(frame, each) for each in expected)]
    return [n for n, frame in found.items() if not np.array_equal(frame, expected[n])]


@pytest.mark.parametrize("name", KINDS)
def test_a_tail_of_zeros_is_a_cut(made, tmp_path, name):
    data, expected = made(name)
    found, failures = read(tmp_path / name, data + bytes(1000))
    assert (len(found), failures, wrong(found, expected)) == (60, 0, [])
    for share in 0.55, 0.83:
        found, failures = read(tmp_path / name, data[: int(len(data) * share)].ljust(len(data), b"\0"))
        assert failures and set(found) >= set(range(10)) and not wrong(found, expected, name)


@pytest.mark.parametrize("name", KINDS)
def test_a_hole_costs_the_frames_near_it(made, tmp_path, name):
    data, expected = made(name)
    for share, size in (0.3, 512), (0.45, len(data) // 10):
        at = int(len(data) * share)
        found, failures = read(tmp_path / name, data[:at] + bytes(size) + data[at + size :])
        assert failures and not wrong(found, expected, name)
        if name != "fragments.mp4" or size == 512:  # FFmpeg finds no fragment after one that it has lost
            assert len(found) >= 30 and np.array_equal(found[max(found)], expected[59])


def test_frames_that_the_decoder_patches_up_fail(made, tmp_path):
    """Wrong bytes that are not zeros show only in decoding, and not always."""
    data, expected = made("h264.mp4")
    with av.open(io.BytesIO(data)) as container:
        at, size = [(packet.pos, packet.size) for packet in container.demux(video=0)][30]
    data = data[: at + 40] + np.random.default_rng(0).bytes(size - 40) + data[at + size :]
    with av.open(io.BytesIO(data)) as container:
        assert [n for n, frame in enumerate(container.decode(video=0)) if frame.is_corrupt] == [30]
    found, failures = read(tmp_path / "a.mp4", data)
    assert (failures, sorted(found), wrong(found, expected)) == (10, [*range(30), *range(40, 60)], [])


def test_frames_that_need_a_later_one_that_is_patched_up_fail(tmp_path):
    options = {"x264-params": "keyint=10:bframes=2:b-adapt=0:b-pyramid=0:scenecut=0:qp=15"}
    data = write_video(tmp_path / "intact.mp4", FRAMES[:20], **options).read_bytes()
    with av.open(io.BytesIO(data)) as container:
        at, size = [(packet.pos, packet.size) for packet in container.demux(video=0)][4]  # frames 4 and 5 refer to it
    data = data[: at + 40] + np.random.default_rng(0).bytes(size - 40) + data[at + size :]
    with av.open(io.BytesIO(data)) as container:
        assert [n for n, frame in enumerate(container.decode(video=0)) if frame.is_corrupt] == [6]
    found, _ = read(tmp_path / "a.mp4", data, batch_size=1)
    assert sorted(found) == [*range(4), *range(10, 20)]
