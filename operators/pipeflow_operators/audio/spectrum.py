"""From samples to frequencies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, GridKernel, Node, Operator, Ragged, Spec, emit, operator
from pipeflow.types import Array
from pipeflow_operators.arguments import one_of, whole
from pipeflow_operators.audio import long_fft, stft
from pipeflow_operators.audio.common import FLOAT, TwoForms, axis_of, converted, mono_lengths, table

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True, eq=False)
class Spectrogram(TwoForms):
    weights: Array = field(repr=False)
    nfft: int
    step: int
    power: int
    centred: bool
    reflect: bool
    layout: str

    cpu_task = stft.transform_frames

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(FLOAT, 2, self.layout)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return stft.transform_parts, stft.combine_parts

    def compute(self, ctx: Context, signals: Ragged) -> Ragged:
        lengths, window, bins = mono_lengths(ctx, signals), len(self.weights), self.nfft // 2 + 1
        counts = (lengths - (0 if self.centred else window)) // self.step + 1
        counts = np.where(lengths > 0, np.maximum(counts, 0), 0)
        shapes = np.stack([np.full_like(counts, bins), counts], axis=1)
        output = ctx.allocate(shapes if self.layout == "ft" else shapes[:, ::-1].copy(), FLOAT)
        frames = table(stft.FRAMES, ctx.size, length=lengths, frames=counts, window=window, nfft=self.nfft)
        frames["first"], frames["step"] = -(window // 2) * self.centred, self.step
        frames["reflect"], frames["power"] = self.reflect, self.power
        frames["stride_f"], frames["stride_t"] = (counts, 1) if self.layout == "ft" else (1, bins)
        (stft.run_on_gpu if ctx.node.device == "gpu" else stft.run_on_cpu)(ctx, frames, signals, self.weights, output)
        return output


@dataclass(frozen=True)
class PowerSpectrum(Operator):
    nfft: int | None
    axis: int
    power: int

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=FLOAT)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        ndim = node.specs[0].ndim
        if self._suits_kernels(self.nfft or long_fft.UNIT, ndim):
            (long_fft.transform_signal if ndim == 1 else stft.transform_frames).load()

    def _suits_kernels(self, nfft: int, ndim: int) -> bool:
        """NumPy takes the rest: it is slower, but has methods for large prime factors."""
        return self.axis == ndim - 1 and 210**31 % nfft == 0 and (ndim > 1 or nfft % long_fft.UNIT == 0)

    def run_cpu(self, ctx: Context, signals: Ragged) -> Ragged:
        shapes = signals.shapes.copy()
        sizes = shapes[:, self.axis].copy() if self.nfft is None else np.full(ctx.size, self.nfft)
        ctx.require(sizes > 0, lambda i: "an empty signal has no spectrum unless nfft is given")
        shapes[:, self.axis] = sizes // 2 + 1
        output = ctx.allocate(shapes, FLOAT)

        def transform(i: int) -> None:
            spectrum = np.fft.rfft(signals[i], int(sizes[i]), self.axis)
            magnitudes = np.abs(spectrum, out=output[i])
            if self.power == 2:
                magnitudes *= magnitudes

        compiled = np.array([self._suits_kernels(size, shapes.shape[1]) for size in sizes.tolist()])
        if (rows := np.flatnonzero(compiled)).size:
            run = long_fft.run if shapes.shape[1] == 1 else _transform_lines
            run(ctx, signals.take(rows), sizes[rows], self.power, output.take(rows))
        ctx.map(transform, np.flatnonzero(~compiled).tolist())
        return output


def _transform_lines(ctx: Context, signals: Ragged, sizes: Array, power: int, output: Ragged) -> None:
    """The lines along the last axis are unweighted windows of the flat sample."""
    lengths = signals.shapes[:, -1]
    frames = table(stft.FRAMES, len(sizes), length=signals.sizes, frames=signals.shapes[:, :-1].prod(axis=1))
    frames["step"], frames["window"], frames["nfft"] = lengths, np.minimum(lengths, sizes), sizes
    frames["stride_f"], frames["stride_t"], frames["power"] = 1, sizes // 2 + 1, power
    stft.run_on_cpu(ctx, frames, signals, np.ones(frames["window"].max(), FLOAT), output)


@operator(gpu=True)
def spectrogram(
    signal: DataNode,
    /,
    *,
    nfft: int | None = None,
    window_length: int = 512,
    window_step: int = 256,
    window_fn: Sequence[float] | Array | None = None,
    power: int = 2,
    center_windows: bool = True,
    reflect_padding: bool = True,
    layout: Literal["ft", "tf"] = "ft",
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give the spectra of overlapping windows of a one-channel signal: `nfft // 2 + 1` frequencies for each.

    >>> fn.spectrogram(audio, nfft=64, window_length=50, window_step=100)
    >>> fn.spectrogram(audio, window_length=45, power=1, center_windows=False, layout="tf")

    Args:
        nfft: The transform's length, at least `window_length`, which is the default. Small prime factors are fastest.
        window_length: The samples in a window.
        window_step: The samples from one window to the next.
        window_fn: `window_length` weights. By default a Hann window, sampled at `(n + 0.5) / window_length`.
        power: 1 for magnitudes, 2 for their squares.
        center_windows: Centre window t on sample `t * window_step`. Otherwise it starts there, and only whole windows
            count. An empty signal has no windows.
        reflect_padding: Mirror the signal beyond its ends, instead of taking zeros.
        layout: Frequency first, or time first.
    """
    length = whole("window_length", window_length)
    hann = window_fn is None or not np.size(window_fn)
    weights = np.array(np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2 if hann else window_fn, FLOAT)
    if weights.shape != (length,):
        raise ValueError(f"window_fn must have window_length ({length}) values, but has the shape {weights.shape}")
    primitive = Spectrogram(
        weights,
        length if nfft is None else whole("nfft", nfft, length),
        whole("window_step", window_step),
        one_of("power", power, (1, 2)),
        bool(center_windows),
        bool(reflect_padding),
        one_of("layout", layout, ("ft", "tf")),
    )
    return emit(primitive, converted(signal), device=device, name=name)


@operator
def power_spectrum(
    signal: DataNode,
    /,
    *,
    nfft: int | None = None,
    axis: int = -1,
    power: int = 2,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace an axis by the `nfft // 2 + 1` frequencies of its Fourier transform.

    >>> fn.power_spectrum(audio, nfft=1024)

    Args:
        nfft: The axis is cut, or padded with zeros, to this length.
        axis: The axis of time.
        power: 1 for magnitudes, 2 for their squares.
    """
    signal = converted(signal)
    size = None if nfft is None else whole("nfft", nfft)
    primitive = PowerSpectrum(size, axis_of(signal.spec, axis), one_of("power", power, (1, 2)))
    return emit(primitive, signal, device=device, name=name)
