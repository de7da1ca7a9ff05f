"""Damage is told from a machine's failure, and from an intact file that looks like another format."""

import errno
import io
import struct

import av
import pytest
from PIL import Image

from pipeflow import DatasetError, Loader, SampleWarning, fn, pipeline_def
from pipeflow_operators.codecs.video.framing import find_damage
from qa.support.datasets.media import moving_picture, write_video

FRAMES = [moving_picture(n) for n in range(3)]


@pipeline_def(batch_size=8, num_threads=1, on_error="skip")
def frames(*paths):
    return fn.readers.video(filenames=list(paths), sequence_length=1)


@pytest.mark.parametrize(
    ("name", "codec", "spoil", "reported"),
    [
        ("a.mkv", "mpeg4", lambda data: data[:64], OSError),
        ("a.wmv", "wmv2", lambda data: data[:300], PermissionError),
        ("a.ivf", "libvpx", lambda data: data[:32] + struct.pack("<I", 2**32 - 999) + data[36:], MemoryError),
    ],
)
def test_damage_that_ffmpeg_blames_on_the_machine_costs_one_sample(tmp_path, name, codec, spoil, reported):
    good, bad = write_video(tmp_path / name, FRAMES, codec), tmp_path / f"bad-{name}"
    bad.write_bytes(spoil(good.read_bytes()))
    with pytest.raises(reported), av.open(str(bad)) as container:
        list(container.demux())
    with pytest.warns(SampleWarning, match=f"bad-{name}.*damaged"), Loader(pipe := frames(good, bad)) as loader:
        assert sum(map(len, loader)) == 3 and len(pipe.failures) == 1


def test_a_failing_disk_is_not_remembered_as_damage(tmp_path, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, count):
            raise OSError(errno.EIO, "the disk has failed")

    def opened(source, *arguments, **options):
        if isinstance(source, str):
            raise av.error.OSError(errno.EIO, "Input/output error")
        return av_open(Failing(), *arguments, **options)

    path, av_open = write_video(tmp_path / "a.mkv", FRAMES, "mpeg4"), av.open
    with monkeypatch.context() as patch, pytest.raises(DatasetError, match="the disk has failed"):
        patch.setattr(av, "open", opened)
        frames(path).build()
    with Loader(frames(path)) as loader:
        assert sum(map(len, loader)) == 3


def test_a_gif_is_no_transport_stream_whatever_its_palette(tmp_path):
    pictures = [Image.fromarray(frame[..., 0]) for frame in FRAMES]
    for picture in pictures:
        picture.putpalette([value for n in range(256) for value in (ord("G"), ord("G"), n)])
    pictures[0].save(path := tmp_path / "a.gif", save_all=True, append_images=pictures[1:], optimize=False, duration=40)
    assert path.read_bytes()[:377:188] == b"GGG"
    with Loader(frames(path)) as loader:
        assert sum(map(len, loader)) == 3


def test_two_bytes_do_not_make_a_file_a_blu_ray_stream():
    sound = bytearray(b"\xff\xfb\x90\x00" + bytes(range(256)) * 4)
    sound[4] = sound[196] = ord("G")
    assert find_damage(io.BytesIO(sound)) == ([], False)
