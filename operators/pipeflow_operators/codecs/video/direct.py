"""A whole clip from a local MP4 to RGB in one call without the GIL, where PyAV would take it seven times a packet.

It gives up at the first sign of damage. `Cursor` then starts the clip again, and judges what the damage costs.
"""

import ctypes
import functools
import os
import warnings
import weakref
from typing import Any

import numba
import numpy as np

from pipeflow.custom import Row, address, helper, record
from pipeflow.custom.kernels import array_at, array_of, compiled
from pipeflow.native.foreign import INT, LONG, POINTER, address_of, c_function
from pipeflow.types import Array
from pipeflow_operators.codecs.video import ffmpeg_abi as abi
from pipeflow_operators.codecs.video.index import SETTINGS, VideoIndex, pixel_limit
from pipeflow_operators.codecs.video.packets import PACKET

WORTH_CROPPING = 100_000  # pixels that need not be converted
COLUMNS = 32  # that swscale converts at a time

# A region of a frame, and the dense image that it goes to. `run`, `end` and `skips_before` are as in `cursor.Run`.
TARGET = record(
    **dict.fromkeys(("frame", "run", "end", "skips_before", "top", "bottom", "left", "right", "image"), np.int64)
)

_MOST_HELD = 32  # twice what a decoder may reorder
_TABLES: dict[str, Any] = {"packets": PACKET, "start_of": np.int64, "packet_of": np.int64, "horizon": np.int32}
_STATE = record(
    **dict.fromkeys(("decoder", "scaler", "packet"), np.int64),
    **dict.fromkeys(("frame", "source", "rgb"), np.int64),  # the frame last asked for, and two for converting it
    held=(np.int64, _MOST_HELD),  # a ring of frames that are decoded and not yet asked for
    **dict.fromkeys(("first_held", "end_held"), np.int64),
    **dict.fromkeys(("file", "height", "width", "may_crop"), np.int64),
    **dict.fromkeys((*_TABLES, "packet_count", "frame_count"), np.int64),
    **dict.fromkeys(("fed", "out", "next", "drained"), np.int64),  # as in `Cursor`
    owed=np.int64,  # the last frame that those given may depend on
)
_OBJECTS = {"decoder": "avcodec_free_context", "scaler": "sws_free_context", "packet": "av_packet_free"}
_OBJECTS |= dict.fromkeys(("frame", "source", "rgb"), "av_frame_free")
_OPTIONS = {"reorder_depth": "has_b_frames"} | {name: name for name in SETTINGS[3:]}  # FFmpeg's names for `SETTINGS`
_FRAME, _AV_PACKET, _PACKET = map(numba.from_dtype, (abi.FRAME, abi.PACKET, PACKET))
_FAILED = -1

_pread = c_function("pread", LONG, INT, POINTER, LONG, LONG)
_memcpy = c_function("memcpy", POINTER, POINTER, POINTER, LONG)


@functools.cache
def obstacle() -> str | None:
    """Why all videos must go through PyAV instead, or None. This also has the kernel compiled."""
    try:
        abi.load()
    except (OSError, AttributeError) as error:
        remedy = "Update pipeflow, or install PyAV 18 or 19 from PyPI"
        warnings.warn(f"MP4s are decoded more slowly than they could be, because {error}. {remedy}", stacklevel=1)
        return str(error)
    _write_all.load()
    return None


class DirectCursor:
    def __init__(self, path: str, index: VideoIndex, max_pixels: int, scaling: int, may_crop: bool) -> None:
        """`scaling` is swscale's flags."""
        ffmpeg, facts = abi.load(), index.facts
        self._index, self._states = index, np.zeros(1, _STATE)
        self.state = state = self._states[0]
        state["file"], state["next"], state["may_crop"] = os.open(path, os.O_RDONLY), len(index), may_crop
        self.close = weakref.finalize(self, _free, self._states)
        self.close.atexit = False  # a worker may still be decoding then
        self._tables = {name: np.ascontiguousarray(getattr(index, name), dtype) for name, dtype in _TABLES.items()}
        for name, table in self._tables.items():
            state[name] = address(table)
        state["packet_count"], state["frame_count"] = len(index.packets), len(index)
        state["height"], state["width"] = height, width = index.size
        state["packet"], state["scaler"] = _made(ffmpeg.av_packet_alloc()), _made(ffmpeg.sws_alloc_context())
        for name in ("frame", "source", "rgb"):
            state[name] = _made(ffmpeg.av_frame_alloc())
        codec = ffmpeg.avcodec_find_decoder_by_name(str(facts["plain_decoder"]).encode())
        state["decoder"] = decoder = _made(ffmpeg.avcodec_alloc_context3(codec))
        if size := len(index.extradata):  # the decoder frees it
            extradata = _made(ffmpeg.av_mallocz(size + abi.PADDING))
            ctypes.memmove(extradata, address(index.extradata), size)
            context = (ctypes.c_char * abi.CODEC_CONTEXT.itemsize).from_address(decoder)
            np.frombuffer(memoryview(context), abi.CODEC_CONTEXT)[0] = extradata, size
        settings = {option: facts[name] for name, option in _OPTIONS.items()} | pixel_limit(max_pixels)
        self.is_usable = (
            _set(decoder, threads=1, video_size=f"{width}x{height}", **settings)
            and _set(int(state["scaler"]), threads=1, sws_flags=scaling)
            and ffmpeg.avcodec_open2(decoder, codec, None) == 0
        )

    def reaches(self, frame: int) -> bool:
        return bool(_reaches(self.state, frame, self._index.start_of.item(frame)))

    def write(self, targets: Array) -> bool:
        """Whether all went well. If not, this cursor is of no more use."""
        return self.is_usable and bool(_write_all(self._states, targets))


def _made(pointer: int | None) -> int:
    if not pointer:
        raise MemoryError("FFmpeg is out of memory")
    return pointer


def _set(target: int, **options: Any) -> bool:
    set_option = abi.load().av_opt_set
    return not any(set_option(target, key.encode(), str(value).encode(), 0) for key, value in options.items())


def _free(states: Array) -> None:
    ffmpeg, state, start = abi.load(), states[0], address(states)
    for n in range(state["first_held"], state["end_held"]):
        ffmpeg.av_frame_free(address(state["held"][n % _MOST_HELD :]))
    for name, free in _OBJECTS.items():
        getattr(ffmpeg, free)(start + _STATE.fields[name][1])  # type: ignore[index]
    os.close(state["file"])


@compiled(array_of(_STATE, writable=True), array_of(TARGET), nogil=True)
def _write_all(states: Array, targets: Array) -> bool:
    """The targets' frames ascend."""
    state, shown = states[0], _FAILED
    for n in range(len(targets)):
        target, key = targets[n], _FAILED
        start = array_at(state.start_of, state.frame_count, np.int64)[target.frame]
        if (n == 0 or target.run != targets[n - 1].run) and not _reaches(state, target.frame, start):
            _stand_at(state, start)
            shown, key = _FAILED, state.next if start else _FAILED
        own = array_at(state.packet_of, state.frame_count, np.int64)[target.frame]
        state.owed = max(state.owed, array_at(state.horizon, state.packet_count, np.int32)[own])
        ends_run = n + 1 == len(targets) or targets[n + 1].run != target.run
        # One loop takes the frames up to the target, and at a run's end those that it may depend on, to see them whole.
        while shown < target.frame or (ends_run and state.out < state.owed):
            if shown < target.frame and state.first_held < state.end_held:
                _release(state)
            elif not _receive(state, targets, target, state.frame if shown < target.frame else state.source):
                if shown < target.frame or state.out < state.owed:
                    return False
                break
            elif shown >= target.frame:
                if not _hold(state):
                    return False
                continue
            frame = array_at(state.frame, 1, _FRAME)[0]
            shown = array_at(state.packets, state.packet_count, _PACKET)[frame.pts].frame
            if 0 <= key <= shown:
                if shown != key or not (frame.flags & abi.KEY or frame.pict_type == abi.I_FRAME):
                    return False
                key = _FAILED
        if shown != target.frame or not _convert(state, target):
            return False
        state.next = shown + 1
    return True


@helper
def _reaches(state: Row, frame: int, start: int) -> Any:
    return not state["drained"] and state["next"] <= frame and start <= state["fed"]


@helper
def _stand_at(state: Row, start: int) -> None:
    while state.first_held < state.end_held:
        _release(state)
    while abi.receive_frame(state.decoder, state.frame) == 0:  # HEVC's would outlast the flush
        pass
    abi.flush_buffers(state.decoder)
    state.fed, state.out, state.owed, state.drained = start, -1, -1, 0
    state.next = array_at(state.packets, state.packet_count, _PACKET)[start].frame if start else 0


@helper
def _hold(state: Row) -> bool:
    """Keep the frame in `source` for later."""
    clone = abi.frame_clone(state.source) if state.end_held - state.first_held < _MOST_HELD else 0
    if not clone:
        return False
    state.held[state.end_held % _MOST_HELD] = clone
    state.end_held += 1
    return True


@helper
def _release(state: Row) -> None:
    """Move the first frame that is held to `frame`."""
    slot = state.held[state.first_held % _MOST_HELD :]
    abi.frame_unref(state.frame)
    abi.frame_move_ref(state.frame, slot[0])
    abi.frame_free(address_of(slot))
    state.first_held += 1


@helper
def _receive(state: Row, targets: Array, target: Row, into: int) -> bool:
    """Decode until a frame of the video comes out."""
    packets, frame = array_at(state.packets, state.packet_count, _PACKET), array_at(into, 1, _FRAME)[0]
    while True:
        result = abi.receive_frame(state.decoder, into)
        if result == abi.AGAIN and not state.drained and _feed(state, packets, targets, target):
            continue
        if result == abi.END:  # so a frame that is still owed was skipped
            state.out = state.frame_count
        if result or frame.flags & abi.CORRUPT or frame.decode_error_flags or not 0 <= frame.pts < len(packets):
            return False
        if packets[frame.pts].frame >= 0:
            state.out = packets[frame.pts].frame
            return True


@helper
def _feed(state: Row, packets: Array, targets: Array, target: Row) -> bool:
    """Give the decoder the next packet that it needs, or drain it."""
    while state.fed < target.end:
        number, listed = state.fed, packets[state.fed]
        state.fed += 1
        if listed.disposable and 0 <= listed.frame < target.skips_before and not _is_wanted(targets, listed.frame):
            continue
        if abi.new_packet(state.packet, listed.size):
            return False
        packet = array_at(state.packet, 1, _AV_PACKET)[0]
        packet.pts = number
        is_whole = _pread(state.file, packet.data, listed.size, listed.position) == listed.size
        is_taken = is_whole and abi.send_packet(state.decoder, state.packet) == 0
        abi.packet_unref(state.packet)
        return bool(is_taken)
    state.drained = 1
    return bool(abi.send_packet(state.decoder, 0) == 0)


@helper
def _is_wanted(targets: Array, frame: int) -> Any:
    low, high = 0, len(targets) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if targets[middle].frame < frame else (low, middle)
    return targets[low].frame == frame


@helper
def _convert(state: Row, target: Row) -> bool:
    """As `ClipFormat.convert` does through PyAV, but cropping costs no copy, and nor does a region of whole columns."""
    height, width = target.bottom - target.top, target.right - target.left
    if height * width == 0:
        return True
    if target.bottom > state.height or target.right > state.width:  # the file has changed since the plan was made
        return False
    source, rgb = array_at(state.source, 1, _FRAME)[0], array_at(state.rgb, 1, _FRAME)[0]
    abi.frame_unref(state.source)
    if abi.frame_ref(state.source, state.frame):
        return False
    source.color_primaries = source.color_trc = abi.UNSPECIFIED  # or swscale would refuse some, and map others
    if abi.frame_copy_props(state.rgb, state.source):
        return False
    rgb.format, rgb.height, rgb.width = abi.RGB24, state.height, state.width
    is_plain = (source.format == abi.YUV420P or source.format == abi.YUVJ420P) and not source.flags & abi.INTERLACED
    is_even = source.height == state.height and source.width == state.width and (state.height | state.width) % 2 == 0
    is_local, y, x = state.may_crop and is_plain and is_even, 0, 0  # whether a pixel comes from its own samples alone
    if is_local and state.height * state.width - height * width > WORTH_CROPPING:
        y, x = target.top & -2, target.left & -COLUMNS
        source.height = rgb.height = target.bottom + target.bottom % 2 - y
        source.width = rgb.width = min(target.right + -target.right % COLUMNS, state.width) - x
        for plane in range(3):
            halving = min(plane, 1)
            source.data[plane] += (y >> halving) * source.linesize[plane] + (x >> halving)
    if is_local and rgb.height == height and rgb.width == width and (width | target.image) % COLUMNS == 0:
        rgb.data[0], rgb.linesize[0] = target.image, 3 * width  # otherwise swscale allocates, with room to overshoot
    is_done = abi.scale_frame(state.scaler, state.rgb, state.source) >= 0
    if is_done and rgb.data[0] != target.image:
        first = rgb.data[0] + (target.top - y) * rgb.linesize[0] + 3 * (target.left - x)
        for row in range(height):
            _memcpy(target.image + 3 * width * row, first + row * rgb.linesize[0], 3 * width)
    abi.frame_unref(state.rgb)
    abi.frame_unref(state.source)
    return bool(is_done)
