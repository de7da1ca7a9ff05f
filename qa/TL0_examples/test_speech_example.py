"""The speech example against librosa and NumPy."""

import json
import re

import numpy as np
import pytest

from pipeflow import Loader
from qa.support.examples import call, load

librosa = pytest.importorskip("librosa")
soundfile = pytest.importorskip("soundfile")
example = load("speech_features")


def reference(path):
    audio, rate = soundfile.read(path)
    audio = librosa.resample(audio, orig_sr=rate, target_sr=16000)
    # The span of the loud windows, of all those that end on a sample.
    power = np.convolve(audio**2, np.ones(2048))[: len(audio)]
    loud = np.flatnonzero(power >= 1e-6 * power.max())
    audio = audio[max(loud[0] - 2047, 0) : loud[-1] + 1]
    audio = audio - 0.97 * np.r_[audio[0], audio[:-1]]
    framing = {"n_fft": 512, "win_length": 320, "hop_length": 160, "pad_mode": "reflect"}
    mel = librosa.feature.melspectrogram(y=audio, sr=16000, n_mels=80, **framing)
    mel = librosa.power_to_db(mel, ref=np.max, amin=1e-30, top_db=80)
    mel = np.maximum((mel.T - mel.mean(axis=1)) / np.sqrt(mel.var(axis=1) + 1e-5), -6)
    mel = np.pad(mel, [(0, -len(mel) % 3), (0, 0)], constant_values=-6)
    return np.hstack([mel[0::3], mel[1::3], mel[2::3]])


def errors(manifest):
    """Each utterance's differences from the reference, in standard deviations. Checks lengths, texts and padding."""
    paths = {line["text"]: line["audio_filepath"] for line in map(json.loads, manifest.read_text().splitlines())}
    for batch in Loader(example.features(manifest, buckets=1)):
        for features, frames, text, length in zip(*batch.values(), strict=True):
            expected = reference(manifest.parent / paths.pop(bytes(text[:length]).decode()))
            assert frames == len(expected)
            assert (features[frames:] == -6).all() and features.min() >= -6
            yield abs(features[:frames] - expected)
    assert not paths


def spoken(data, folder, rate):
    """Real speech between silences."""
    lines = []
    for n, path in enumerate(sorted((data / "audio" / "flac").glob("*.flac"))):
        audio = librosa.resample(soundfile.read(path)[0], orig_sr=16000, target_sr=rate)
        audio = np.pad(audio, (rate // 2, rate * n))
        soundfile.write(folder / f"{n}.wav", audio, rate, "FLOAT")
        lines.append({"audio_filepath": f"{n}.wav", "duration": len(audio) / rate, "text": "é" * n})
    (folder / "manifest.json").write_text("\n".join(map(json.dumps, lines)))
    return folder / "manifest.json"


def test_speech_features(data, tmp_path):
    largest = max(error.max() for error in errors(spoken(data, tmp_path, 16000)))
    print(f"largest error {largest:.2g}")
    assert largest < 1e-3


def test_resampled_speech(data, tmp_path):
    # The two resamplers' filters fall off differently, which shows in the highest bands.
    mean = np.concatenate(list(errors(spoken(data, tmp_path, 48000)))).mean()
    print(f"mean error {mean:.2g}")
    assert mean < 0.005


def test_buckets_save_padding(capsys):
    bucketed = float(re.search(r"padding: (.*)%", call("speech_features", capsys=capsys))[1]) / 100
    batches = list(Loader(example.features(load("sample_data").make("speech") / "manifest.json", buckets=1)))
    mixed = 1 - sum(b["frames"].sum() for b in batches) / sum(b["features"][..., 0].size for b in batches)
    print(f"padding {bucketed:.1%} with buckets, {mixed:.1%} without")
    assert bucketed < mixed / 2
