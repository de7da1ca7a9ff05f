"""Whatever the order of reading, a frame is the one that decoding the file from its start gives."""

import contextlib
import functools
import os
import warnings
import zlib

import av
import numpy as np
import pytest

from pipeflow import Loader, SampleError, SampleWarning, fn, pipeline_def
from pipeflow_operators.codecs.video import tracks, videos
from pipeflow_operators.codecs.video.direct import DirectCursor
from pipeflow_operators.storage import Storage
from qa.support.conformance import assert_same, run_on
from qa.support.datasets.media import moving_picture, write_video

FRAMES = [moving_picture(n) for n in range(40)]
IRREGULAR = np.cumsum([0, *np.random.default_rng(0).integers(1, 9, 39)]).tolist()
CLOSED, OPEN = "keyint=9:bframes=3:b-adapt=0:scenecut=0", "keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop=1"
HEVC = f"{OPEN}:log-level=none:pools=none:frame-threads=1"
KINDS = {
    "h264.mp4": {"x264-params": CLOSED},
    "h264-open.mp4": {"x264-params": OPEN},
    "h264-open.mkv": {"x264-params": OPEN},
    "h264-open.ts": {"x264-params": OPEN},
    "h264-open.avi": {"x264-params": OPEN},
    "h264.flv": {"x264-params": CLOSED},
    "h264.mpeg": {"x264-params": CLOSED},
    "raw.h264": {"x264-params": OPEN},
    "h264-irregular.mp4": {"x264-params": OPEN, "ticks": IRREGULAR},
    "h264-irregular.mkv": {"x264-params": CLOSED, "ticks": IRREGULAR},
    "h264-edit-list.mp4": {"x264-params": CLOSED, "ticks": range(-5, 35)},
    "h264-fragments.mp4": {"x264-params": CLOSED, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "h264-refresh.mp4": {"x264-params": "keyint=8:intra-refresh=1:bframes=0"},
    "h264-interlaced.mp4": {"x264-params": f"{OPEN}:interlaced=1"},
    "h264-10-bits.mp4": {"x264-params": OPEN, "pixels": "yuv420p10le"},
    "hevc-open.mp4": {"codec": "libx265", "x265-params": HEVC},
    "hevc-open.ts": {"codec": "libx265", "x265-params": HEVC},
    "hevc-layers.mkv": {"codec": "libx265", "x265-params": f"{HEVC}:temporal-layers=3", "pixels": "yuv420p10le"},
    "av1.mp4": {"codec": "libsvtav1", "g": "12", "svtav1-params": "lp=1"},
    "vp9.webm": {"codec": "libvpx-vp9", "g": "12", "cpu-used": "8"},
    "mpeg4.avi": {"codec": "mpeg4", "g": "9", "bf": "2"},
    "mpeg4-irregular.mp4": {"codec": "mpeg4", "g": "9", "bf": "2", "ticks": IRREGULAR},
    "rgb.mov": {"codec": "rawvideo", "pixels": "rgb24"},
    "animation.mov": {"codec": "qtrle", "pixels": "rgb24", "g": "9"},
    "wmv2.wmv": {"codec": "wmv2", "g": "9"},
    "mpeg2.mpeg": {"codec": "mpeg2video", "g": "9", "bf": "2"},
}
REAL = ["av1_video.mkv", "h264_10bits.mp4", "h265_video.mp4", "nasa_13013.mp4", "test_2_mpeg4.mkv"]
REAL += ["cfr.avi", "cfr.mov", "cfr.mpeg"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return functools.cache(lambda name: write_video(folder / name, FRAMES, **KINDS[name]))


def sequential(path):
    with av.open(str(path)) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def checksums(frames):
    return [zlib.crc32(np.ascontiguousarray(frame)) for frame in frames]


def assert_exact(epoch, path, expected, batch_size, **options):
    clips = epoch(
        lambda: fn.readers.video(filenames=path, enable_frame_num="sequence", **options), batch_size=batch_size
    )
    for clip, numbers in clips:
        assert checksums(clip) == [expected[n] for n in numbers], f"frames {numbers}"
    last = len(expected) - (options["sequence_length"] - 1) * options.get("stride", 1)
    assert sorted(numbers[0] for _, numbers in clips) == list(range(0, last, options["step"]))


@pytest.mark.parametrize("name", KINDS)
def test_every_start_in_an_encoded_video(epoch, made, written, name):
    expected = checksums(sequential(made(name)))
    assert len(set(expected)) == (35 if "edit-list" in name else 40)
    assert_exact(epoch, made(name), expected, 1, sequence_length=2, stride=3, step=1, random_shuffle=True)
    assert_exact(epoch, made(name), expected, 3, sequence_length=3, step=3)
    assert_exact(epoch, made(name), expected, 7, sequence_length=3, stride=11, step=2, random_shuffle=True)
    chosen = [31, 2, 19, 19, 9, 34]
    (clip,) = run_on(lambda x: fn.decoders.video(x, frames=chosen), [np.fromfile(made(name), np.uint8)])
    assert checksums(clip) == [expected[n] for n in chosen]
    if name.endswith(".mp4") and "mpeg4" not in name and "refresh" not in name:
        assert written and all(written)


@pytest.mark.parametrize("name", REAL)
def test_real_videos(epoch, data, name):
    expected = checksums(sequential(data / "video" / name))
    options = {"sequence_length": 3, "stride": 2, "step": len(expected) // 5, "random_shuffle": True}
    assert_exact(epoch, data / "video" / name, expected, 2, **options)


def test_a_stream_that_starts_between_key_frames(epoch, made, tmp_path):
    whole = made("h264-open.ts").read_bytes()
    (path := tmp_path / "cut.ts").write_bytes(whole[len(whole) // 188 // 3 * 188 :])
    expected = checksums(sequential(path))
    assert 10 < len(expected) < 40
    assert_exact(epoch, path, expected, 1, sequence_length=2, step=1, random_shuffle=True)


@pytest.mark.parametrize("name", ["h264-irregular.mp4", "h264-irregular.mkv", "h264-open.avi", "raw.h264"])
def test_times_are_the_encoded_ones(epoch, made, name):
    ((_, times),) = epoch(lambda: fn.readers.video(filenames=made(name), sequence_length=40, enable_timestamps=True))
    np.testing.assert_allclose(times, np.array(KINDS[name].get("ticks", range(40))) / 25, atol=1e-9)


@pytest.fixture
def fed(monkeypatch):
    """The numbers of the packets that decoders are given."""
    numbers = []
    for track in tracks.PlainTrack, tracks.DemuxedTrack:
        monkeypatch.setattr(track, "packet", lambda self, n, get=track.packet: numbers.append(n) or get(self, n))
    return numbers


@pytest.mark.parametrize("name", [name for name in KINDS if "refresh" not in name])
def test_a_late_frame_is_decoded_from_a_key_frame_near_it(made, fed, name):
    run_on(lambda x: fn.decoders.video(x, frames=[33]), [np.fromfile(made(name), np.uint8)], prefetch_queue_depth=1)
    assert min(fed) >= 20


def test_neighbouring_clips_share_one_pass(made, fed):
    @pipeline_def(batch_size=1, num_threads=1, prefetch_queue_depth=1)
    def clips():
        return fn.readers.video(filenames=made("h264-irregular.mkv"), sequence_length=4)

    with Loader(clips()) as loader:
        assert len(list(loader)) == 10
    assert fed[:40] == list(range(40))


@pytest.mark.parametrize("name", ["h264.mp4", "hevc-open.mp4"])
def test_neighbouring_clips_of_an_mp4_need_no_seek(epoch, made, written, monkeypatch, name):
    reached, write = [], DirectCursor.write

    def noted(cursor, targets):
        reached.append(cursor.reaches(targets["frame"][0]))
        return write(cursor, targets)

    monkeypatch.setattr(DirectCursor, "write", noted)
    settings = {"batch_size": 1, "num_threads": 1, "prefetch_queue_depth": 1}
    epoch(lambda: fn.readers.video(filenames=made(name), sequence_length=2), **settings)
    assert reached[:18] == [False] + [True] * 17 and all(written)


def test_an_index_is_built_once_and_again_when_the_file_changes(epoch, tmp_path, monkeypatch):
    built, build = [], videos.build_index
    monkeypatch.setattr(videos, "build_index", lambda *given: built.append(1) or build(*given))
    path = write_video(tmp_path / "a.mp4", FRAMES[:8])
    assert [len(epoch(lambda n=n: fn.readers.video(filenames=path, sequence_length=n))) for n in (2, 4)] == [4, 2]
    assert len(built) == 1
    write_video(path, FRAMES[:12])
    assert len(epoch(lambda: fn.readers.video(filenames=path, sequence_length=2))) == 6


def test_the_index_in_memory_follows_its_file(tmp_path):
    kept, path = videos.Videos(Storage(), 10**6, 1), str(write_video(tmp_path / "a.mp4", FRAMES[:3]))
    assert not kept.remembers(path)
    assert kept.index(path) is kept.index(path) and kept.remembers(path)
    write_video(tmp_path / "a.mp4", FRAMES[:5])
    assert len(kept.index(path)) == 5


def test_open_videos_are_bounded(made, tmp_path):
    for n in range(30):
        (tmp_path / f"{n}.mp4").write_bytes(made("h264.mp4").read_bytes())

    def look():
        found = {}
        for entry in os.scandir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):  # a worker has just closed it
                if (target := os.readlink(entry)).startswith(str(tmp_path)):
                    found[entry.name] = target
        return found

    def open_videos():
        while (found := look()) != look():  # one look may see both a file and the one that replaced it
            pass
        return len(found)

    @pipeline_def(batch_size=8, num_threads=2)
    def clips():
        return fn.readers.video(filenames=sorted(tmp_path.iterdir()), sequence_length=2, step=40, max_open_videos=3)

    with Loader(clips()) as loader:
        assert 0 < max(open_videos() for _ in loader) <= 3 + 2
    assert open_videos() == 0


def test_damage_costs_only_the_clips_that_reach_it(epoch, tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, muxer={"movflags": "faststart"}, bf="0")
    expected = np.split(np.array(list(sequential(path))), 10)
    os.truncate(path, path.stat().st_size - 10)
    with pytest.warns(SampleWarning, match="a.mp4, from frame 36.*cut short"):
        clips = epoch(lambda: fn.readers.video(filenames=path, sequence_length=4), batch_size=16, on_error="skip")
    assert_same([clip for (clip,) in clips], expected[:9])


@pytest.mark.parametrize(
    ("name", "muxer"),
    [("a.mp4", {"movflags": "faststart"}), ("a.mp4", {"movflags": "frag_keyframe"}), ("a.mkv", {}), ("a.avi", {})],
)
def test_the_lost_end_of_a_video_is_reported(epoch, tmp_path, name, muxer):
    path = write_video(tmp_path / name, FRAMES, muxer=muxer, bf="0", g="8")
    expected = np.split(np.array(list(sequential(path))), 10)
    with av.open(str(path)) as container:
        cut = [packet.pos for packet in container.demux(video=0)][20]

    def clips(**settings):
        return [clip for (clip,) in epoch(lambda: fn.readers.video(filenames=path, sequence_length=4), **settings)]

    def decoded(**options):
        return epoch(lambda: fn.decoders.video(fn.readers.file(files=path)[0], **options))[0][0]

    path.write_bytes(path.read_bytes() + b"trailing bytes are no damage")
    assert_same(clips(), expected)
    os.truncate(path, cut)
    with pytest.warns(SampleWarning, match="cut short"):
        assert_same(clips(on_error="skip", batch_size=16), expected[:5])
    assert_same([decoded(sequence_length=4)], expected[:1])
    for options in ({}, {"frames": [30], "pad_mode": "edge"}, {"end_frame": 30}):
        with pytest.raises(SampleError, match="cut short"):
            decoded(**options)


@pytest.mark.parametrize("options", [{"g": "2"}, {"codec": "libx265", "x265-params": f"{HEVC}:keyint=2:open-gop=0"}])
def test_a_video_that_could_reorder_but_does_not_is_indexed_without_decoding(tmp_path, options):
    path = write_video(tmp_path / "a.mp4", FRAMES, **options)
    assert videos.build_index(lambda: str(path), 10**6).facts["timed"]


@pytest.mark.parametrize("name", ["h264.mp4", "hevc-open.mp4"])
def test_times_that_ignore_the_reordering_are_not_believed(epoch, made, tmp_path, name):
    with av.open(str(made(name))) as source, av.open(str(path := tmp_path / name), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for n, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            packet.pts, packet.dts, packet.stream = n * packet.duration, n * packet.duration, stream
            target.mux(packet)
    assert_exact(epoch, path, checksums(sequential(made(name))), 1, sequence_length=2, step=1, random_shuffle=True)


def test_colours_that_only_the_container_states(epoch, made, tmp_path):
    with av.open(str(made("h264.mp4"))) as source, av.open(str(path := tmp_path / "a.mp4"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        stream.colorspace, stream.color_primaries, stream.color_trc, stream.color_range = 1, 1, 1, 2  # full BT.709
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream = stream
            target.mux(packet)
    expected = checksums(sequential(path))
    assert expected != checksums(sequential(made("h264.mp4")))
    assert_exact(epoch, path, expected, 1, sequence_length=2, step=7, random_shuffle=True)


def last_unit(packet):
    """A key frame's picture without the parameter sets before it. In MP4, four bytes of length precede each unit."""
    data = bytes(packet)
    while (end := 4 + int.from_bytes(data[:4])) < len(data):
        data = data[end:]
    assert packet.is_keyframe and len(data) < packet.size
    picture = av.Packet(data)
    picture.is_keyframe, picture.duration, picture.time_base = True, packet.duration, packet.time_base
    return picture


@pytest.mark.parametrize("repeated", [True, False])
@pytest.mark.parametrize(
    ("codec", "usual", "other"),
    [("264", "keyint=4:bframes=0:cabac=0", "crf=29"), ("265", f"{HEVC}:keyint=4:bframes=0", "signhide=0")],
    ids=["h264", "hevc"],
)
def test_joined_videos_keep_their_own_parameters(epoch, tmp_path, codec, usual, other, repeated):
    """The header describes the first. The second describes itself once, or at each key frame."""

    def encoded(name, frames, settings):
        return write_video(tmp_path / name, frames, f"libx{codec}", **{f"x{codec}-params": settings})

    first = encoded("first.mp4", FRAMES[:8], usual)
    second = encoded("second.mp4", FRAMES[8:16], f"{usual}:{other}:repeat-headers=1")
    with contextlib.ExitStack() as files:
        sources = [files.enter_context(av.open(str(path))) for path in (first, second)]
        target = files.enter_context(av.open(str(path := tmp_path / "joined.mp4"), "w"))
        stream = target.add_stream_from_template(sources[0].streams.video[0])
        packets = [packet for source in sources for packet in source.demux(video=0) if packet.size]
        if not repeated:
            packets[12] = last_unit(packets[12])
        for n, packet in enumerate(packets):
            packet.pts, packet.dts, packet.stream = n * packet.duration, n * packet.duration, stream
            target.mux(packet)
    expected = checksums([*sequential(first), *sequential(second)])
    assert checksums(sequential(path)) == expected
    assert_exact(epoch, path, expected, 1, sequence_length=1, step=1, random_shuffle=True)


@pytest.mark.parametrize("name", ["h264-open.ts", "hevc-open.ts", "mpeg2.mpeg"])
def test_streams_that_were_joined_byte_for_byte(epoch, made, tmp_path, name):
    (path := tmp_path / name).write_bytes(made(name).read_bytes() * 2)
    with pytest.warns(UserWarning, match="starts anew.*their times are not"):
        assert_exact(epoch, path, checksums(sequential(made(name))) * 2, 4, sequence_length=4, step=4)
    with warnings.catch_warnings(action="error", category=UserWarning):
        epoch(lambda: fn.readers.video(filenames=made(name), sequence_length=40))
