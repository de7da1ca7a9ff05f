"""Encoded sound to samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pipeflow import types
from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Node,
    Operator,
    PerSample,
    Ragged,
    Spec,
    between,
    emit_all,
    operator,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.audio.common import GivesRate
from pipeflow_operators.codecs.audio.sound import MAX_SAMPLES, SoundDecoding

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True)
class AudioDecoder(Operator, GivesRate):
    decoding: SoundDecoding

    rules: ClassVar[Mapping[str, Argument]] = {"sample_rate": between(0, 10**9)}
    phase = "decode"

    def infer(self, *inputs: Spec) -> tuple[Spec, Spec]:
        if not inputs[0].is_bytes:
            raise ValueError(f"the input must be the bytes of a file (uint8, 1-d), not {inputs[0]}")
        return self.decoding.specs

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        self.decoding.prepare()

    def run_cpu(self, ctx: Context, encoded: Ragged, sample_rate: Array) -> tuple[Ragged, Ragged]:
        return self.decoding.run(ctx, encoded, sample_rate)


@operator(name="decoders.audio")
def audio(
    encoded: DataNode,
    /,
    *,
    dtype: DataType = types.FLOAT,
    downmix: bool = False,
    sample_rate: PerSample[float] | None = 0.0,
    quality: float = 50.0,
    antialias: bool = True,
    max_samples: int = MAX_SAMPLES,
    device: DeviceName | None = None,
    name: str | None = None,
) -> tuple[DataNode, DataNode]:
    """Decode WAV, FLAC, Ogg, MP3, M4A or a video's sound to (time, channels), and give its rate as a float32 scalar.

    The content decides the format. Files that were joined end to end are read as one, at the rate and with the
    channels of the first. An M4A has the length that it states, without the encoder's padding.

    >>> fn.decoders.audio(fn.readers.file(file_root=f"{data}/sounds")[0], downmix=True, sample_rate=11025)

    Args:
        dtype: FLOAT, from -1 to 1, or INT16 or INT32, over their whole range.
        downmix: Average the channels, which gives the shape (time,).
        sample_rate: Resample to this rate, unless it is 0.
        quality: Of the resampling; see `audio_resample`.
        antialias: When lowering the rate, remove the frequencies that it cannot hold.
        max_samples: A file with more samples, over all channels and at either rate, fails.
    """
    resamples = isinstance(sample_rate, DataNode) or bool(sample_rate)
    decoding = SoundDecoding(as_dtype(dtype), bool(downmix), resamples, quality, bool(antialias), max_samples)
    wanted = sample_rate if resamples else 0
    samples, rate = emit_all(AudioDecoder(decoding), encoded, sample_rate=wanted, device=device, name=name)
    return samples, rate
