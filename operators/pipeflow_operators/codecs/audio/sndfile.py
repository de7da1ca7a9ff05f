"""libsndfile, from the soundfile package, called without the GIL. It reads memory or a file through our callbacks."""

import ctypes
import functools
import os
from typing import Any, cast

import numpy as np

from pipeflow.custom import Row, helper, log, record
from pipeflow.custom.kernels import Kernel, array_at, task
from pipeflow.errors import import_extra
from pipeflow.native.foreign import INT, LONG, POINTER, Library, address_of, c_function, callback
from pipeflow.types import Array
from pipeflow_operators.codecs.audio import flac

# A sound is `size` bytes at `data`, unless `path` is the address of a zero-terminated one.
SOUND = record(
    **dict.fromkeys(("path", "data", "size", "position", "descriptor", "callbacks", "verdict"), np.int64),
    **dict.fromkeys(("first", "count", "target", "downmix"), np.int64),  # what `reading` decodes
    info=record(frames=np.int64, **dict.fromkeys(("rate", "channels", "format", "sections", "seekable"), np.int32)),
)
FOREIGN, READABLE, CUT_SHORT = range(3)  # the verdicts of `inspect`
SCRATCH = 1 << 16

_READ_MODE, _CONTAINER_MASK, _MPEG = 0x10, 0x0FFF0000, 0x230000
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # opening a named pipe would otherwise hang
_SEEK_SET, _SEEK_CUR, _SEEK_END = os.SEEK_SET, os.SEEK_CUR, os.SEEK_END
_RIFF, _ID3, _XING, _INFO = (int.from_bytes(tag) for tag in (b"RIFF", b"ID3", b"Xing", b"Info"))
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # or more: what programs put when they write to a pipe
_HEAD = 64

_library = Library()
_sf_open = _library.function("sf_open_virtual", POINTER, POINTER, INT, POINTER, POINTER)
_sf_seek = _library.function("sf_seek", LONG, POINTER, LONG, INT)
_sf_floats = _library.function("sf_readf_float", LONG, POINTER, POINTER, LONG)
_sf_doubles = _library.function("sf_readf_double", LONG, POINTER, POINTER, LONG)
_sf_close = _library.function("sf_close", INT, POINTER)
_open = c_function("open", INT, POINTER, INT)
_lseek = c_function("lseek", LONG, INT, LONG, INT)
_pread = c_function("pread", LONG, INT, POINTER, LONG, LONG)
_close = c_function("close", INT, INT)
_copy = c_function("memmove", POINTER, POINTER, POINTER, LONG)


@functools.cache
def available() -> bool:
    """Bind the library, through private parts of soundfile. No kernel may be loaded unless this succeeds."""
    soundfile = import_extra("soundfile", "formats")
    try:
        ffi, library = soundfile._ffi, soundfile._snd
        found = {name: int(ffi.cast("uintptr_t", getattr(library, name))) for name in _library.prototypes}
    except (AttributeError, TypeError) as error:
        cost = "FFmpeg decodes all audio, which is slower, because this soundfile does not expose libsndfile"
        log.warning("%s (%s). Update pipeflow, or install an earlier soundfile", cost, error)
        return False
    _library.bind(cast(ctypes.CDLL, found))
    return True


@functools.cache
def callbacks() -> Array:
    """An `SF_VIRTUAL_IO`."""
    return np.array([_length.address, _seek.address, _read.address, 0, _tell.address], np.int64)


@callback(SOUND)
def _length(sound: Row) -> Any:
    return sound.size


@callback(SOUND)
def _tell(sound: Row) -> Any:
    return sound.position


@callback(np.int64, np.int32, SOUND)
def _seek(offset: int, whence: int, sound: Row) -> int:
    position = offset + (sound.position if whence == _SEEK_CUR else sound.size if whence == _SEEK_END else 0)
    if position < 0:
        return -1
    sound.position = position
    return position


@callback(np.int64, np.int64, SOUND)
def _read(target: int, count: int, sound: Row) -> int:
    count = _fetch(sound, sound.position, count, target)
    sound.position += count
    return count


@helper
def _fetch(sound: Row, start: int, count: int, target: int) -> int:
    count = max(min(count, sound.size - start), 0)
    if sound.path:
        return int(max(_pread(sound.descriptor, target, count, start), 0))
    _copy(target, sound.data + start, count)
    return count


@helper
def _begin(sound: Row) -> Any:
    """A `SNDFILE`, or 0. Either way, call `_end`."""
    if sound.path:
        sound.descriptor = _open(sound.path, _OPEN_FLAGS)
        sound.size = max(_lseek(sound.descriptor, 0, _SEEK_END), 0)
    sound.position, sound.info.format = 0, 0
    return _sf_open(sound.callbacks, _READ_MODE, address_of(sound.info), address_of(sound))


@helper
def _end(sound: Row, handle: int) -> None:
    if handle:
        _sf_close(handle)
    if sound.path and sound.descriptor >= 0:
        _close(sound.descriptor)


@helper
def _number(head: Array, start: int, count: int, step: int, bits: int) -> int:
    value = 0
    for n in range(count):
        value = value << bits | int(head[start + n * step])
    return value


@helper
def _judge(sound: Row, scratch: int) -> int:
    head = array_at(scratch, _HEAD, np.uint8)
    head[:] = 0
    _fetch(sound, 0, _HEAD, scratch)
    # libsndfile takes whatever is left of a WAV file. Some writers count the first 8 bytes too.
    if _number(head, 0, 4, 1, 8) == _RIFF and sound.size < _number(head, 7, 4, -1, 8) < _UNKNOWN_RIFF_SIZE:
        return CUT_SHORT
    if sound.info.format & _CONTAINER_MASK != _MPEG:
        return READABLE if 0 <= sound.info.frames < 2**62 else FOREIGN  # a stream may not know its length
    # Unless an MP3's first frame gives the length, libsndfile guesses it and stops there.
    if _number(head, 0, 3, 1, 8) == _ID3:
        _fetch(sound, 10 + _number(head, 6, 4, 1, 7), _HEAD, scratch)
    for start in range(_HEAD - 3):
        tag = _number(head, start, 4, 1, 8)
        if tag in (_XING, _INFO):
            return READABLE
    return FOREIGN


@task(SOUND)
def inspect(sound: Row, scratch: int) -> bool:
    """Fill in `info` and `verdict`. Nothing stays open, so no batch size or cancellation can exhaust descriptors."""
    handle = _begin(sound)
    sound.verdict = _judge(sound, scratch) if handle else FOREIGN
    _end(sound, handle)
    return True


@functools.cache
def reading(dtype: np.dtype[Any]) -> Kernel:
    """A task that decodes the `READABLE` sounds to float32 or float64."""
    read, scalar, itemsize = _sf_floats if dtype == np.float32 else _sf_doubles, dtype.type, dtype.itemsize

    @helper
    def read_mixed(sound: Row, handle: int, scratch: int) -> int:
        channels, done = sound.info.channels, 0
        block, target = array_at(scratch, SCRATCH // itemsize, scalar), array_at(sound.target, sound.count, scalar)
        while done < sound.count:
            count = read(handle, scratch, min(len(block) // channels, sound.count - done))
            if count <= 0:
                break
            for n in range(count):
                total = scalar(0)
                for channel in range(channels):
                    total += block[np.uint64(n * channels + channel)]
                target[np.uint64(done + n)] = total / scalar(channels)
            done += count
        return done

    @task(SOUND)
    def decode(sound: Row, scratch: int) -> bool:
        if sound.verdict != READABLE or not sound.count:
            return True
        channels, done = sound.info.channels, 0
        if channels == 1 and not (sound.path or sound.first):
            data, target = array_at(sound.data, sound.size, np.uint8), array_at(sound.target, sound.count, scalar)
            if flac.decode(data, target, array_at(scratch, SCRATCH // 8, np.int64)):
                return True
        handle = _begin(sound)
        unchanged = handle and sound.info.channels == channels  # the output was sized by the first look
        if unchanged and (not sound.first or _sf_seek(handle, sound.first, _SEEK_SET) == sound.first):
            mixes = sound.downmix and channels > 1
            done = read_mixed(sound, handle, scratch) if mixes else read(handle, sound.target, sound.count)
        _end(sound, handle)
        return bool(done == sound.count)

    return decode
