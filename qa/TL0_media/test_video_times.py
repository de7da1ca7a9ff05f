"""Frames by time and by path, upright frames, and the pixels that a stage asks for."""

import functools
import os
from fractions import Fraction
from pathlib import Path

import av
import fsspec
import numpy as np
import pytest

from pipeflow import GraphError, SampleError, SampleWarning, fn
from pipeflow.families.image import copying
from pipeflow_operators.codecs.video import clips, direct, ffmpeg_abi, videos
from qa.support.conformance import assert_same
from qa.support.datasets.media import moving_picture, write_video

TICKS = [3, 4, 5, 9, 10, 20, 21, 23, 25, 27]  # twenty-fifths of a second


def sequential(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def grey(count):
    return [np.full((16, 16, 3), 20 * n + 20, np.uint8) for n in range(count)]


def shown(clip):
    return (np.rint(clip[:, 0, 0, 0] / 20) - 1).astype(int).tolist()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("times")
    write_video(root / "regular.mp4", grey(10), crf="1", g="4")
    write_video(root / "irregular.mkv", grey(10), ticks=TICKS, crf="1", g="4")
    return root


@pytest.fixture
def by_path(epoch):
    def run(*paths, then=lambda clip: clip, settings=None, **options):
        def graph():
            names = fn.readers.dataset([np.frombuffer(os.fsencode(path), np.uint8) for path in paths])
            return then(fn.decoders.video(path=names, **options))

        return [clip for (clip,) in epoch(graph, **settings or {})]

    return run


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("regular.mp4", {"timestamps": [0.36, 0, 0.0399, 0.04, 0.2, 0.2, 0.399]}, [9, 0, 0, 1, 5, 5, 9]),
        ("regular.mp4", {"timestamps": np.float32(np.arange(10) / 25)}, range(10)),
        ("regular.mp4", {"timestamps": 0.1}, [2]),
        ("regular.mp4", {"timestamps": [-0.01, 0.4, 1e30]}, [-1, -1, -1]),
        ("regular.mp4", {"timestamps": [-3, 0.4, 7], "pad_mode": "edge"}, [0, 9, 9]),
        ("regular.mp4", {"timestamps": [-0.04, 0.4, 0.45], "pad_mode": "reflect"}, [1, 8, 7]),
        ("irregular.mkv", {"timestamps": [0.239, 0.24, 0.5, 0.68, 1.03]}, [2, 3, 4, 5, 9]),
        ("regular.mp4", {"num_frames": 4}, [0, 3, 6, 9]),
        ("regular.mp4", {"num_frames": 1}, [0]),
        ("regular.mp4", {"num_frames": 5, "start_frame": 7}, [7, 8, 8, 9, 9]),
        ("regular.mp4", {"num_frames": 3, "start_frame": 2, "end_frame": 7}, [2, 4, 6]),
        ("regular.mp4", {"fps": 25}, range(10)),
        ("regular.mp4", {"fps": 10}, [0, 2, 5, 7]),
        ("regular.mp4", {"fps": 50, "start_frame": 3, "end_frame": 5}, [3, 3, 4, 4]),
        ("regular.mp4", {"fps": 0.1}, [0]),
        ("regular.mp4", {"fps": 5, "num_frames": 3}, [0, 5, -1]),
        ("regular.mp4", {"fps": 5, "sequence_length": 3, "pad_mode": "none"}, [0, 5]),
        ("irregular.mkv", {"fps": 5}, [0, 2, 4, 4, 7, 9]),
    ],
)
def test_the_choice_of_frames(epoch, by_path, root, name, options, expected):
    ((from_bytes,),) = epoch(lambda: fn.decoders.video(fn.readers.file(files=root / name)[0], **options))
    assert shown(from_bytes) == shown(by_path(root / name, **options)[0]) == list(expected)


def test_times_that_the_file_rounds(by_path, tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=30, width=16, height=16)
        for picture in grey(11):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
    for options in {"timestamps": np.arange(11) / 30}, {"fps": 30}:
        assert shown(by_path(path, **options)[0]) == list(range(11))


def test_each_sample_has_its_own_video_and_times(epoch, root):
    fsspec.filesystem("memory").pipe("/times/a.mkv", (root / "irregular.mkv").read_bytes())
    rows = [(root / "regular.mp4", [0.3, 0.1]), ("memory://times/a.mkv", [0.3]), (root / "regular.mp4", [])]
    rows = [(np.frombuffer(os.fsencode(path), np.uint8), np.array(times)) for path, times in rows]

    def graph():
        path, times = fn.readers.dataset(rows)
        return fn.decoders.video(path=path, timestamps=times)

    assert [shown(clip) for (clip,) in epoch(graph)] == [[7, 2], [4], []]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"timestamps": [0], "fps": 2}, GraphError, "timestamps or fps"),
        ({"num_frames": 2, "stride": 2}, GraphError, "num_frames or stride"),
        ({"num_frames": 0}, GraphError, "at least 1"),
        ({"fps": 0}, GraphError, "positive"),
        ({"fps": 1e9}, SampleError, "max_frames"),
        ({"timestamps": [np.nan]}, SampleError, "finite"),
        ({"timestamps": [0.4], "pad_mode": "none"}, SampleError, "pad_mode"),
    ],
)
def test_bad_choices(by_path, root, options, error, message):
    with pytest.raises(error, match=message):
        by_path(root / "regular.mp4", **options)


def test_a_bad_path_costs_one_sample_and_is_named(by_path, root, tmp_path):
    (tmp_path / "page.mp4").write_text("<html>")
    for name in "absent.mp4", "page.mp4":
        with pytest.warns(SampleWarning, match=name):
            found = by_path(tmp_path / name, root / "regular.mp4", num_frames=2, settings={"on_error": "skip"})
        assert list(map(shown, found)) == [[0, 9]]


@pytest.mark.parametrize("obstacle", [None, "PyAV is to decode, as it does for a URL"])
def test_a_path_is_indexed_once_and_little_of_it_is_read(by_path, tmp_path, monkeypatch, obstacle):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    monkeypatch.setattr(clips, "obstacle", lambda: obstacle)
    noise = np.random.default_rng(0).integers(0, 256, (100, 96, 96, 3), np.uint8)
    path = write_video(tmp_path / "a.mp4", noise, g="2", qp="5", preset="ultrafast")
    by_path(path, timestamps=[0])
    monkeypatch.setattr(videos, "build_index", None)
    expected, before = sequential(path)[[75, 25]], bytes_read()
    assert_same(by_path(path, timestamps=[3, 1]), [expected])
    assert 0 < bytes_read() - before < path.stat().st_size / 4
    assert not any(os.path.realpath(entry) == str(path) for entry in os.scandir("/proc/self/fd"))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frames_are_upright(epoch, by_path, tmp_path, degrees, mirrored):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=25, width=64, height=48)
        stream.set_display_rotation(degrees, hflip=mirrored)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(moving_picture(0))), *stream.encode()])
    stored = sequential(path)
    upright = np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]  # turned, and then mirrored
    assert_same(by_path(path) + by_path(path, adjust_orientation=False), [upright, stored])
    assert_same(
        by_path(path, then=lambda clip: fn.crop(clip, crop=(9, 7), crop_pos_x=0, crop_pos_y=1)), [upright[:, -9:, :7]]
    )
    for adjusts, expected in (True, upright), (False, stored):
        options = {"filenames": path, "sequence_length": 1, "adjust_orientation": adjusts}
        assert_same(epoch(lambda options=options: fn.readers.video(**options))[0], [expected])


@pytest.mark.parametrize("colours", [{}, {"colorspace": "bt709", "color_range": "pc"}, {"pixels": "yuv420p10le"}])
def test_only_the_pixels_of_a_crop_are_converted(by_path, tmp_path, monkeypatch, colours):
    noise = np.random.default_rng(0).integers(0, 256, (1, 362, 646, 3), np.uint8)
    path = write_video(tmp_path / "a.mkv", noise, preset="ultrafast", **colours)
    parts, crop = [], clips._cropped
    monkeypatch.setattr(clips, "_cropped", lambda *given: parts.append(crop(*given)) or parts[-1])
    for x, y in (0, 0), (1, 1), (0.5, 0.25):
        (clip,) = by_path(path, then=lambda clip, x=x, y=y: fn.crop(clip, crop=(102, 76), crop_pos_x=x, crop_pos_y=y))
        assert_same([clip], [sequential(path)[:, int(260 * y) :, int(570 * x) :][:, :102, :76]])
    assert "pixels" in colours or (parts and all(part.width * part.height < 104 * 140 for part in parts))


@pytest.mark.parametrize(
    ("width", "colours", "interpolates"),
    [
        (640, {}, False),
        (646, {"colorspace": "bt709", "color_range": "pc"}, False),
        (640, {"pixels": "yuv420p10le", "color_trc": "smpte2084", "color_primaries": "bt2020"}, False),
        (640, {"x264-params": "interlaced=1"}, False),
        (640, {}, True),
    ],
)
def test_any_region_of_an_mp4_has_pyavs_pixels(epoch, written, tmp_path, width, colours, interpolates):
    noise = np.random.default_rng(0).integers(0, 256, (1, 364, width, 3), np.uint8)
    path = write_video(tmp_path / "a.mp4", noise, preset="ultrafast", **colours)
    with av.open(str(path)) as container:
        method = 0x42002 if interpolates else None  # swscale's bilinear, with full chroma and accurate rounding
        whole = next(container.decode(video=0)).to_ndarray(format="rgb24", interpolation=method, threads=1)
    boxes = [(0, 0, 364, width), (2, 32, 100, 64), (261, 563, 103, width - 563), (1, 1, 362, width - 2), (8, 64, 2, 32)]

    def graph():
        rows = [(np.frombuffer(os.fsencode(path), np.uint8), np.int32(box[:2]), np.int32(box[2:])) for box in boxes]
        name, start, shape = fn.readers.dataset(rows)
        clip = fn.decoders.video(path=name, interpolate_chroma=interpolates)
        return fn.slice(clip, start=start, shape=shape, axis_names="HW")

    expected = [whole[None, y : y + height, x : x + columns] for y, x, height, columns in boxes]
    assert_same([clip for (clip,) in epoch(graph, batch_size=5)], expected)
    assert written and all(written)


def test_an_unknown_ffmpeg_is_left_to_pyav(by_path, root, written, monkeypatch):
    monkeypatch.setattr(ffmpeg_abi, "_VERSIONS", ())
    monkeypatch.setattr(ffmpeg_abi, "load", ffmpeg_abi.load.__wrapped__)
    for module in clips, direct:
        monkeypatch.setattr(module, "obstacle", functools.cache(direct.obstacle.__wrapped__))
    with pytest.warns(UserWarning, match="more slowly.*does not know FFmpeg"):
        assert_same(by_path(root / "regular.mp4", frames=[7, 2]), [sequential(root / "regular.mp4")[[7, 2]]])
    assert not written


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "rawvideo"), ("a.mov", "rawvideo"), ("a.avi", "msrle")])
def test_a_palette_outlasts_a_seek(by_path, tmp_path, name, codec):
    greys = np.stack([np.full(256, 255), *[np.arange(256)] * 3], 1).astype(np.uint8)
    with av.open(str(path := tmp_path / name), "w") as container:
        stream = container.add_stream(codec, rate=25, width=16, height=16, pix_fmt="pal8", options={"g": "4"})
        for n, level in enumerate([9, 0, 0, 0, 0, 40, 60, 80, 100]):
            frame = av.VideoFrame.from_ndarray((np.full((16, 16), level, np.uint8), greys), "pal8")
            frame.pts, frame.time_base = n, Fraction(1, 25)
            container.mux(stream.encode(frame))
    assert sequential(path)[5].min() == 40
    for chosen in [4, 5], [8]:
        assert_same(by_path(path, frames=chosen), [sequential(path)[chosen]])


def test_several_views_of_one_clip(epoch, tmp_path):
    path = write_video(tmp_path / "a.mp4", [moving_picture(n) for n in range(6)])

    def graph():
        clip = fn.readers.video(filenames=path, sequence_length=3)
        return tuple(fn.crop(clip, crop=(10, 12), crop_pos_x=at, crop_pos_y=at) for at in (0, 1))

    for views, frames in zip(epoch(graph), np.split(sequential(path), 2), strict=True):
        assert_same(views, [frames[:, :10, :12], frames[:, -10:, -12:]])


def test_frames_that_are_the_output_are_not_copied(by_path, root, monkeypatch):
    copies, task = [], copying.task
    monkeypatch.setattr(copying, "task", lambda *given: copies.append(1) or task(*given))
    path = write_video(root / "moving.mp4", [moving_picture(n) for n in range(3)])
    frames = sequential(path)
    assert_same(by_path(path, path), [frames, frames])
    cropped = by_path(path, then=lambda clip: fn.crop(clip, crop=(9, 7), crop_pos_x=1, crop_pos_y=0))
    assert_same(cropped, [frames[:, :9, -7:]])
    assert not copies
    assert_same(by_path(path, then=fn.flip), [frames[:, :, ::-1]])
    assert copies
