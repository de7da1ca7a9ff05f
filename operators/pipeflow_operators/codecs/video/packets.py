"""What a video packet's own bytes tell: whether other frames need it, and whether zeros have overwritten it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeflow.custom import record
from pipeflow.errors import import_extra
from pipeflow.types import Array

NO_TIME = np.iinfo(np.int64).min
# In the order of decoding. `frame` is -1 for a packet that shows none, and `position` where FFmpeg does not know it.
# No other frame needs a `disposable` one. `checksum` is that of a key frame's pixels, or 0 if they were not decoded.
# One that `reconfigures` leaves the decoder unfit for earlier ones.
PACKET = record(
    **dict.fromkeys(("pts", "dts", "position"), np.int64),
    **dict.fromkeys(("size", "frame"), np.int32),
    checksum=np.uint32,
    **dict.fromkeys(("key", "hidden", "disposable", "damaged", "reconfigures", "may_overtake"), bool),
)

_JITTER = 0.25  # seconds by which the times that FFmpeg guesses may be off
_NEEDED = -1  # in place of the temporal layer of a picture that its own layer does not refer to
_START_CODE = re.compile(rb"\0\0\x01(?=(..))", re.DOTALL)
_BLANK, _LONG_BLANK = bytes(16), bytes(256)
_NOT_STUFFING = re.compile(rb"\0{16}[^\0\x01]")  # zeros are allowed only before a start code
_WITH_START_CODES = ("h264", "hevc", "mpeg4", "mpeg2video", "mpeg1video", "vc1")
_DENSE = ("av1", "vp8", "vp9", "theora", "wmv1", "wmv2", "wmv3", "msmpeg4v2", "msmpeg4v3", "flv1", "h263")
_NEVER_BLANK = (*_WITH_START_CODES, *_DENSE, "mjpeg", "prores")


def describe_packets(stream: Any) -> Array:
    codec, setup = stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b""
    has_units = codec in ("h264", "hevc")
    # MP4 and Matroska put its length before each unit, where other containers have a start code.
    width = (
        setup[at] % 4 + 1
        if has_units and setup[:1] == b"\1" and (at := 21 if codec == "hevc" else 4) < len(setup)
        else 0
    )
    rows, layers, ends_blank, flagged, top, after_key = [], [], [], [], 0, False
    parameters: list[list[tuple[int, bytes]]] = []
    for packet in packets_of(stream):
        data, layer, overtakes = bytes(packet), _NEEDED, True
        damaged = codec in _NEVER_BLANK and len(data) > len(_BLANK) and not data.strip(b"\0")
        damaged |= data.startswith(_BLANK) and codec in _NEVER_BLANK and (codec not in _WITH_START_CODES or width > 0)
        if has_units:
            units = _units(data, width) if width else _START_CODE.findall(data)
            damaged |= units is None
            layer, highest = _layers(codec, units or [])
            top, overtakes = max(top, highest), _may_overtake(codec, units or [], after_key)
            parameters.append(_parameter_sets(codec, units or []))
        if codec in _WITH_START_CODES and not width:
            damaged |= _BLANK in data and bool(_NOT_STUFFING.search(data))
        elif codec in _DENSE:
            damaged |= _LONG_BLANK in data
        pts, dts = (NO_TIME if time is None else time for time in (packet.pts, packet.dts))
        position, key = -1 if packet.pos is None else packet.pos, packet.is_keyframe
        reconfigures = key and packet.has_sidedata("new_extradata")
        rows.append(
            (pts, dts, position, len(data), -1, 0, key, packet.is_discard, False, damaged, reconfigures, overtakes)
        )
        layers.append(layer)
        flagged.append(packet.is_corrupt)
        after_key = key
        ends_blank.append(data.endswith(_BLANK))
    packets, blank = np.array(rows, PACKET), np.array(ends_blank, bool)
    # A transport stream's packet counter starts anew at a join, for which FFmpeg blames one of the last two frames.
    before_join = np.isin(np.arange(len(packets)), joins(stream, packets)[:, None] - [1, 2])
    packets["damaged"] |= np.array(flagged, bool) & ~before_join
    packets["disposable"] = np.equal(layers, top) & ~packets["damaged"]
    if width and any(parameters[1:]):  # a stream with start codes has them in its first packet, and not in a header
        _note_new_parameters(packets, parameters, setup)
    if packets["damaged"].all():  # some programs write start codes into MP4, and FFmpeg copes
        packets["damaged"] = packets["disposable"] = False
    elif codec in _NEVER_BLANK and 10 * blank[:-1][~packets["damaged"][:-1]].sum() < len(blank):  # or zeros are padding
        packets["damaged"] |= blank & np.append(packets["damaged"][1:], width > 0 or codec in ("mpeg4", "mjpeg"))
    return packets


def joins(stream: Any, packets: Array) -> Array:
    """The packets at which the clock starts anew, as in MPEG files that `cat` has joined."""
    if stream.container.format.name not in ("mpeg", "mpegts"):
        return np.empty(0, np.int64)
    stamped = np.flatnonzero(packets["dts"] != NO_TIME)
    back = stamped[1:][np.diff(packets["dts"][stamped]) * float(stream.time_base) < -_JITTER]
    return np.asarray(back[packets["key"][back]])


def packets_of(stream: Any) -> Iterator[Any]:
    """Up to the end, or to damage that FFmpeg cannot get past."""
    try:
        for packet in stream.container.demux(stream):
            if packet.size:
                yield packet
    except ValueError as error:
        if not isinstance(error, import_extra("av", "formats").InvalidDataError):
            raise


def _units(data: bytes, width: int) -> list[bytes] | None:
    """Each of two bytes or more, or None if the units do not add up or hold zeros, which both codecs forbid."""
    units, at, end = [], 0, len(data.rstrip(b"\0"))
    while at + width < end:
        start = at + width
        at = start + int.from_bytes(data[at:start])
        if not start < at <= len(data) or _BLANK in (unit := data[start:at].rstrip(b"\0")):
            return None
        units.append(unit.ljust(2, b"\0"))
    return units


def _parameter_sets(codec: str, units: list[bytes]) -> list[tuple[int, bytes]]:
    """Those for sequences and for pictures, with their kinds."""
    if codec == "h264":
        return [(kind, unit) for unit in units if (kind := unit[0] % 32) in (7, 8)]
    return [(kind, unit) for unit in units if (kind := unit[0] >> 1) in (33, 34)]


def _note_new_parameters(packets: Array, parameters: list[list[tuple[int, bytes]]], setup: bytes) -> None:
    """Videos that were joined without encoding change them on the way, and a decoder keeps them through a seek.

    That is harmless if each key frame brings its own. One that does not is no place to start after the first change.
    """
    initial = setup + b"".join(unit for _, unit in parameters[0])
    new = [{kind for kind, unit in its if unit not in initial} for its in parameters]
    changing, changes = set().union(*new), np.array(list(map(bool, new)))
    lacking = packets["key"] & [not changing <= dict(its).keys() for its in parameters]
    if lacking.any():
        packets["reconfigures"] |= changes
        packets["key"] &= ~(lacking & np.maximum.accumulate(changes))


def _may_overtake(codec: str, heads: list[bytes], after_key: bool) -> bool:
    """Whether a picture may be shown before one that is decoded earlier."""
    if codec == "h264":  # a B slice, by the two codes for its type
        return any(head[0] % 32 == 1 and (head[1] >> 4 == 0b1010 or head[1] >> 2 == 0b100111) for head in heads)
    return any(head[0] >> 1 in range(6 if after_key else 0, 10) for head in heads)  # 6 to 9 lead a key frame


def _layers(codec: str, heads: list[bytes]) -> tuple[int, int]:
    """A packet's temporal layer if that layer has no need of it, and its layer in any case."""
    if codec == "h264":  # neither a reference nor the end of a sequence
        return 0 if heads and not any(head[0] >> 5 or head[0] in (10, 11) for head in heads) else _NEEDED, 0
    kinds, layer = [head[0] >> 1 for head in heads], max((head[1] % 8 - 1 for head in heads), default=0)
    # The even kinds up to 14 are such pictures; 35 and those from 38 to 40 are delimiters, filler and remarks.
    unneeded = all((kind <= 14 and kind % 2 == 0) or kind in (35, 38, 39, 40) for kind in kinds)
    return layer if heads and unneeded else _NEEDED, layer
