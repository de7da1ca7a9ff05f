"""Audio and video beside DALI, from the same expression. Run with `-s` to see the measured differences."""

import json
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import pipeflow
from qa.support.datasets.media import moving_picture, write_video

dali = pytest.importorskip("nvidia.dali")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

RAMP = "window_fn=np.linspace(0.1, 1, 301).tolist(), window_length=301"
# An expression, and the largest difference allowed, as a share of a sample's largest value.
AUDIO = {
    "fn.decoders.audio(encoded)": 0,
    "fn.decoders.audio(encoded, dtype=types.INT16, downmix=True)": 2e-4,  # one level: DALI truncates 32 bits
    "fn.decoders.audio(encoded, dtype=types.INT32)": 0,
    "fn.decoders.audio(fn.readers.file(files=vorbis)[0])": 1e-6,  # two builds of a decoder that computes in floats
    "fn.decoders.audio(encoded, sample_rate=22050.0, quality=75.0)": 1e-3,
    "fn.decoders.audio(encoded, sample_rate=11025.0, downmix=True, **as_dali)": 1e-3,
    "fn.readers.nemo_asr(manifest_filepaths=[manifest], read_idxs=True, min_duration=0.3, downmix=False)": 0,
    "fn.readers.nemo_asr(manifest_filepaths=[manifest], sample_rate=24000.0, read_sample_rate=False)": 1e-3,
    **{f"fn.preemphasis_filter(audio, preemph_coeff=0.9, border={b!r})": 1e-6 for b in ("zero", "clamp", "reflect")},
    "fn.spectrogram(audio)": 1e-5,
    "fn.spectrogram(audio, nfft=512, window_length=400, window_step=160, layout='tf', power=1)": 1e-5,
    "fn.spectrogram(audio, window_length=400, window_step=170, reflect_padding=False)": 1e-5,
    f"fn.spectrogram(audio, nfft=441, window_step=80, {RAMP})": 1e-5,
    f"fn.spectrogram(audio, nfft=1024, center_windows=False, {RAMP})": 1e-5,
    "fn.power_spectrum(audio, nfft=65536, power=1)": 1e-5,
    "fn.power_spectrum(spectra, nfft=512)": 1e-5,
    "fn.power_spectrum(spectra, axis=0)": 1e-5,
    "fn.mel_filter_bank(spectra)": 1e-5,
    "fn.mel_filter_bank(spectra, nfilter=40, sample_rate=16000.0, freq_low=125.0, freq_high=7600.0)": 1e-5,
    "fn.mel_filter_bank(fn.spectrogram(audio, layout='tf'), nfilter=23, mel_formula='htk', normalize=False)": 1e-5,
    **{f"fn.mfcc(levels, n_mfcc=13, dct_type={kind}, lifter=22.0)": 1e-5 for kind in (1, 2, 3, 4)},
    **{f"fn.mfcc(levels, axis=1, dct_type={kind}, normalize=True)": 1e-5 for kind in (2, 3, 4)},
    "fn.to_decibels(audio)": 1e-6,
    "fn.to_decibels(audio, multiplier=20.0, reference=0.5, cutoff_db=-70.0)": 1e-6,
    "fn.nonsilent_region(audio)": 0,
    "fn.nonsilent_region(audio, cutoff_db=-20.0, window_length=512)": 0,
    "fn.nonsilent_region(audio, cutoff_db=-30.0, window_length=128, reference_power=0.5)": 0,
    "fn.audio_resample(audio, in_rate=16000.0, out_rate=44100.0)": 1e-3,
    "fn.audio_resample(audio, scale=0.37, quality=90.0)": 1e-3,
    "fn.audio_resample(audio, out_length=30000, quality=0.0, dtype=types.INT16)": 5e-3,
}
# DALI's CPU decoder has VP9, but none of H.264, HEVC and MPEG-4.
READER = "fn.experimental.readers.video({}, enable_timestamps=True, **as_dali)"
VIDEO = [
    READER.format("file_root=root, sequence_length=3, stride=2, step=6, enable_frame_num=True"),
    READER.format(
        "filenames=paths, labels=[5, 3], sequence_length=5, uniform_sample=True, enable_frame_num='sequence'"
    ),
    READER.format("filenames=paths, sequence_length=7, pad_mode='reflect_101', enable_frame_num='sequence'"),
    READER.format("filenames=paths, sequence_length=7, pad_mode='constant', fill_value=[1, 2, 200]"),
    READER.format("file_list=listed, sequence_length=1, enable_frame_num=True"),
    READER.format("file_list=listed, sequence_length=1, enable_frame_num=True, file_list_rounding='all_up'"),
    "fn.decoders.video(encoded, **as_dali)",
    "fn.experimental.decoders.video(encoded, start_frame=9, sequence_length=6, stride=2, pad_mode='edge', **as_dali)",
    "fn.decoders.video(encoded, frames=[11, 2, 2, 40], fill_value=[9], **as_dali)",
    "fn.readers.sequence(file_root=frames, sequence_length=2, stride=2, step=3)",
]


def both(expression, define, count):
    """Pairs of samples, ours and DALI's, after checking their types, shapes and layouts and the epoch's length."""
    results, lengths = [], []
    for library in (pipeflow, dali):
        with library.Pipeline(count, 2, None, seed=1) as pipe:
            outputs = eval(expression, {"fn": library.fn, "types": library.types, "np": np} | define(library))
            pipe.set_outputs(*(outputs if isinstance(outputs, tuple | list) else [outputs]))
        with closing(pipe) if library is pipeflow else pipe:
            results.append([(np.array(batch.at(n)), batch.layout()) for batch in pipe.run() for n in range(count)])
            lengths.append(list(pipe.epoch_size().values()))
    assert lengths[0] == lengths[1]
    for (ours, our_layout), (theirs, layout) in zip(*results, strict=True):
        assert (ours.dtype, ours.shape, our_layout) == (theirs.dtype, theirs.shape, layout)
        yield ours.astype(float), theirs.astype(float)


@pytest.mark.parametrize("expression", AUDIO)
def test_audio(data, tmp_path, expression):
    wav, flac, vorbis = (sorted(map(str, data.glob(f"audio/*/*.{kind}"))) for kind in ("wav", "flac", "ogg"))
    paths = wav + flac
    lines = (
        {"audio_filepath": path, "offset": n / 16, "duration": (n + 1) / 8, "text": f"café {n}"}
        for n, path in enumerate(paths[:6])
    )
    (tmp_path / "m.json").write_text("\n".join(map(json.dumps, lines)))

    def define(library):
        fn = library.fn
        encoded, _ = fn.readers.file(files=paths)
        audio, _ = fn.decoders.audio(encoded, downmix=True)
        spectra = fn.spectrogram(audio)
        levels = fn.to_decibels(fn.mel_filter_bank(spectra, nfilter=40), cutoff_db=-60.0)
        names = {"as_dali": {"antialias": False} if library is pipeflow else {}, "manifest": str(tmp_path / "m.json")}
        return names | {"encoded": encoded, "audio": audio, "spectra": spectra, "levels": levels, "vorbis": vorbis}

    error = max(abs(a - b).max() / (abs(b).max() or 1) for a, b in both(expression, define, len(paths)))
    print(f"{error:.1e}", expression)
    assert error <= AUDIO[expression]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    frames = [moving_picture(3 * n) for n in range(18)]
    paths = [
        str(write_video(root / f"{n}" / "a.mp4", frames[-n:], "libvpx-vp9", g="5", lossless="1")) for n in (12, 18)
    ]
    (root / "list.txt").write_text(f"{paths[0]} 4 0.1 0.22\n{paths[1]} 2 0.3 0.5\n")
    folder = tmp_path_factory.mktemp("frames")
    for n, frame in enumerate(frames):
        (folder / f"{n // 10}").mkdir(exist_ok=True)
        Image.fromarray(frame).save(folder / f"{n // 10}" / f"{n:02}.png")
    return {"root": str(root), "paths": paths, "listed": str(root / "list.txt"), "frames": str(folder)}


@pytest.mark.parametrize("expression", VIDEO)
def test_video(videos, expression):
    def define(library):
        as_dali = {"interpolate_chroma": True} if library is pipeflow else {}
        return videos | {"encoded": library.fn.readers.file(files=videos["paths"])[0], "as_dali": as_dali}

    for ours, theirs in both(expression, define, 6):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)
