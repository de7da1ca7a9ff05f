"""Our FLAC decoder beside libsndfile's, on what libFLAC and FFmpeg write."""

import io

import av
import numba
import numpy as np
import pytest
import soundfile

from pipeflow import fn
from pipeflow_operators.codecs.audio import flac
from qa.support.imaging import survivors

TIME, RNG = np.arange(9001), np.random.default_rng(0)
VOICE = 0.3 * np.sin(TIME * 0.05) * np.sin(TIME * 0.003) + RNG.normal(0, 0.004, len(TIME))
SIGNALS = {
    "voice": VOICE,
    "silence, then voice": VOICE * (TIME > 5000),
    "constant": TIME * 0 + 0.25,
    "noise": RNG.uniform(-1, 1, len(TIME)),
    "coarse": np.round(VOICE * 32) / 32,
    "ramp": TIME / 16384 - 0.5,
    "short": VOICE[:3],
    "one odd block": VOICE[:300],
}


@numba.njit(boundscheck=True)
def _decode(data, target, scratch):
    return flac.decode(data, target, scratch)


def ours(encoded, count):
    target = np.full(count, np.nan, np.float32)
    return target if _decode(np.frombuffer(encoded, np.uint8), target, np.full(8192, 77)) else None


def by_libflac(signal, rate=16_000, subtype="PCM_16", level=0.6):
    soundfile.write(file := io.BytesIO(), signal, rate, subtype, format="FLAC", compression_level=level)
    return file.getvalue()


def by_ffmpeg(signal, **options):
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", 11_025, options=options, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.int16(signal * 32767)[None], "s16", "mono")
        frame.sample_rate = 11_025
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def theirs(encoded):
    return soundfile.read(io.BytesIO(encoded), dtype="float32")[0]


@pytest.mark.parametrize("name", SIGNALS)
def test_it_takes_what_encoders_write(name):
    signal = SIGNALS[name]
    files = [by_libflac(signal, subtype=s, level=n) for s in ("PCM_S8", "PCM_16", "PCM_24") for n in (0, 0.6, 1)]
    files += [by_libflac(signal, rate) for rate in (11_000, 12_345, 123_450)]
    files += [by_ffmpeg(signal, compression_level=level) for level in "058"] + [by_ffmpeg(signal, frame_size="32")]
    for n, encoded in enumerate(files):
        np.testing.assert_array_equal(ours(encoded, len(signal)), theirs(encoded), err_msg=f"file {n}")


def test_it_takes_real_speech(data):
    files = [path.read_bytes() for path in (data / "audio" / "flac").iterdir()]
    assert files
    for encoded in files:
        np.testing.assert_array_equal(ours(encoded, len(expected := theirs(encoded))), expected)


def test_the_operator_reads_what_it_leaves_to_libsndfile():
    chord = sum(np.sin(TIME * n * 0.11) for n in range(1, 20)) / 20
    files = [by_libflac(np.c_[VOICE, -VOICE]), by_ffmpeg(chord, min_prediction_order="20", max_prediction_order="32")]
    assert [ours(encoded, len(TIME)) for encoded in files] == [None, None]
    good, _ = survivors(files := [*files, by_libflac(VOICE)], lambda encoded: fn.decoders.audio(encoded)[0])
    for n, encoded in enumerate(files):
        np.testing.assert_array_equal(good[n].squeeze(), theirs(encoded))


def test_damage_is_declined_and_stays_within_the_arrays():
    rng, declined = np.random.default_rng(1), 0
    for signal in SIGNALS.values():
        expected = theirs(encoded := by_libflac(signal))
        for _ in range(1000):
            damaged = np.frombuffer(encoded, np.uint8).copy()[: rng.choice([None, rng.integers(1, len(encoded))])]
            places = rng.integers(0, min(len(damaged), rng.choice([120, len(damaged)])), rng.integers(1, 3))
            damaged[places] ^= rng.integers(1, 256, len(places), np.uint8)
            if (samples := ours(damaged.tobytes(), len(expected))) is None:
                declined += 1
            else:  # the damage was in the metadata
                np.testing.assert_array_equal(samples, expected)
    assert declined > 4000
