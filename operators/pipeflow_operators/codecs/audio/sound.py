"""Decoding a batch of sounds, for the audio decoder and the readers that decode."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Context, Ragged, Spec, address, saturated
from pipeflow.custom.kernels import Task
from pipeflow.types import Array
from pipeflow_operators.arguments import number, whole
from pipeflow_operators.audio import sinc
from pipeflow_operators.audio.common import FLOAT, table
from pipeflow_operators.codecs.audio import sndfile, survey
from pipeflow_operators.codecs.audio.whole import DAMAGED, Recording, decode_whole, too_long

MAX_SAMPLES = 500_000_000


@dataclass(frozen=True)
class SoundDecoding:
    dtype: np.dtype[Any]
    downmix: bool
    resamples: bool
    quality: float
    antialias: bool
    max_samples: int

    def __post_init__(self) -> None:
        if self.dtype not in (np.int16, np.int32, np.float32):
            raise ValueError(f"dtype must be INT16, INT32 or FLOAT, not {self.dtype}")
        number("quality", self.quality, lambda quality: 0 <= quality <= 100, "from 0 to 100")
        whole("max_samples", self.max_samples)

    @property
    def specs(self) -> tuple[Spec, Spec]:
        return Spec(self.dtype, 1 if self.downmix else 2), Spec(FLOAT, 0)

    @property
    def _decoded_type(self) -> np.dtype[Any]:
        return np.dtype(np.float64) if self.dtype == np.int32 and not self.resamples else FLOAT

    def prepare(self) -> None:
        if sndfile.available():
            sndfile.callbacks()
            sndfile.inspect.load()
            sndfile.reading(self._decoded_type).load()
        if self.resamples:
            sinc.interpolate_signal.load()

    def run(
        self, ctx: Context, sources: Ragged, rates: Array, *, are_paths: bool = False, seconds: Array | None = None
    ) -> tuple[Ragged, Ragged]:
        """The sounds and their rates, from files' bytes or from their zero-terminated paths.

        A rate of 0 keeps the file's. `seconds` gives each sample a start and a duration, which may be infinite.
        """
        seconds = np.tile([0, np.inf], (ctx.size, 1)) if seconds is None else seconds
        sounds = table(survey.SOUND, ctx.size, size=sources.sizes, downmix=self.downmix)
        sounds["since"], sounds["until"] = seconds[:, 0], seconds.sum(axis=1)
        sounds["path" if are_paths else "data"], sounds["verdict"] = sources.addresses, survey.FOREIGN
        if sndfile.available():
            sounds["callbacks"] = address(sndfile.callbacks())
            ctx.run(Task(sndfile.inspect, sounds), scratch=sndfile.SCRATCH)
        foreign = np.flatnonzero(sounds["verdict"] == survey.FOREIGN).tolist()
        decoded: list[Any] = ctx.map(lambda i: self._whole(sources[i].tobytes(), are_paths), foreign)
        ctx.stop_at_failures()
        cut_short = sounds["verdict"] == survey.CUT_SHORT
        for i in foreign:
            samples, rate, cut_short[i], _ = decoded[i]
            sounds["info"][i] = len(samples), rate, samples.shape[1], 0, 0, 0

        own_rates, channels = sounds["info"]["rate"].astype(np.float64), sounds["info"]["channels"].astype(np.int64)
        first, counts = _spans(ctx, sounds["info"]["frames"], own_rates, seconds, cut_short)
        for i in foreign:
            if any(start < first[i] + counts[i] and first[i] < end for start, end in decoded[i].lost):
                ctx.fail(i, ValueError(DAMAGED))
        rates = np.where(rates > 0, rates, own_rates)
        lengths, steps = np.ceil(counts * rates / own_rates), own_rates / rates
        sizes = np.maximum(counts, lengths) * channels
        ctx.require(sizes <= self.max_samples, lambda i: too_long(f"{sizes[i]:,.0f}", self.max_samples))
        shapes = counts[:, None] if self.downmix else np.stack([counts, channels], axis=1)
        output = ctx.allocate(shapes, self._decoded_type)
        sounds["first"], sounds["count"], sounds["target"] = first, counts, output.addresses
        if sndfile.available():
            reading = Task(sndfile.reading(self._decoded_type), sounds, lambda i: ValueError(DAMAGED))
            ctx.run(reading, scratch=sndfile.SCRATCH)
        ctx.stop_at_failures()
        for i in foreign:
            part = decoded[i].samples[first[i] : first[i] + counts[i]]
            output[i][...] = part.mean(axis=1) if self.downmix else part

        if (steps != 1).any():
            output = sinc.interpolate(ctx, output, lengths, steps, self.quality, self.antialias)
        if self.dtype != FLOAT:
            floats, output = output, ctx.allocate(output.shapes, self.dtype)
            full_scale = -float(np.iinfo(self.dtype).min)
            ctx.map(lambda i: np.copyto(output[i], saturated(np, floats[i] * full_scale, self.dtype)))
        return output, Ragged.dense(rates.astype(FLOAT))

    def _whole(self, source: bytes, is_path: bool) -> Recording:
        return decode_whole(os.fsdecode(source[:-1]) if is_path else source, self._decoded_type, self.max_samples)


def _spans(ctx: Context, frames: Array, rates: Array, seconds: Array, cut_short: Array) -> tuple[Array, Array]:
    first, counts = np.floor(seconds.T * rates + 1e-6)  # 0.29 * 100 is just under 29
    ctx.require(~cut_short | (first + counts <= frames), lambda i: DAMAGED)
    ctx.require(first <= frames, lambda i: f"the offset is {seconds[i, 0]:g} s, of {frames[i] / rates[i]:g} s of audio")
    return first.astype(np.int64), np.minimum(counts, frames - first).astype(np.int64)
