"""The audio decoder and the NeMo reader, against soundfile, FFmpeg, soxr and stored samples."""

import json
import wave

import av
import fsspec
import numpy as np
import pytest
import soundfile
import soxr

from pipeflow import DatasetError, GraphError, SampleError, SampleWarning, fn, types
from qa.support.conformance import assert_same

STEREO = np.random.default_rng(0).integers(-(2**15), 2**15, (20_000, 2), np.int16)


@pytest.fixture
def decode(epoch):
    def run(*paths, settings=None, **options):
        return epoch(lambda: fn.decoders.audio(fn.readers.file(files=paths)[0], **options), **settings or {})

    return run


def write_wav(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], samples.itemsize, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return path


def encode(path, codec, samples, muxer=None, **options):
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=16000, layout="stereo", options=options)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", "stereo")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def by_ffmpeg(path):
    with av.open(str(path)) as container:
        return np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1).T


@pytest.mark.parametrize(("kind", "stored", "tolerance"), [("wav", "wav", 0), ("flac", "wav", 0), ("ogg", "ogg", 1)])
def test_real_speech_gives_the_stored_samples(decode, data, kind, stored, tolerance):
    paths = sorted((data / "audio" / kind).glob(f"*.{kind}"))
    sounds, rates = zip(*decode(*paths, dtype=types.INT16, downmix=True), strict=True)
    assert_same(sounds, [np.load(data / "audio" / stored / f"{path.stem}.npy").ravel() for path in paths], tolerance)
    assert [(rate.dtype, rate.shape, rate) for rate in rates] == [(np.float32, (), 16000)] * 3


def test_real_mp3_and_32_bit_files(decode, data):
    mp3, wide = sorted((data / "audio" / "other").iterdir())
    assert_same([decode(mp3)[0][0]], [by_ffmpeg(mp3)], 1e-4)
    assert_same([decode(wide, dtype=types.INT32)[0][0]], [soundfile.read(wide, dtype="int32", always_2d=True)[0]])
    assert_same([decode(data / "video" / "nasa_13013.mp4")[0][0]], [by_ffmpeg(data / "video" / "nasa_13013.mp4")])


def test_channels_types_and_an_empty_file(decode, tmp_path):
    samples = [STEREO, STEREO[:5, :1].copy(), STEREO[:0], np.tile(STEREO, 3)]
    paths = [write_wav(tmp_path / f"{n}.wav", each) for n, each in enumerate(samples)]
    for options, convert in (
        ({}, lambda x: np.float32(x / 2**15)),
        ({"dtype": types.INT16}, lambda x: x),
        ({"dtype": types.INT32, "downmix": True}, lambda x: np.int32(x.mean(axis=1) * 2**16)),
        ({"downmix": True, "sample_rate": 8000}, lambda x: np.float32(x.mean(axis=1) / 2**15)),
    ):
        assert_same([sound for sound, _ in decode(*paths, **options)], list(map(convert, samples)))
    assert [sound.shape for sound, _ in decode(*paths, sample_rate=3000)] == [(7500, 2), (2, 1), (0, 2), (7500, 6)]


def test_floats_beyond_full_scale_saturate(decode, tmp_path):
    soundfile.write(tmp_path / "a.wav", [0.5, -1, 1, 2], 8000, "FLOAT")
    assert decode(tmp_path / "a.wav", dtype=types.INT16, downmix=True)[0][0].tolist() == [16384, -32768, 32767, 32767]


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.m4a", "aac", {}),
        ("a.webm", "libopus", {}),
        ("a.mp3", "libmp3lame", {}),
        ("b.mp3", "libmp3lame", {"write_xing": "0"}),
    ],
)
def test_compressed_formats_are_decoded_to_their_end(decode, tmp_path, name, codec, muxer):
    """Loud, then silent: the length of such an MP3 cannot be told from its first frame's bit rate."""
    rate_control = {"abr": "1", "b": "64k"} if codec == "libmp3lame" else {}
    path = encode(tmp_path / name, codec, np.concatenate([STEREO // 4, STEREO * 0]), muxer, **rate_control)
    wav = write_wav(tmp_path / "a.wav", STEREO)
    sounds = [sound for sound, _ in decode(path, wav, path, downmix=True)]
    length = 2 * len(STEREO) + 1024 if name == "a.m4a" else None  # as it states: with the lead-in, without padding
    assert_same(sounds[::2], [by_ffmpeg(path).mean(axis=1)[:length]] * 2, 1e-4)


def test_resampling_while_decoding_is_close_to_soxr(decode, data):
    path = data / "audio" / "wav" / "237-134500-0004.wav"
    for rate in (8000, 22050):
        ((ours, given),) = decode(path, downmix=True, sample_rate=rate, quality=100)
        theirs = soxr.resample(soundfile.read(path)[0], 16000, rate)
        assert given == rate and 0 <= len(ours) - len(theirs) <= 1
        # The filters differ in the last tenth of the band.
        passed = np.fft.rfftfreq(len(theirs), 1 / rate) < 0.45 * min(rate, 16000)
        error, signal = (np.fft.rfft(x)[passed] for x in (ours[: len(theirs)] - theirs, theirs))
        assert np.linalg.norm(error) < 2e-3 * np.linalg.norm(signal)


def test_resample_takes_the_decoders_rate(epoch, tmp_path):
    paths = [write_wav(tmp_path / f"{rate}.wav", STEREO[:1000], rate) for rate in (8000, 20000)]

    def sounds():
        return fn.preemphasis_filter(fn.decoders.audio(fn.readers.file(files=paths)[0])[0])

    assert [len(sound) for (sound,) in epoch(lambda: fn.resample(sounds(), resample_rate=10000))] == [1250, 500]
    with pytest.raises(GraphError, match="give in_rate"):
        epoch(lambda: fn.resample(fn.audio_resample(sounds(), scale=2), resample_rate=10000))


@pytest.mark.parametrize(
    "name", ["half.wav", "half.flac", "half.mp3", "half.mka", "empty.wav", "html.wav", "long.wav", "long.m4a"]
)
def test_a_bad_file_costs_one_sample(decode, tmp_path, name):
    good, bad = write_wav(tmp_path / "good.wav", STEREO[:100]), tmp_path / name
    encode(bad, {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame"}.get(bad.suffix, "aac"), STEREO)
    whole = bad.read_bytes()
    bad.write_bytes({"half": whole[: len(whole) // 2], "empty": b"", "html": b"<html></html>", "long": whole}[bad.stem])
    limit, cause = (1000, "max_samples") if bad.stem == "long" else (10**6, "damaged")
    with pytest.warns(SampleWarning, match=f"{name}.*{cause}"):
        sounds = decode(good, bad, good, max_samples=limit, dtype=types.INT16, settings={"on_error": "skip"})
    assert_same([sound for sound, _ in sounds], [STEREO[:100]] * 2)


ENTRIES = [
    {"audio_filepath": "é.wav", "offset": 0.29, "duration": 0.5, "text": "Hé, 日本"},
    {"audio_filepath": "b.flac", "offset": 2, "duration": 9.0, "text": "to the end"},
    {"audio_filepath": "é.wav", "duration": 0.1, "text": "", "speaker": 3},
    {"audio_filepath": "b.flac"},
]
SPANS = [STEREO[2320:6320], STEREO[16000:], STEREO[:800], STEREO]
LINES = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES)


@pytest.fixture
def read(epoch, tmp_path):
    write_wav(tmp_path / "é.wav", STEREO)
    soundfile.write(tmp_path / "b.flac", STEREO, 8000)

    def run(contents, settings=None, **options):
        (tmp_path / "m.json").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        options = {"manifest_filepaths": [tmp_path / "m.json"], "dtype": types.INT16, "downmix": False} | options
        return epoch(lambda: fn.readers.nemo_asr(**options), **settings or {})

    return run


@pytest.mark.parametrize(
    "contents",
    [LINES, "\ufeff" + LINES.replace("\n", "\r\n\r\n"), LINES.encode("utf-16"), json.dumps(ENTRIES, indent=2)],
    ids=["plain", "windows", "utf-16", "list"],
)
def test_manifests(read, contents):
    sounds, rates, texts, places = zip(*read(contents, read_idxs=True), strict=True)
    assert_same(sounds, SPANS)
    assert [bytes(text).decode() for text in texts] == [entry.get("text", "") for entry in ENTRIES]
    assert list(rates) == [8000] * 4 and np.array(places).tolist() == [[0], [1], [2], [3]]


def test_durations_filter_and_the_rate_is_the_outputs(read):
    samples = read(LINES, min_duration=0.5, max_duration=1, sample_rate=4000, downmix=True, read_text=False)
    assert [(sound.shape, rate) for sound, rate in samples] == [((2000,), 4000), ((10000,), 4000)]


def test_a_manifest_at_a_url(read, tmp_path):
    read(LINES)
    fsspec.filesystem("memory").pipe({f"/speech/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})
    assert_same([sample[0] for sample in read("", manifest_filepaths="memory://speech/m.json")], SPANS)


def test_names_may_be_relative_to_the_working_directory(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert_same([read(json.dumps({"audio_filepath": f"{tmp_path.name}/b.flac"}))[0][0]], [STEREO])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (f"Train set\n{LINES}", "line 1: expected one JSON object"),
        (LINES[:-3], "line 4: expected one JSON object"),
        ('{"path": "b.flac"}', "line 1: audio_filepath .*'path'"),
        ('{"audio_filepath": "b.flac", "duration": "1,5"}', "line 1: duration must be a number"),
        ('{"audio_filepath": "b.flac", "offset": -1}', "line 1: offset"),
        (r'{"audio_filepath": "b.flac", "text": "\ud800"}', "line 1: .*not valid Unicode"),
        ("\n", "lists no utterance"),
    ],
)
def test_a_bad_manifest_names_the_line(read, contents, message):
    with pytest.raises(DatasetError, match=message):
        read(contents)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"audio_filepath": "absent.wav"}, "absent.wav.*No such file"),
        ({"audio_filepath": "b.flac", "offset": 3}, "2.5 s"),
    ],
)
def test_a_bad_utterance_costs_one_sample(read, entry, message):
    with pytest.raises(SampleError, match=message):
        read(f"{json.dumps(entry)}\n{LINES}")
    with pytest.warns(SampleWarning):
        assert_same([sample[0] for sample in read(f"{json.dumps(entry)}\n{LINES}", {"on_error": "skip"})], SPANS)


def test_a_manifest_in_a_code_page(read):
    line = json.dumps({"audio_filepath": "b.flac", "text": "кошка"}, ensure_ascii=False).encode("cp1251")
    with pytest.warns(UserWarning, match="encoding="):
        read(line)
    assert bytes(read(line, encoding="cp1251")[0][2]).decode() == "кошка"
