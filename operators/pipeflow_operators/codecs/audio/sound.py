"""Decoding a batch of sounds, for the audio decoder and the readers that decode."""

import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Context, Ragged, Spec, address, saturated
from pipeflow.custom.kernels import Task
from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.arguments import number, whole
from pipeflow_operators.audio import sinc
from pipeflow_operators.audio.common import FLOAT, table
from pipeflow_operators.codecs.audio import sndfile
from pipeflow_operators.codecs.video.container import open_container
from pipeflow_operators.codecs.video.ending import is_cut_short

MAX_SAMPLES = 500_000_000

_DAMAGED = "the audio is cut short or damaged"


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
        sounds = table(sndfile.SOUND, ctx.size, size=sources.sizes, downmix=self.downmix)
        sounds["path" if are_paths else "data"], sounds["verdict"] = sources.addresses, sndfile.FOREIGN
        if sndfile.available():
            sounds["callbacks"] = address(sndfile.callbacks())
            ctx.run(Task(sndfile.inspect, sounds), scratch=sndfile.SCRATCH)
        ctx.require(sounds["verdict"] != sndfile.CUT_SHORT, lambda i: _DAMAGED)
        foreign = np.flatnonzero(sounds["verdict"] == sndfile.FOREIGN).tolist()
        decoded: list[Any] = ctx.map(lambda i: self._by_ffmpeg(sources[i].tobytes(), are_paths), foreign)
        ctx.stop_at_failures()
        for i in foreign:
            samples, rate = decoded[i]
            sounds["info"][i] = len(samples), rate, samples.shape[1], 0, 0, 0

        own_rates, channels = sounds["info"]["rate"].astype(np.float64), sounds["info"]["channels"].astype(np.int64)
        first, counts = _spans(ctx, sounds["info"]["frames"], own_rates, seconds)
        rates = np.where(rates > 0, rates, own_rates)
        lengths, steps = np.ceil(counts * rates / own_rates), own_rates / rates
        sizes = np.maximum(counts, lengths) * channels
        ctx.require(sizes <= self.max_samples, lambda i: self._too_long(f"{sizes[i]:,.0f}"))
        shapes = counts[:, None] if self.downmix else np.stack([counts, channels], axis=1)
        output = ctx.allocate(shapes, self._decoded_type)
        sounds["first"], sounds["count"], sounds["target"] = first, counts, output.addresses
        if sndfile.available():
            reading = Task(sndfile.reading(self._decoded_type), sounds, lambda i: ValueError(_DAMAGED))
            ctx.run(reading, scratch=sndfile.SCRATCH)
        ctx.stop_at_failures()
        for i in foreign:
            part = decoded[i][0][first[i] : first[i] + counts[i]]
            output[i][...] = part.mean(axis=1) if self.downmix else part

        if (steps != 1).any():
            output = sinc.interpolate(ctx, output, lengths, steps, self.quality, self.antialias)
        if self.dtype != FLOAT:
            floats, output = output, ctx.allocate(output.shapes, self.dtype)
            full_scale = -float(np.iinfo(self.dtype).min)
            ctx.map(lambda i: np.copyto(output[i], saturated(np, floats[i] * full_scale, self.dtype)))
        return output, Ragged.dense(rates.astype(FLOAT))

    def _by_ffmpeg(self, source: bytes, is_path: bool) -> tuple[Array, int]:
        """`[time, channels]` and the rate, of what libsndfile cannot read."""
        av = import_extra("av", "formats")

        def opened() -> str | io.BytesIO:
            return os.fsdecode(source[:-1]) if is_path else io.BytesIO(source)

        with open_container(opened()) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise ValueError("the file has no audio that FFmpeg can decode")
            stream, parts, size = container.streams.audio[0], [], 0
            to_floats = av.AudioResampler("flt" if self._decoded_type == FLOAT else "dbl")
            rate, channels = stream.codec_context.sample_rate, stream.codec_context.layout.nb_channels
            for packet in container.demux(stream):
                if packet.is_corrupt:
                    raise ValueError(_DAMAGED)
                for frame in (each for raw in packet.decode() for each in to_floats.resample(raw)):
                    rate, channels = frame.sample_rate, frame.layout.nb_channels
                    parts.append(frame.to_ndarray().reshape(-1, channels))
                    if (size := size + parts[-1].size) > self.max_samples:
                        raise ValueError(self._too_long(f"over {size:,}"))
        if not rate or not channels or is_cut_short(opened()):
            raise ValueError(_DAMAGED)
        return np.concatenate(parts) if parts else np.empty((0, channels), FLOAT), rate

    def _too_long(self, size: str) -> str:
        return f"the audio has {size} samples; the limit, max_samples, is {self.max_samples:,}"


def _spans(ctx: Context, frames: Array, rates: Array, seconds: Array | None) -> tuple[Array, Array]:
    if seconds is None:
        return frames * 0, frames.copy()
    first, counts = np.floor(seconds.T * rates + 1e-6)  # 0.29 * 100 is just under 29
    ctx.require(first <= frames, lambda i: f"the offset is {seconds[i, 0]:g} s, of {frames[i] / rates[i]:g} s of audio")
    return first.astype(np.int64), np.minimum(counts, frames - first).astype(np.int64)
