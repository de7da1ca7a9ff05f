"""What the video readers and the decoder do with their arguments, their lists and bad files."""

import os

import av
import fsspec
import numpy as np
import pytest
from PIL import Image

from pipeflow import DatasetError, GraphError, SampleError, SampleWarning, fn, types
from qa.support.conformance import run_on
from qa.support.datasets.media import moving_picture, write_video


def grey(count, size=16):
    return [np.full((size, size, 3), 20 * n + 20, np.uint8) for n in range(count)]


def shown(clip):
    """The numbers of `grey` frames; black is -1."""
    return (np.rint(clip[:, 0, 0, 0] / 20) - 1).astype(int).tolist()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    write_video(root / "a" / "ten 1.mp4", grey(10), crf="1")
    write_video(root / "b" / "séven.MKV", grey(7, 32), crf="1")
    (root / "b" / "notes.txt").touch()
    return root


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sequence_length": 4}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ({"sequence_length": 4, "stride": 3}, [[0, 3, 6, 9]]),
        ({"sequence_length": 2, "stride": 4, "step": 2}, [[0, 4], [2, 6], [4, 8]]),
        ({"sequence_length": 4, "uniform_sample": True}, [[0, 3, 6, 9]]),
        ({"sequence_length": 4, "step": 8, "pad_sequences": True}, [[0, 1, 2, 3], [8, 9, -1, -1]]),
        ({"sequence_length": 4, "step": 8, "pad_mode": "edge"}, [[0, 1, 2, 3], [8, 9, 9, 9]]),
        ({"sequence_length": 4, "step": 8, "pad_mode": "reflect_101"}, [[0, 1, 2, 3], [8, 9, 8, 7]]),
        ({"sequence_length": 4, "step": 8, "pad_mode": "reflect_1001"}, [[0, 1, 2, 3], [8, 9, 9, 8]]),
    ],
)
def test_clips_their_numbers_and_their_times(epoch, root, options, expected):
    asked = {"filenames": root / "a" / "ten 1.mp4", "enable_frame_num": "sequence", "enable_timestamps": True}
    clips, numbers, times = zip(*epoch(lambda: fn.readers.video(**asked, **options)), strict=True)
    assert list(map(shown, clips)) == np.array(numbers).tolist() == expected
    np.testing.assert_allclose(times, np.where(np.array(expected) < 0, -1, np.array(expected) / 25))


def test_labels(epoch, root):
    paths = [root / "a" / "ten 1.mp4", root / "b" / "séven.MKV"]
    for source, labels in (
        ({"file_root": root}, [0, 0, 1]),
        ({"filenames": paths, "labels": []}, [0, 0, 1]),
        ({"filenames": paths, "labels": [7, -1]}, [7, 7, -1]),
    ):
        samples = epoch(lambda source=source: fn.readers.video(**source, sequence_length=5, enable_frame_num=True))
        assert [clip.shape for clip, _, _ in samples] == [(5, 16, 16, 3), (5, 16, 16, 3), (5, 32, 32, 3)]
        assert [(*label, *first) for _, label, first in samples] == list(zip(labels, [0, 5, 0], strict=True))


@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ("a/ten 1.mp4 3", {}, range(10)),
        ("a/ten 1.mp4 3 0.1 0.22", {}, [3, 4]),
        ("a/ten 1.mp4 3 0.1 0.22", {"file_list_include_preceding_frame": True}, [2, 3, 4, 5]),
        ("a/ten 1.mp4 3 0.1 0.22", {"file_list_rounding": "all_up"}, [3, 4, 5]),
        ("a/ten 1.mp4 3 0.12 0.28", {"file_list_rounding": "all_down"}, [3, 4, 5, 6]),
        ("a/ten 1.mp4 3 -0.12", {}, [7, 8, 9]),
        ("a/ten 1.mp4 3 2 5", {"file_list_frame_num": True}, [2, 3, 4]),
        ("a/ten 1.mp4 3 -4 -1", {"file_list_format": "frames"}, [6, 7, 8]),
        ("a/ten 1.mp4 3 8 50", {"file_list_format": "frames"}, [8, 9]),
        ('\ufeff"a\\ten 1.mp4";"3";"0.1";"0.22"\r\n;;;\r\n', {}, [3, 4]),
        ("\n\na/ten 1.mp4,3.0,,0.08,,", {}, [0, 1]),
        ("My videos\nvideo,label,start,end\na/ten 1.mp4,3,0,0.08", {}, [0, 1]),
        ("sep=,\na/ten 1.mp4,3,0,0.08", {}, [0, 1]),
        ("a/ten 1.mp4\t3\t\t0.08", {}, [0, 1]),
        ("b/se\u0301ven.MKV\t3\t0.2", {}, [5, 6]),
    ],
)
def test_file_lists(epoch, root, line, options, expected):
    (root / "list.txt").write_text(line, newline="")
    samples = epoch(lambda: fn.readers.video(file_list=root / "list.txt", sequence_length=1, **options))
    assert [(*shown(clip), *label) for clip, label in samples] == [(n, 3) for n in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/ten 1.mp4 3\nMy videos", "line 2: expected a file name"),
        ("b/absent.mp4\na/ten 1.mp4 3", "line 1: expected a file name"),
        ("video,label", "lists no videos"),
        ("a/ten 1.mp4 3 0,1 0,2", "line 1: .*points for decimals"),
        ("a/ten 1.mp4;3;0,1;0,2", "line 1: .*points for decimals"),
        ('a/ten 1.mp4,"1,200",0,1', "line 1: expected"),
        ("a/ten 1.mp4 3 0 1 2", "line 1: expected"),
        ("a/ten 1.mp4 3 0.3 0.1", "line 1: the start, 0.3, is after"),
        ("a/ten 1.mp4 3 9 10", "no video is long enough"),
        ("absent.mp4 3", "no video can be read.*absent.mp4"),
        ("", "lists no videos"),
    ],
)
def test_a_bad_list_names_its_cause(epoch, root, text, message):
    (root / "bad.txt").write_text(text)
    with pytest.raises(DatasetError, match=message):
        epoch(lambda: fn.readers.video(file_list=root / "bad.txt", sequence_length=1))


@pytest.mark.parametrize("kind", ["half", "empty", "html", "playlist", "absent", "pipe", "huge"])
def test_a_bad_video_costs_one_sample(epoch, root, tmp_path, kind):
    good, bad = root / "a" / "ten 1.mp4", tmp_path / "bad.mp4"
    (tmp_path / "other.mp4").write_bytes(good.read_bytes())
    contents = {"half": good.read_bytes()[:900], "empty": b"", "html": b"<html>Not found</html>"}
    contents |= {"playlist": b"ffconcat version 1.0\nfile other.mp4\n", "huge": (root / "b" / "séven.MKV").read_bytes()}
    if kind in contents:
        bad.write_bytes(contents[kind])
    elif kind == "pipe":
        os.mkfifo(bad)

    def graph():
        return fn.readers.video(
            filenames=[good, bad, good], sequence_length=3, max_pixels=1000 * (1 + 99 * (kind != "huge"))
        )

    with pytest.raises(SampleError, match=r"bad\.mp4"):
        epoch(graph)
    with pytest.warns(SampleWarning):
        assert [shown(clip)[0] for (clip,) in epoch(graph, on_error="skip")] == [0, 3, 6] * 2


def test_metadata_need_not_be_utf_8(epoch, root, tmp_path):
    contents = (root / "a" / "ten 1.mp4").read_bytes()
    assert b"VideoHandler" in contents
    (tmp_path / "a.mp4").write_bytes(contents.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(epoch(lambda: fn.readers.video(filenames=tmp_path / "a.mp4", sequence_length=5))) == 2


def test_urls(epoch, root):
    fsspec.filesystem("memory").pipe("/media/a/ten.mp4", (root / "a" / "ten 1.mp4").read_bytes())
    samples = epoch(lambda: fn.readers.video(file_root="memory://media", sequence_length=2, stride=4, step=5))
    assert [shown(clip) for clip, _ in samples] == [[0, 4], [5, 9]]


def test_colours_follow_the_files_matrix_and_range(epoch, tmp_path):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream(
            "libx264", rate=25, options={"qp": "0", "colorspace": "bt709", "color_range": "pc"}
        )
        stream.codec_context.width = stream.codec_context.height = 16
        planes = np.repeat(np.uint8([100, 100, 100, 100, 90, 190]), 64).reshape(24, 16)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    expected = 100 + np.array([[0, 1.5748], [-0.1873, -0.4681], [1.8556, 0]]) @ [90 - 128, 190 - 128]

    def pixel(**options):
        return epoch(lambda: fn.readers.video(filenames=path, sequence_length=1, **options))[0][0][0, 8, 8]

    np.testing.assert_allclose(pixel(), expected, atol=2)
    np.testing.assert_allclose(pixel(dtype=types.FLOAT, normalized=True), pixel() / 255, atol=1e-6)
    assert pixel(dtype=types.FLOAT).dtype == np.float32
    assert pixel(image_type=types.YCbCr).tolist() == [100, 90, 190]


def test_video_resize_is_pillows_resize_of_each_frame(epoch, tmp_path):
    options = {"filenames": write_video(tmp_path / "a.mp4", list(map(moving_picture, range(3)))), "sequence_length": 3}
    ((plain,),) = epoch(lambda: fn.readers.video(**options))
    ((small, label),) = epoch(lambda: fn.readers.video_resize(**options, labels=[4], resize_width=30, resize_y=20))
    expected = np.array([Image.fromarray(frame).resize((30, 20), Image.BILINEAR) for frame in plain])
    assert label == [4] and abs(small.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, list(range(10))),
        ({"start_frame": 2, "end_frame": 7, "stride": 2}, [2, 4, 6]),
        ({"start_frame": 8, "sequence_length": 3}, [8, 9, -1]),
        ({"start_frame": 8, "sequence_length": 3, "fill_value": (60, 0, 0)}, [8, 9, 2]),
        ({"start_frame": 8, "sequence_length": 3, "pad_mode": "none"}, [8, 9]),
        ({"frames": [5, -2, 1, 1, 30], "pad_mode": "reflect"}, [5, 2, 1, 1, 6]),
        ({"sequence_length": 0}, []),
        ({"start_frame": 10}, "has 10 frames"),
        ({"frames": [12], "pad_mode": "none"}, "none is number 12"),
        ({"sequence_length": 2**30}, "max_frames"),
        ({"max_pixels": 2000}, "max_pixels"),
    ],
)
def test_the_decoders_choice_of_frames(epoch, root, options, expected):
    def graph():
        return fn.decoders.video(fn.readers.file(files=root / "a" / "ten 1.mp4")[0], **options)

    if isinstance(expected, str):
        with pytest.raises(SampleError, match=expected):
            epoch(graph)
    else:
        assert shown(epoch(graph)[0][0]) == expected


def test_each_sample_may_ask_for_its_own_frames(root):
    encoded, wanted = [np.fromfile(root / "a" / "ten 1.mp4", np.uint8)] * 2, [np.int32([7]), np.int32([3, 0])]
    assert list(map(shown, run_on(lambda x, n: fn.decoders.video(x, frames=n), encoded, wanted))) == [[7], [3, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_length": 0}, "sequence_length"),
        ({"sequence_length": 10**6}, "max_frames"),
        ({"file_root": "x"}, "exactly one"),
        ({"labels": [1, 2]}, "labels must be 1"),
        ({"pad_mode": "wrap"}, "pad_mode"),
        ({"fill_value": 256}, "fill_value"),
        ({"normalized": True}, "FLOAT if normalized"),
        ({"image_type": types.GRAY}, "image_type"),
    ],
)
def test_a_bad_argument_of_the_reader(epoch, options, message):
    with pytest.raises(GraphError, match=message):
        epoch(lambda: fn.readers.video(**{"filenames": "a.mp4", "sequence_length": 1} | options))


@pytest.fixture
def folders(tmp_path):
    for folder, count in (("take 10", 3), ("take 9", 12), ("take 9/.cache", 3), ("short", 1)):
        (tmp_path / folder).mkdir(exist_ok=True)
        for n, frame in enumerate(grey(count, 4 + count)):
            Image.fromarray(frame).save(tmp_path / folder / f"frame{n}.{'png' if n % 2 else 'JPG'}")
    (tmp_path / "take 9" / "notes.txt").touch()
    return tmp_path


def test_sequences_keep_to_one_folder_in_natural_order(epoch, folders):
    clips = [
        clip for (clip,) in epoch(lambda: fn.readers.sequence_reader(file_root=folders, sequence_length=2, stride=2))
    ]
    assert list(map(shown, clips)) == [[0, 2], [3, 5], [6, 8], [9, 11], [0, 2]]
    assert [clip.shape for clip in clips[-2:]] == [(2, 16, 16, 3), (2, 7, 7, 3)]
    clips = epoch(lambda: fn.readers.sequence(file_root=folders, sequence_length=11, image_type=types.GRAY))
    assert [(shown(clip)[0], clip.shape) for (clip,) in clips] == [(n, (11, 16, 16, 1)) for n in (0, 1)]
    with pytest.raises(DatasetError, match="the most is 12"):
        epoch(lambda: fn.readers.sequence(file_root=folders, sequence_length=13))


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), Image.new("RGB", (5, 5)).save])
def test_a_bad_frame_costs_the_clips_that_hold_it(epoch, folders, damage):
    damage(folders / "take 9" / "frame5.png")
    with pytest.warns(SampleWarning, match="frame3.png to frame5.png"):
        clips = epoch(lambda: fn.readers.sequence(file_root=folders, sequence_length=3, step=3), on_error="skip")
    assert [shown(clip)[0] for (clip,) in clips] == [0, 6, 9, 0]
