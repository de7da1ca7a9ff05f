"""libsndfile, from the soundfile package, called without the GIL. It reads memory or a file through our callbacks."""

import ctypes
import functools
import os
from typing import Any, cast

import numpy as np

from pipeflow.custom import Row, helper, log
from pipeflow.custom.kernels import Kernel, array_at, task
from pipeflow.errors import import_extra
from pipeflow.native.foreign import INT, LONG, POINTER, Library, address_of, c_function, callback
from pipeflow.types import Array
from pipeflow_operators.codecs.audio import flac
from pipeflow_operators.codecs.audio.survey import FOREIGN, SOUND, fetch, judge, run_up

SCRATCH = 1 << 16

_READ_MODE = 0x10
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # opening a named pipe would otherwise hang
_SEEK_SET, _SEEK_CUR, _SEEK_END = os.SEEK_SET, os.SEEK_CUR, os.SEEK_END

_library = Library()
_sf_open = _library.function("sf_open_virtual", POINTER, POINTER, INT, POINTER, POINTER)
_sf_seek = _library.function("sf_seek", LONG, POINTER, LONG, INT)
_sf_floats = _library.function("sf_readf_float", LONG, POINTER, POINTER, LONG)
_sf_doubles = _library.function("sf_readf_double", LONG, POINTER, POINTER, LONG)
_sf_error = _library.function("sf_error", INT, POINTER)
_sf_close = _library.function("sf_close", INT, POINTER)
_open = c_function("open", INT, POINTER, INT)
_lseek = c_function("lseek", LONG, INT, LONG, INT)
_close = c_function("close", INT, INT)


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
    count = fetch(sound, sound.position, count, target)
    sound.position += count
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


@task(SOUND)
def inspect(sound: Row, scratch: int) -> bool:
    """Fill in `info` and `verdict`. Nothing stays open, so no batch size or cancellation can exhaust descriptors."""
    handle = _begin(sound)
    sound.verdict = judge(sound, scratch) if handle else FOREIGN
    _end(sound, handle)
    return True


@functools.cache
def reading(dtype: np.dtype[Any]) -> Kernel:
    """A task that decodes the sounds that are not `FOREIGN` to float32 or float64."""
    read, scalar, itemsize = _sf_floats if dtype == np.float32 else _sf_doubles, dtype.type, dtype.itemsize

    @helper
    def read_mixed(sound: Row, handle: int, scratch: int) -> int:
        channels, done = sound.info.channels, 0
        block, target = array_at(scratch, SCRATCH // itemsize, scalar), array_at(sound.target, sound.count, scalar)
        while done < sound.count:
            count = read(handle, scratch, min(len(block) // channels, sound.count - done))
            if count <= 0 or _sf_error(handle):
                break
            for n in range(count):
                total = scalar(0)
                for channel in range(channels):
                    total += block[np.uint64(n * channels + channel)]
                target[np.uint64(done + n)] = total / scalar(channels)
            done += count
        return done

    @helper
    def move_to_first(sound: Row, handle: int, scratch: int) -> bool:
        at = max(sound.first - run_up(sound), 0) if sound.info.seekable else 0
        if at and _sf_seek(handle, at, _SEEK_SET) != at:
            return False
        while at < sound.first:
            count = read(handle, scratch, min(SCRATCH // itemsize // sound.info.channels, sound.first - at))
            if count <= 0:
                return False
            at += count
        return True

    @task(SOUND)
    def decode(sound: Row, scratch: int) -> bool:
        if sound.verdict == FOREIGN or not sound.count:
            return True
        channels, done = sound.info.channels, 0
        if channels == 1 and not (sound.path or sound.first):
            data, target = array_at(sound.data, sound.size, np.uint8), array_at(sound.target, sound.count, scalar)
            if flac.decode(data, target, array_at(scratch, SCRATCH // 8, np.int64)):
                return True
        handle = _begin(sound)
        unchanged = handle and sound.info.channels == channels  # the output was sized by the first look
        if unchanged and move_to_first(sound, handle, scratch):
            mixes = sound.downmix and channels > 1
            done = read_mixed(sound, handle, scratch) if mixes else read(handle, sound.target, sound.count)
            done *= _sf_error(handle) == 0  # a FLAC frame with a wrong checksum is read as silence
        _end(sound, handle)
        return bool(done == sound.count)

    return decode
