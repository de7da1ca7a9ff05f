"""Changing the sample rate."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    GridKernel,
    Node,
    PerSample,
    Ragged,
    Spec,
    between,
    emit,
    operator,
    positive,
    require_nodes,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.arguments import number
from pipeflow_operators.audio import sinc
from pipeflow_operators.audio.common import FLOAT, GivesRate, TwoForms, converted, time_first

MAX_LENGTH = 2**31 - 1


@dataclass(frozen=True)
class Resample(TwoForms):
    quality: float
    antialias: bool
    source_type: np.dtype[Any] = FLOAT
    target_type: np.dtype[Any] = FLOAT

    cpu_task = sinc.interpolate_signal
    rules: ClassVar[Mapping[str, Argument]] = {
        "in_rate": positive(),
        "out_rate": positive(),
        "scale": between(1 / sinc.MAX_RATIO, sinc.MAX_RATIO),
        "out_length": Argument(1, lambda n: (n >= 0) & (n <= MAX_LENGTH) & (n % 1 == 0), "a whole number of samples"),
    }

    def __post_init__(self) -> None:
        number("quality", self.quality, lambda quality: 0 <= quality <= 100, "from 0 to 100")

    def infer(self, *inputs: Spec) -> Spec:
        return time_first(inputs[0])

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [sinc.interpolate_cell]

    def compute(self, ctx: Context, signals: Ragged, **given: Array) -> Ragged:
        have = signals.shapes[:, 0]
        if "out_length" in given:
            lengths = given["out_length"]
            ctx.require((have > 0) | (lengths == 0), lambda i: "an empty signal cannot be given a length")
            steps = np.where(lengths > 0, have / np.maximum(lengths, 1), 1)
        else:
            old, new = (1, given["scale"]) if "scale" in given else (given["in_rate"], given["out_rate"])
            old, new = (np.asarray(rate, FLOAT).astype(np.float64) for rate in (old, new))  # for DALI's lengths
            lengths, steps = np.ceil(have * new / old), old / new
        ctx.require(lengths <= MAX_LENGTH, lambda i: f"{lengths[i]:,.0f} samples are more than {MAX_LENGTH:,}")
        (bias_in, scale_in), (bias_out, scale_out) = _full_scale(self.source_type), _full_scale(self.target_type)
        mapping = bias_in, scale_out / scale_in, bias_out
        return sinc.interpolate(ctx, signals, lengths, steps, self.quality, self.antialias, mapping)


def _full_scale(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The value of silence, and how far the loudest sound lies from it."""
    top = np.iinfo(dtype).max if dtype.kind in "iu" else 1
    return (top / 2, top / 2) if dtype.kind == "u" else (0, top)


@operator(gpu=True)
def audio_resample(
    signal: DataNode,
    /,
    *,
    in_rate: PerSample[float] | None = None,
    out_rate: PerSample[float] | None = None,
    scale: PerSample[float] | None = None,
    out_length: PerSample[int] | None = None,
    quality: float = 50.0,
    antialias: bool = False,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Resample a signal of shape (time,) or (time, channels). Give the two rates, or `scale`, or `out_length`.

    >>> fn.audio_resample(audio, in_rate=16000, out_rate=11025, antialias=True)
    >>> fn.audio_resample(audio, scale=fn.random.uniform(range=(0.9, 1.1)), quality=0)

    Args:
        scale: `out_rate / in_rate`. The new length is rounded up.
        out_length: The new length.
        quality: From 0 to 100, for a sinc with 3 to 64 zero crossings on each side; 50 has 16.
        antialias: When lowering the rate, remove the frequencies that it cannot hold. Otherwise they fold back.
        dtype: The output's type, by default the input's. An integer type's whole range stands for -1 to 1.
    """
    require_nodes(signal)
    ways = (in_rate is not None) + (scale is not None) + (out_length is not None)
    if ways != 1 or (in_rate is None) != (out_rate is None):
        raise ValueError("give in_rate with out_rate, or scale, or out_length")
    target = signal.spec.dtype if dtype is None else as_dtype(dtype)
    primitive = Resample(quality, bool(antialias), signal.spec.dtype, target)
    given = {"in_rate": in_rate, "out_rate": out_rate, "scale": scale, "out_length": out_length}
    return converted(emit(primitive, converted(signal), device=device, name=name, **given), target)


@operator(gpu=True, hints=["resample_hint"], passes={"resample_rate": "out_rate"})
def resample(
    signal: DataNode,
    /,
    *,
    resample_rate: PerSample[float],
    in_rate: PerSample[float] | None = None,
    quality: float = 50.0,
    antialias: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """`audio_resample` under rocAL's name, from the rate at which the signal was decoded.

    >>> fn.resample(audio, resample_rate=12000, in_rate=16000)

    Args:
        resample_rate: The new rate.
        in_rate: The present rate, for a signal that pipeflow did not decode or that has been resampled since.
    """
    require_nodes(signal)
    old = _decoded_rate(signal) if in_rate is None else in_rate
    return audio_resample(
        signal, in_rate=old, out_rate=resample_rate, quality=quality, antialias=antialias, device=device, name=name
    )


def _decoded_rate(signal: DataNode) -> DataNode:
    node = signal.node
    while not isinstance(node.operator, GivesRate):
        if not node.inputs or isinstance(node.operator, Resample):
            raise ValueError("give in_rate: the signal is not at a rate that an audio decoder gave")
        node = node.inputs[0].node
    return DataNode(node, 1)
