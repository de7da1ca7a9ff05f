"""Mel bands and cepstral coefficients."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeflow.custom import DataNode, DeviceName, emit, operator
from pipeflow.types import Array
from pipeflow_operators.arguments import number, one_of, whole
from pipeflow_operators.audio.common import axis_of, converted
from pipeflow_operators.audio.projection import Projection

# Slaney's scale is linear up to 15 mels at 1 kHz. Above that, 27 mels are a factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_PER_MEL = 1000, 15, np.log(6.4) / 27


@dataclass(frozen=True)
class MelFilterBank(Projection):
    filters: int
    sample_rate: float
    low: float
    high: float
    formula: str
    normalize: bool

    def matrix(self, size: int) -> Array:
        corners = self._corners()[:, None]
        below, peak, above = corners[:-2], corners[1:-1], corners[2:]
        hertz = np.linspace(0, self.sample_rate / 2, size)
        triangles = np.minimum((hertz - below) / (peak - below), (above - hertz) / (above - peak)).clip(0)
        return np.asarray(triangles * 2 / (above - below) if self.normalize else triangles)

    def _corners(self) -> Array:
        """Frequencies that are evenly spaced in mels."""
        if self.formula == "htk":
            return np.geomspace(700 + self.low, 700 + self.high, self.filters + 2) - 700
        ends = np.array([self.low, self.high]) / _KNEE_HERTZ
        low, high = ends.clip(max=1) * _KNEE_MELS + np.log(ends.clip(1)) / _LOG_PER_MEL
        mels = np.linspace(low, high, self.filters + 2)
        return _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_PER_MEL))


@dataclass(frozen=True)
class Cepstrum(Projection):
    coefficients: int
    kind: int
    normalize: bool
    lifter: float

    def matrix(self, size: int) -> Array:
        k, n = np.arange(min(self.coefficients, size))[:, None], np.arange(size)
        angles = np.pi * (k + 0.5 * (self.kind in (3, 4))) * (n + 0.5 * (self.kind in (2, 4)))
        cosines = np.cos(angles / (size - (self.kind == 1)))
        if self.kind == 1:
            cosines[:, [0, -1]] /= 2
        if self.kind == 2 and self.normalize:
            cosines[0] /= np.sqrt(2)
        if self.kind == 3:
            cosines[:, 0] /= np.sqrt(2) if self.normalize else 2
        if self.lifter:
            cosines *= 1 + self.lifter / 2 * np.sin(np.pi * (k + 1) / self.lifter)
        return np.asarray(cosines * np.sqrt(2 / size) if self.normalize else cosines)


@operator(gpu=True)
def mel_filter_bank(
    spectrogram: DataNode,
    /,
    *,
    nfilter: int = 128,
    sample_rate: float = 44100.0,
    freq_low: float = 0.0,
    freq_high: float = 0.0,
    mel_formula: Literal["slaney", "htk"] = "slaney",
    normalize: bool = True,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Sum frequencies into triangular mel bands. The axis is "f" in the layout, or else the last but one.

    >>> fn.mel_filter_bank(fn.spectrogram(audio, window_length=64), nfilter=8, sample_rate=16000)

    Args:
        nfilter: The number of bands.
        sample_rate: The signal's, in hertz. The axis runs from 0 to half of it.
        freq_low: Where the first band starts.
        freq_high: Where the last band ends; 0 means half of `sample_rate`.
        mel_formula: Linear below 1 kHz and logarithmic above ("slaney"), or `log(1 + hertz / 700)` ("htk").
        normalize: Give each triangle an area of 1, instead of a height of 1.
    """
    spectrogram = converted(spectrogram)
    layout, ndim = spectrogram.spec.layout, spectrogram.spec.ndim
    if not ndim or (layout and "f" not in layout):
        raise ValueError(f'the input needs a frequency axis, "f", but is {spectrogram.spec}')
    top = number("sample_rate", sample_rate, lambda rate: rate > 0, "positive") / 2
    high = number("freq_high", freq_high, lambda hertz: 0 <= hertz <= top, f"from 0 to {top:g}") or top
    low = number("freq_low", freq_low, lambda hertz: 0 <= hertz < high, f"from 0 to below {high:g}")
    axis = layout.index("f") if layout else max(ndim - 2, 0)
    formula = one_of("mel_formula", mel_formula, ("slaney", "htk"))
    primitive = MelFilterBank(axis, whole("nfilter", nfilter), 2 * top, low, high, formula, bool(normalize))
    return emit(primitive, spectrogram, device=device, name=name)


@operator(gpu=True)
def mfcc(
    bands: DataNode,
    /,
    *,
    n_mfcc: int = 20,
    axis: int = 0,
    dct_type: int = 2,
    normalize: bool = False,
    lifter: float = 0.0,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give the first coefficients of a cosine transform along the bands of a log-mel spectrogram.

    >>> fn.mfcc(fn.spectrogram(audio, window_length=64, layout="tf"), n_mfcc=5, axis=1, lifter=22)

    Args:
        n_mfcc: How many to keep, at most.
        axis: The axis of the bands.
        dct_type: From 1 to 4. Without `normalize`, the values are half of `scipy.fft.dct`'s.
        normalize: Make the transform orthonormal. Not for type 1.
        lifter: Unless it is 0, multiply coefficient k by `1 + lifter / 2 * sin(pi * (k + 1) / lifter)`.
    """
    bands, kind = converted(bands), one_of("dct_type", dct_type, (1, 2, 3, 4))
    if kind == 1 and normalize:
        raise ValueError("normalize needs a dct_type of 2, 3 or 4")
    count = whole("n_mfcc", n_mfcc)
    primitive = Cepstrum(axis_of(bands.spec, axis), count, kind, bool(normalize), number("lifter", lifter))
    return emit(primitive, bands, device=device, name=name)
