"""The audio operators against librosa, SciPy and their formulas, on the CPU and on the emulated GPU."""

from collections import defaultdict

import librosa
import numpy as np
import pytest
import scipy.fft
import scipy.signal

from pipeflow import GraphError, SampleError, fn, types
from qa.support.conformance import assert_same, run_on
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating


@pytest.fixture(params=["cpu", "gpu"])
def run(request):
    with emulating(EmulatedDevice()):
        yield lambda *arguments, **settings: run_on(*arguments, device=request.param, **settings)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_close(actual, expected, share=1e-5):
    """Within a share of each sample's largest value."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same([ours], [theirs.astype(np.float32)], share * abs(theirs).max(initial=0))


def hann(length):
    return 0.5 - 0.5 * np.cos(2 * np.pi * (np.arange(length) + 0.5) / length)


@pytest.mark.parametrize(
    ("nfft", "window", "step"),
    [(512, 400, 160), (400, 400, 160), (256, 200, 300), (1024, 1024, 77), (551, 551, 97), (254, 200, 64), (2, 2, 50)],
)
@pytest.mark.parametrize("padding", ["reflect", "constant"])
@pytest.mark.filterwarnings("ignore:n_fft")
def test_spectrogram_is_librosas(run, nfft, window, step, padding):
    signals = [noise(length) for length in (6001, 1111, 701)]
    options = {"nfft": nfft, "window_length": window, "window_step": step, "reflect_padding": padding == "reflect"}
    spectra = (
        librosa.stft(x, n_fft=nfft, win_length=window, hop_length=step, window=hann(window), pad_mode=padding)
        for x in signals
    )
    assert_close(run(lambda x: fn.spectrogram(x, **options), signals), [abs(each) ** 2 for each in spectra])


@pytest.mark.parametrize("nfft", [1, 3, 7, 12, 45, 64, 90])
def test_spectrogram_of_whole_windows_with_own_weights(run, nfft):
    weights, signals = noise(max(nfft - 2, 1)), [noise(400), noise(90, 1), noise(1, 100)]
    options = {"window_length": len(weights), "window_step": 3, "window_fn": weights, "center_windows": False}
    for signal in signals:
        frames = np.lib.stride_tricks.sliding_window_view(signal.ravel(), len(weights))[::3]
        actual = run(lambda x: fn.spectrogram(x, nfft=nfft, power=1, layout="tf", **options), [signal])
        assert_close(actual, [abs(np.fft.rfft(frames * weights, nfft))])


def test_spectrogram_of_signals_shorter_than_the_window(run):
    signals = [noise(length) for length in (1, 2, 5, 0)]
    frames = (np.lib.stride_tricks.sliding_window_view(np.pad(x, 8, "reflect"), 16)[::2] for x in signals[:3])
    expected = [abs(np.fft.rfft(each * hann(16))).T ** 2 for each in frames] + [np.zeros((9, 0))]
    assert_close(run(lambda x: fn.spectrogram(x, window_length=16, window_step=2), signals), expected)
    whole = run(lambda x: fn.spectrogram(x, window_length=16, center_windows=False), signals)
    assert [sample.shape for sample in whole] == [(9, 0)] * 4


def test_a_loud_frame_leaves_silent_ones_silent(run):
    signal = np.zeros(64 * 40, np.float32)
    signal[64 * 20 : 64 * 21] = 1e6 * noise(64)
    (spectra,) = run(lambda x: fn.spectrogram(x, window_length=64, window_step=64, center_windows=False), [signal])
    assert np.flatnonzero(spectra.any(axis=0)).tolist() == [20]


@pytest.mark.parametrize(("nfft", "axis", "power"), [(None, -1, 2), (64, 0, 1), (9, 1, 2), (4096, 1, 2), (4096, 0, 1)])
def test_power_spectrum_is_scipys(nfft, axis, power):
    signals = [noise(30, 17), noise(5, 100), noise(1, 5000)[:, : 5000 if axis else 2]]
    actual = run_on(lambda x: fn.power_spectrum(x, nfft=nfft, axis=axis, power=power), signals)
    assert_close(actual, [abs(scipy.fft.rfft(x.astype(float), nfft, axis)) ** power for x in signals])


@pytest.mark.parametrize(("nfft", "power"), [(None, 2), (512, 2), (1536, 1), (160_256, 2), (2**17, 1)])
def test_power_spectrum_of_whole_signals(nfft, power):
    signals = [noise(length) for length in (512, 70_001, 2560, 1)]
    actual = run_on(lambda x: fn.power_spectrum(x, nfft=nfft, power=power), signals)
    assert_close(actual, [abs(scipy.fft.rfft(x.astype(float), nfft)) ** power for x in signals])


@pytest.mark.parametrize(("formula", "normalize", "low", "high"), [("slaney", True, 0, 0), ("htk", False, 125, 7600)])
@pytest.mark.parametrize("layout", ["ft", "tf", "", "cft"])
@pytest.mark.filterwarnings("ignore:Empty filters")
def test_mel_filter_bank_is_librosas(run, formula, normalize, low, high, layout):
    spectra = [noise(*(2,) * (len(layout) > 2), *shape) ** 2 for shape in ((257, 37), (201, 16), (17, 3), (257, 0))]
    theirs = {"sr": 16000, "n_mels": 40, "fmin": low, "fmax": high or None, "htk": formula == "htk"}
    theirs["norm"] = "slaney" if normalize else None
    expected = [librosa.filters.mel(n_fft=2 * x.shape[-2] - 2, **theirs) @ x for x in spectra]
    if layout == "tf":
        spectra, expected = [x.T for x in spectra], [x.T for x in expected]
    ours = {"nfilter": 40, "freq_low": low, "freq_high": high, "mel_formula": formula, "normalize": normalize}
    assert_close(run(lambda x: fn.mel_filter_bank(x, sample_rate=16000, **ours), spectra, layout=layout), expected)


@pytest.mark.parametrize(("kind", "normalize"), [(1, False), *((kind, n) for kind in (2, 3, 4) for n in (False, True))])
@pytest.mark.parametrize("axis", [0, -1])
def test_mfcc_is_scipys_transform(run, kind, normalize, axis):
    bands = [noise(40, 21), noise(9, 33)]
    whole = (scipy.fft.dct(x, kind, axis=axis, norm="ortho" if normalize else None) / (2 - normalize) for x in bands)
    actual = run(lambda x: fn.mfcc(x, n_mfcc=13, axis=axis, dct_type=kind, normalize=normalize), bands)
    assert_close(actual, [x[:, :13] if axis else x[:13] for x in whole])


def test_liftered_mfcc_is_librosas(run):
    bands = noise(40, 21)
    actual = run(lambda x: fn.mfcc(x, n_mfcc=13, normalize=True, lifter=22), [bands])
    assert_close(actual, [librosa.feature.mfcc(S=bands, n_mfcc=13, lifter=22)])


def test_to_decibels_over_the_whole_range(run):
    values = np.float32([0, -1, np.inf, np.nan, *np.geomspace(1e-30, 1e30, 5001)])
    with np.errstate(all="ignore"):
        expected = np.maximum(20 * np.log10(values.clip(0).astype(float) / 3), -500)
    (actual,) = run(lambda x: fn.to_decibels(x, multiplier=20, reference=3, cutoff_db=-500), [values])
    np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=2e-6)


def test_to_decibels_refers_to_each_samples_largest_value(run):
    powers = [noise(30, 70) ** 2, 1e-3 * noise(2, 3) ** 2]
    actual = run(lambda x: fn.to_decibels(x, cutoff_db=-40), [*powers, np.zeros((1, 2), "f4"), np.zeros((3, 0), "f4")])
    expected = [librosa.power_to_db(x, ref=np.max, top_db=40) for x in powers]
    assert_close(actual, [*expected, np.full((1, 2), -40), np.zeros((3, 0))])


@pytest.mark.parametrize(("border", "before"), [("zero", None), ("clamp", 0), ("reflect", 1)])
@pytest.mark.parametrize("channels", [(), (2,)])
def test_preemphasis_is_a_first_order_filter(run, border, before, channels):
    signals, weights = [noise(300, *channels), noise(2, *channels), noise(0, *channels)], np.float32([0.97, 0.5, 1])
    expected = [scipy.signal.lfilter([1, -w], 1, x, axis=0) for x, w in zip(signals[:2], weights, strict=False)]
    for result, signal, weight in zip(expected, signals, weights, strict=False):
        result[0] -= 0 if before is None else weight * signal[before]
    actual = run(lambda x, w: fn.preemphasis_filter(x, preemph_coeff=w.cpu(), border=border), signals, list(weights))
    assert_close(actual, [*expected, signals[2]])


def test_preemphasis_of_integers_saturates(run):
    actual = run(lambda x: fn.preemphasis_filter(x, preemph_coeff=0.5, dtype=types.INT16), [np.int16([4, -3e4, 3e4])])
    assert_same(actual, [np.int16([2, -30002, 32767])])


@pytest.mark.parametrize(("window", "cutoff", "reference"), [(64, -60, None), (1, -3, None), (500, -20, 0.01)])
def test_nonsilent_region_follows_its_definition(run, window, cutoff, reference):
    envelopes = [np.repeat(levels, 700) for levels in ([0, 1e-4, 1, 0, 0.5, 9e-4, 0], [1, 0], [0, 1], [1e-3], [0])]
    signals = [(noise(len(e)) * e).astype(np.float32) for e in envelopes] + [noise(5), noise(0)]
    options = {"window_length": window, "cutoff_db": cutoff, "reference_power": reference}
    for signal, begin, length in zip(signals, *run(lambda x: fn.nonsilent_region(x, **options), signals), strict=True):
        size = min(window, len(signal))
        squares = signal.astype(float) ** 2
        power = np.array([squares[max(n - size, 0) : n].sum() / size for n in range(1, len(signal) + 1)])
        loud = np.flatnonzero(power >= (reference or power.max(initial=0)) * 10 ** (cutoff / 10))
        assert (begin, begin + length) == ((max(loud[0] - size + 1, 0), loud[-1] + 1) if len(loud) else (0, 0))
        assert (begin.dtype, begin.shape) == (np.int32, ())


def tones(hertz, rate, length):
    return np.sin(2 * np.pi * np.multiply.outer(np.arange(length) / rate, hertz)).astype(np.float32)


@pytest.mark.parametrize(("old", "new"), [(16000, 44100), (44100, 16000), (16000, 15999), (16000, 16000)])
@pytest.mark.parametrize("antialias", [False, True])
def test_resampled_tones_are_the_tones_at_the_new_rate(run, old, new, antialias):
    (actual,) = run(
        lambda x: fn.audio_resample(x, in_rate=old, out_rate=new, antialias=antialias), [tones([440, 4000], old, 1001)]
    )
    assert actual.shape == (-(-1001 * new // old), 2)
    np.testing.assert_allclose(actual[50:-50], tones([440, 4000], new, len(actual))[50:-50], atol=1e-3)


def test_antialias_removes_what_the_new_rate_cannot_hold(run):
    signals = [tones(12000, 44100, 3000)]
    (kept,), (removed,) = run(lambda x: [fn.audio_resample(x, scale=0.3, antialias=a) for a in (False, True)], signals)
    assert kept[50:-50].std() > 0.7 and removed[50:-50].std() < 1e-4


def test_each_sample_has_its_own_length_and_filter(run):
    signals, lengths = [tones(5, 1000, 1000)] * 3 + [noise(0)], [np.int32(n) for n in (250, 1000, 1700, 0)]
    actual = run(lambda x, n: fn.audio_resample(x, out_length=n.cpu(), antialias=True), signals, lengths)
    assert [len(sample) for sample in actual] == lengths
    for sample in actual[:3]:
        np.testing.assert_allclose(sample[30:-30], tones(5, len(sample), len(sample))[30:-30], atol=1e-3)
    assert_same(actual[1:2], signals[1:2])


def test_resampling_maps_the_ranges_of_types(run):
    unit = np.float32([-1, -0.2, 1])
    for dtype, stored in ((types.UINT8, np.uint8([0, 102, 255])), (types.INT16, np.int16([-32767, -6553, 32767]))):
        assert_same(run(lambda x, dtype=dtype: fn.audio_resample(x, scale=1, dtype=dtype), [unit]), [stored])
        assert_close(run(lambda x: fn.audio_resample(x, scale=1, dtype=types.FLOAT), [stored]), [unit], 1e-4)


@pytest.mark.parametrize("layout", ["ft", "tf"])
def test_spec_augment_hides_uniform_runs(run, layout):
    ones = [np.ones((12, 40) if layout == "ft" else (40, 12), np.float32)] * 600
    options = {"freq_masks": 1, "freq_width": 3, "time_masks": 1, "time_fraction": 0.1, "fill_value": -7}
    samples = np.array(run(lambda x: fn.spec_augment(x, **options), ones, layout=layout))
    hidden = (samples if layout == "ft" else samples.swapaxes(1, 2)) == -7
    bands, frames = hidden.all(axis=2), hidden.all(axis=1)
    assert (hidden == bands[:, :, None] | frames[:, None]).all() and set(samples.ravel()) == {1, -7}
    for flags, widest in ((bands, 3), (frames, 4)):
        assert (np.diff(flags, prepend=False, append=False).sum(axis=1) <= 2).all() and flags.any(axis=0).all()
        np.testing.assert_allclose(np.bincount(flags.sum(axis=1)) / 600, [1 / (widest + 1)] * (widest + 1), atol=0.06)


def test_time_warp_moves_one_frame_and_keeps_the_ends(run):
    ramps = [np.tile(np.arange(frames, dtype=np.float32), (2, 1)) for frames in (*[30] * 200, 8, 1, 0)]
    actual = run(lambda x: fn.spec_augment(x, freq_masks=0, time_masks=0, time_warp=3), ramps)
    shifts = set()
    for warped, ramp in zip(actual[:200], ramps, strict=False):
        knee = abs(warped[0] - ramp[0]).argmax()
        np.testing.assert_allclose(warped[1], np.interp(ramp[0], [0, knee, 29], [0, warped[0, knee], 29]), atol=1e-4)
        shifts.add(round(warped[0, knee] - knee, 3))
    assert shifts == set(range(-3, 4))
    assert_same(actual[200:], ramps[200:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("fn.spectrogram(x, nfft=256)", "nfft must be an integer of at least 512"),
        ("fn.spectrogram(x, window_fn=[1, 2])", "window_fn must have"),
        ("fn.spectrogram(x, window_step=0)", "window_step"),
        ("fn.spectrogram(x, power=3)", "power must be one of 1, 2"),
        ("fn.power_spectrum(x, axis=1)", "axis 1"),
        ("fn.mel_filter_bank(x, sample_rate=8000, freq_high=8000)", "freq_high .* to 4000"),
        ("fn.mel_filter_bank(x, sample_rate=x)", "sample_rate must be a constant"),
        ("fn.mfcc(x, dct_type=1, normalize=True)", "dct_type"),
        ("fn.to_decibels(x, reference=-1)", "reference"),
        ("fn.preemphasis_filter(x, border='wrap')", "border"),
        ("fn.audio_resample(x, in_rate=8000)", "in_rate with out_rate"),
        ("fn.audio_resample(x, scale=0)", "scale"),
        ("fn.audio_resample(x, scale=2, quality=101)", "quality"),
        ("fn.spec_augment(x)", "must be a spectrogram"),
    ],
)
def test_a_bad_argument_is_named_while_tracing(call, message):
    with pytest.raises(GraphError, match=message):
        run_on(lambda x: eval(call, {"fn": fn, "x": x}), [noise(9)])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (fn.spectrogram, "downmix"),
        (fn.nonsilent_region, "downmix"),
        (fn.mfcc, "at least 2 values"),
    ],
)
def test_a_bad_sample_fails_with_its_cause(graph, message):
    with pytest.raises(SampleError, match=message):
        run_on(graph, defaultdict(lambda: noise(9, 1), {0: noise(1, 2) if graph is fn.mfcc else noise(9, 2)}))
