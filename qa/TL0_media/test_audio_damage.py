"""Segments, and files that are joined, streamed or damaged. FFmpeg and the intact files are the references."""

import contextlib
import io
import json
import os
import struct
import warnings

import av
import numpy as np
import pytest
import soundfile

from pipeflow import fn
from qa.support.imaging import survivors

RATE = 16_000
TIME = np.arange(8 * RATE) / RATE
NOISE = np.random.default_rng(0).normal(0, 0.01, len(TIME))
SWEEP = np.float32((0.4 * np.sin(2 * np.pi * (200 * TIME + 150 * TIME**2)) + NOISE) * (abs(TIME - 3) > 0.4))
VARIABLE = {"flags": "+qscale", "global_quality": str(9 * 118)}
KINDS = {  # the container, the codec, the container's options and the codec's
    "mp3": ("mp3", "libmp3lame", {}, VARIABLE),
    "bare mp3": ("mp3", "libmp3lame", {"write_xing": "0"}, {}),
    "opus": ("ogg", "libopus", {}, {}),
    "speech opus": ("ogg", "libopus", {}, {"application": "voip", "b": "12k"}),
    "flac": ("flac", "flac", {}, {}),
    "ogg flac": ("ogg", "flac", {}, {}),
    "m4a": ("mp4", "aac", {"movflags": "faststart"}, {}),
    "alac": ("mp4", "alac", {"movflags": "faststart"}, {}),
    "mp3 in mp4": ("mp4", "libmp3lame", {"movflags": "faststart"}, {}),
    "opus in mp4": ("mp4", "libopus", {"movflags": "faststart"}, {}),
    "adts": ("adts", "aac", {}, {}),
    "webm": ("webm", "libopus", {"cluster_time_limit": "1000"}, {}),
    "wavpack": ("wv", "wavpack", {}, {}),
    "mp3 in wav": ("wav", "libmp3lame", {}, {}),
    "wav": ("wav", "pcm_s16le", {}, {}),
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}, {}),
    "aiff": ("aiff", "pcm_s16be", {}, {}),
    "au": ("au", "pcm_s16be", {}, {}),
    "caf": ("caf", "pcm_s16be", {}, {}),
    "w64": ("w64", "pcm_s16le", {}, {}),
}
BY_LIBSNDFILE = {"vorbis": ("OGG", "VORBIS"), "gsm": ("WAV", "GSM610"), "adpcm": ("WAV", "IMA_ADPCM")}
BY_LIBSNDFILE["sphere"] = "NIST", "PCM_16"
UNCOMPRESSED = ["wav", "rf64", "aiff", "au", "caf", "w64"]
CHECKED = [kind for kind in [*KINDS, "vorbis"] if kind not in UNCOMPRESSED]


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    path, made = tmp_path_factory.mktemp("sounds") / "a", {}

    def encode(kind, rate, streamed):
        if kind in BY_LIBSNDFILE:
            soundfile.write(path, SWEEP, rate, BY_LIBSNDFILE[kind][1], format=BY_LIBSNDFILE[kind][0])
            return path.read_bytes()
        name, codec, muxer, options = KINDS[kind]
        with av.open(pipe := Pipe() if streamed else str(path), "w", name, options=muxer) as container:
            stream = container.add_stream(codec, rate=rate, layout="mono", options=options)
            frame = av.AudioFrame.from_ndarray(SWEEP[None], "flt", "mono")
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*stream.encode(frame), *stream.encode()])
        return pipe.getvalue() if streamed else path.read_bytes()

    def get(kind, rate=RATE, streamed=False):
        return made.get(key := (kind, rate, streamed)) or made.setdefault(key, encode(*key))

    return get


def decode(*files):
    """Each file's samples, or None."""
    good, _ = survivors(list(files), lambda data: fn.decoders.audio(data, downmix=True)[0], batch_size=256)
    return [good.get(n) for n in range(len(files))]


def ffmpeg_length(data):
    total = 0
    with av.open(io.BytesIO(data)) as container:
        for packet in container.demux(audio=0):
            with contextlib.suppress(av.InvalidDataError):
                total += sum(frame.samples for frame in packet.decode())
    return total


@pytest.fixture
def segments(epoch, tmp_path):
    def read(data, offsets):
        """The quarter seconds that can be read, by their offsets."""
        (tmp_path / "a").write_bytes(data)
        lines = [json.dumps({"audio_filepath": "a", "offset": offset, "duration": 0.25}) for offset in offsets]
        (tmp_path / "m.json").write_text("\n".join(lines))
        options = {"manifest_filepaths": tmp_path / "m.json", "read_text": False, "read_idxs": True}
        with warnings.catch_warnings(action="ignore"):
            found = epoch(lambda: fn.readers.nemo_asr(**options), on_error="skip", error_budget=1000, batch_size=64)
        return {offsets[n[0]]: (sound, int(rate)) for sound, rate, n in found}

    return read


def assert_spans(found, whole):
    for offset, (sound, rate) in found.items():
        np.testing.assert_allclose(sound, whole[round(offset * rate) :][: rate // 4], atol=1e-4, err_msg=f"{offset} s")


@pytest.mark.parametrize("kind", ["mp3", "opus", "speech opus", "flac", "adts", *BY_LIBSNDFILE])
def test_a_segment_is_that_span_of_the_whole(encoded, segments, kind):
    offsets = [0, 0.01, 1.25, 2.5, 3.25, 3.375, 3.5, 4.75, 5.5, 6.125, 7.5, 7.875]
    found = segments(encoded(kind), offsets)
    assert list(found) == offsets
    assert_spans(found, decode(encoded(kind))[0])


@pytest.mark.parametrize(
    "kind", ["mp3", "bare mp3", "opus", "vorbis", "flac", "ogg flac", "adts", "m4a", "wav", "aiff"]
)
def test_joined_files_are_read_whole(encoded, segments, kind):
    data, tag = encoded(kind), b"TAG".ljust(128, b"x") * ("mp3" in kind)
    one, two, mixed = decode(data, joined := (data + tag) * 2, data + encoded(kind, 48_000))
    gap = 5 * 576 * ("mp3" in kind)  # as in FFmpeg, a Xing frame, a lead-in and two paddings stay
    assert 0 <= len(two) - 2 * len(one) <= gap
    assert abs(len(mixed) - len(one) * 4 / 3) <= gap + 100
    np.testing.assert_allclose(two[: len(SWEEP)], one[: len(SWEEP)], atol=1e-4)
    found = segments(joined, [1, 7.875, 12])
    assert len(found) == 3
    assert_spans(found, two)


@pytest.mark.parametrize("kind", UNCOMPRESSED)
def test_joined_uncompressed_files(encoded, kind):
    np.testing.assert_allclose(decode(encoded(kind) * 2)[0], np.tile(SWEEP, 2), atol=2**-15)


@pytest.mark.parametrize("kind", ["wav", "aiff", "flac", "opus", "mp3"])
def test_a_tag_in_front_changes_nothing(encoded, kind):
    tag = b"ID3\3\0\0\0\0\x08\0" + b"TIT2\0\0\0\3\0\0\0hi".ljust(1024, b"\0")
    np.testing.assert_allclose(*decode(tag + encoded(kind), encoded(kind)), atol=1e-4)


@pytest.mark.parametrize("kind", [*UNCOMPRESSED, "flac", "mp3", "webm", "mp3 in wav"])
def test_a_file_that_was_written_to_a_pipe(encoded, kind):
    (sound,) = decode(data := encoded(kind, streamed=True))
    assert len(sound) >= len(SWEEP) and (kind in UNCOMPRESSED or len(sound) == ffmpeg_length(data))
    if kind in UNCOMPRESSED:
        np.testing.assert_allclose(sound, SWEEP, atol=2**-15)


def test_wrong_sizes_and_padding_lose_nothing(encoded):
    wav, mp3 = encoded("wav"), encoded("bare mp3")
    start = wav.index(b"data") + 8
    unfilled = wav[:4] + struct.pack("<I", start - 8) + wav[8 : start - 4] + bytes(4) + wav[start:]
    too_large = wav[:4] + struct.pack("<I", len(wav) + 8) + wav[8:]
    for sound in decode(unfilled, too_large, wav + bytes(999)):
        np.testing.assert_allclose(sound, SWEEP, atol=2**-15)
    assert len(decode(unfilled[:start] + b"LIST\4\0\0\0INFO")[0]) == 0
    for data in mp3, *map(encoded, ["mp3", "opus", "vorbis", "flac", "m4a", "adts", "webm"]):
        plain, padded = decode(data, data + bytes(1000))
        np.testing.assert_allclose(padded, plain, atol=1e-4)
    assert len(decode(encoded("mp3 in wav"))[0]) == ffmpeg_length(encoded("mp3 in wav"))


def test_an_m4a_has_the_length_that_was_encoded(encoded):
    assert [len(sound) for sound in decode(encoded("m4a", 22_050), encoded("alac"))] == [len(SWEEP)] * 2


def zeroed(data, start, count):
    return data[:start] + bytes(len(data[start:][:count])) + data[start:][count:]


@pytest.mark.parametrize("kind", CHECKED)
def test_zeros_are_reported_wherever_they_lie(encoded, kind):
    data = encoded(kind)
    places = [int(len(data) * share) for share in (0.31, 0.52, 0.73, 0.94)]
    hole = 16_384 if kind == "alac" else 1024  # it has no checksums, so only a packet's start shows damage
    files = [zeroed(data, place, count) for place in places for count in (hole, len(data))]
    assert [n for n, sound in enumerate(decode(data, *files)) if sound is not None] == [0]


@pytest.mark.parametrize("kind", [kind for kind in [*KINDS, "vorbis", "sphere"] if kind not in ("bare mp3", "adts")])
def test_a_cut_costs_only_the_segments_after_it(encoded, segments, kind):
    data = encoded(kind)
    whole, cut = decode(data, data[: len(data) * 2 // 3])
    found = segments(data[: len(data) * 2 // 3], [0, 1.5, 7.5])
    assert cut is None and list(found) == [0, 1.5]
    assert_spans(found, whole)


@pytest.mark.parametrize("kind", ["flac", "m4a", "vorbis", "opus", "mp3", "webm", "mp3 in mp4", "opus in mp4"])
def test_no_segment_of_a_damaged_file_is_wrong(encoded, segments, kind):
    data = encoded(kind)
    found = segments(zeroed(data, int(len(data) * 0.3), 1024), [n / 4 for n in range(32)])
    assert 0 in found and len(found) < 32 and (7.5 in found or kind not in ("flac", "m4a"))
    assert_spans(found, decode(data)[0])


def test_a_long_tail_of_zeros_that_starts_between_two_frames(encoded):
    with av.open(io.BytesIO(data := encoded("bare mp3"))) as container:
        start = [packet.pos for packet in container.demux(audio=0)][100]
    assert [sound is None for sound in decode(data, zeroed(data, start, len(data)))] == [False, True]


def test_every_flipped_bit_of_a_flac_is_reported():
    soundfile.write(file := io.BytesIO(), NOISE[:33_040] / 10, RATE, format="FLAC")
    data = file.getvalue()
    files = [data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :] for at in range(200, len(data), len(data) // 200)]
    assert [n for n, sound in enumerate(decode(data, *files)) if sound is not None] == [0]


def test_a_manifest_of_utf_8_transcripts_and_names_that_are_not_text(encoded, epoch, tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.wav")).write_bytes(encoded("wav"))
    (tmp_path / "m.json").write_bytes(b'{"audio_filepath": "caf\xe9.wav", "text": "%s"}' % "H\u00e9, 日本".encode())
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", ResourceWarning)  # of other tests' garbage
        ((sound, _, text),) = epoch(lambda: fn.readers.nemo_asr(manifest_filepaths=tmp_path / "m.json"))
    assert len(sound) == len(SWEEP) and bytes(text).decode() == "H\u00e9, 日本"
