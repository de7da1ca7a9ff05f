"""Decoding whole, through Python, what cannot be left to libsndfile: other codecs, joined files and damage."""

import io
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs.audio import mpeg
from pipeflow_operators.codecs.video.container import open_container
from pipeflow_operators.codecs.video.framing import UNKNOWN_SIZE, find_damage

DAMAGED = "the audio is cut short or damaged"

_FLAC_START, _OGG_START = re.compile(rb"fLaC[\0\x80]\0\0\x22"), re.compile(rb"OggS\0(?=([\0-\7]))")
_OTHER_STARTS = [  # of RF64, W64, CAF, AU, TTA, FLV and ASF: too long for samples to look like
    re.compile(start, re.DOTALL)
    for start in (
        *(rb"RF64....WAVEds64", rb"riff\x2e\x91\xcf\x11", rb"caff\0\x01\0\0desc", rb"\.snd\0\0.{6}\0\0\0"),
        *(rb"TTA1\x01\0.\0.\0", rb"FLV\x01.\0\0\0\x09", rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"),
    )
]
_NOT_MPEG = (b"RIFF", b"FORM", b"OggS", b"\x0b\x77")  # what a tag must not make FFmpeg take for an MP3
_RESUME = ("aac", "alac", "flac")  # after a lost packet, other codecs come back late or at the wrong time
_CHUNKED = ("wav", "w64", "aiff", "au", "caf")  # FFmpeg calls their last packet corrupt if it does not know the length
_STATE_THEIR_LENGTH = ("flac", "wv", "tta")
_BLOCK_HEADER = 16  # the most bytes between a packet's position and its data
_RECOVERY = 4  # the packets after a lost one that still depend on it


class Recording(NamedTuple):
    samples: Array  # [time, channels]
    rate: int
    cut_short: bool  # whether what follows the samples is lost
    lost: list[tuple[int, int]]  # spans of the samples that could not be decoded


def too_long(size: str, limit: int) -> str:
    return f"the audio has {size} samples; the limit, max_samples, is {limit:,}"


def decode_whole(source: str | bytes, dtype: np.dtype[Any], max_samples: int) -> Recording:
    """Joined files all take the rate and the channels of the first."""
    if isinstance(source, str) and not stat.S_ISREG(os.stat(source).st_mode):
        raise ValueError("not a regular file")
    sound = _Sound(dtype, max_samples)
    try:
        for data in _joined_files(_untagged(Path(source).read_bytes() if isinstance(source, str) else source)):
            if not (data.startswith(b"OggS") and _by_libsndfile(data, sound)):
                _by_ffmpeg(data, sound)
    except _Broken:
        return sound.recording(cut_short=True)
    return sound.recording(cut_short=False)


class _Broken(Exception):
    """Nothing further can be given its place in time."""


class _Sound:
    """Collects samples."""

    def __init__(self, dtype: np.dtype[Any], max_samples: int) -> None:
        self.dtype, self.max_samples = dtype, max_samples
        self.rate = self.channels = self.length = 0
        self.parts: list[Array] = []
        self.lost: list[tuple[int, int]] = []

    def expect(self, count: int) -> None:
        if (size := (self.length + count) * self.channels) > self.max_samples:
            raise ValueError(too_long(f"over {size:,}", self.max_samples))

    def add(self, samples: Array) -> None:
        self.expect(len(samples))
        self.parts.append(samples)
        self.length += len(samples)

    def add_frames(self, frames: Iterable[Any]) -> None:
        av = import_extra("av", "formats")
        for (_, rate, layout), run in itertools.groupby(frames, lambda f: (f.format.name, f.sample_rate, f.layout)):
            self.rate, self.channels = self.rate or rate, self.channels or layout.nb_channels
            layout = layout if layout.nb_channels == self.channels else f"{self.channels}c"
            converter = av.AudioResampler("flt" if self.dtype == np.float32 else "dbl", layout, self.rate)
            for frame in itertools.chain(run, [None]):
                for converted in converter.resample(frame):
                    self.add(converted.to_ndarray().reshape(-1, self.channels))

    def lose(self, seconds: float) -> None:
        count = round(seconds * self.rate)
        if count <= 0:
            raise _Broken
        self.expect(count)
        self.lost.append((self.length, self.length + (1 + _RECOVERY) * count))
        self.add(np.zeros((count, self.channels), self.dtype))

    def distrust_last(self) -> None:
        if self.parts:
            self.lost.append((self.length - len(self.parts[-1]), self.length))

    def trim(self, count: int) -> None:
        """Take off the encoder's padding, which is less than its last packet."""
        if self.parts and 0 < count < len(self.parts[-1]):
            self.parts[-1], self.length = self.parts[-1][:-count], self.length - count

    def recording(self, cut_short: bool) -> Recording:
        if not self.rate or not self.channels:
            raise ValueError(DAMAGED)
        samples = np.concatenate([np.empty((0, self.channels), self.dtype), *self.parts])
        return Recording(samples, self.rate, cut_short, self.lost)


def _untagged(data: bytes) -> bytes:
    start = 0
    while data.startswith(b"ID3", start):
        start += mpeg.id3_size(int.from_bytes(data[start + 6 : start + 10]))
    return data[start:] if data.startswith(_NOT_MPEG, start) else data


def _joined_files(data: bytes) -> list[bytes]:
    starts = [0]
    if data.startswith(b"OggS"):  # a file starts with a first page for each of its streams
        pages = [(page.start(), page[1][0] & 2) for page in _OGG_START.finditer(data)]
        starts += [at for (_, before), (at, first) in itertools.pairwise(pages) if first and not before]
    elif data.startswith((b"RIFF", b"FORM")) and data[8:12] != b"AVI ":
        order: Any = "little" if data.startswith(b"RIFF") else "big"
        while data.startswith(data[:4], end := starts[-1] + 8 + int.from_bytes(data[starts[-1] + 4 :][:4], order)):
            starts.append(end)
    elif data[4:8] == b"ftyp":
        at = 0
        while (length := int.from_bytes(data[at : at + 4])) >= 8:
            starts += [at] * (at > 0 and data[at + 4 : at + 8] == b"ftyp")
            at += length
    elif data.startswith((b"fLaC", b"ID3")):
        starts += [start.start() for start in _FLAC_START.finditer(data)][1:]
    elif signature := next((start for start in _OTHER_STARTS if start.match(data)), None):
        starts = [start.start() for start in signature.finditer(data)]
    return [data[start:end] for start, end in itertools.pairwise([*starts, len(data)])]


def _by_libsndfile(data: bytes, sound: _Sound) -> bool:
    """Ogg streams get the rate and the values that they have on their own. FFmpeg gives all Opus at 48 kHz."""
    soundfile = import_extra("soundfile", "formats")
    holes, cut_short = find_damage(io.BytesIO(data))
    try:
        with soundfile.SoundFile(io.BytesIO(data[: holes[0]] if holes else data)) as file:
            own = file.samplerate, file.channels
            if file.frames >= 2**62 or (sound.rate and own != (sound.rate, sound.channels)):
                return False
            sound.rate, sound.channels = own
            sound.expect(file.frames)
            sound.add(file.read(dtype=sound.dtype.name, always_2d=True))
    except soundfile.LibsndfileError:
        return False
    if holes or cut_short:
        raise _Broken
    return True


def _by_ffmpeg(data: bytes, sound: _Sound) -> None:
    holes, cut_short = find_damage(io.BytesIO(data))
    is_unfilled = data.startswith(b"RF64") and not any(data[20:36])  # FFmpeg itself knows only a plain WAV's zeros
    container = open_container(io.BytesIO(data), ignore_length=str(int(is_unfilled)))
    if (kind := container.format.name) in ("mp3", "aac"):
        container.close()
        data, cut_short = mpeg.bare_frames(data)
        container = open_container(io.BytesIO(data), kind)
    with container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise ValueError("the file has no audio that FFmpeg can decode")
        stream, before = container.streams.audio[0], sound.length
        sound.add_frames(_frames(stream, sound, holes[0] if holes else 2**63))
        if not sound.rate:
            sound.rate, sound.channels = stream.codec_context.sample_rate, stream.codec_context.layout.nb_channels
        surplus = sound.length - before - round((stream.duration or 0) * stream.time_base * sound.rate)
        if kind.startswith("mov") and stream.codec_context.codec.lossy and stream.duration:
            sound.trim(surplus)
    if holes or cut_short or (kind in _STATE_THEIR_LENGTH and surplus < -1) or _lacks_data(data, kind):
        raise _Broken


def _lacks_data(data: bytes, kind: str) -> bool:
    if kind not in ("wav", "caf"):
        return False
    start = data.find(b"data") + (8 if kind == "wav" else 12)
    stated = int.from_bytes(data[start - 4 : start], "little" if kind == "wav" else "big")
    return len(data) - start < stated < UNKNOWN_SIZE


def _frames(stream: Any, sound: _Sound, end: int) -> Iterator[Any]:
    """Of the packets before byte `end`. One that cannot be decoded leaves a gap, if the container says how long."""
    av = import_extra("av", "formats")
    decoder, kind = stream.codec_context, stream.container.format.name
    decoder.options = {"err_detect": "crccheck+explode"}
    may_be_zeros = kind in _CHUNKED or decoder.name.startswith(("pcm", "adpcm"))
    ends_in_zero = False
    try:
        for packet in stream.container.demux(stream):
            if (packet.pos or 0) + packet.size + _BLOCK_HEADER >= end:
                return
            try:
                is_zeros = not may_be_zeros and packet.size > 8 and not any(memoryview(packet))
                if is_zeros and ends_in_zero:  # the zeros began in the packet before
                    sound.distrust_last()
                ends_in_zero = not is_zeros and packet.size > 0 and memoryview(packet)[-1] == 0
                if is_zeros or (packet.is_corrupt and kind not in _CHUNKED):
                    raise av.InvalidDataError(0, DAMAGED)
                yield from packet.decode()
            except av.FFmpegError as error:
                if isinstance(error, MemoryError) or not (kind.startswith("mov") and decoder.name in _RESUME):
                    raise
                sound.lose((packet.duration or 0) * stream.time_base)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise _Broken from error
