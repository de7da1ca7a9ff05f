"""The .npy format."""

import functools
import io
import math
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pipeflow.custom import Context, Ragged, Spec, saturated
from pipeflow.types import Array, as_dtype
from pipeflow_operators.codecs import packed_rows

MAGIC = b"\x93NUMPY"

_PREFIX = 12  # the magic, the version and the header's length
_LONGEST_HEADER = 10_000  # as in np.load: evaluating a longer one could exhaust the stack
_MOST_AXES = 64  # NumPy's limit


class Layout(NamedTuple):
    """How an array is stored."""

    dtype: np.dtype[Any]  # in the file's byte order
    shape: tuple[int, ...]
    fortran: bool
    offset: int

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype.newbyteorder("="), len(self.shape))

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        inner = (self.shape[:n] if self.fortran else self.shape[n + 1 :] for n in range(len(self.shape)))
        return tuple(self.dtype.itemsize * math.prod(sides) for sides in inner)

    @property
    def is_plain(self) -> bool:
        """Whether the bytes are just those of a NumPy array in memory."""
        return self.dtype.isnative and not self.fortran

    def within(self, size: int) -> "Layout":
        if self.end > size:
            raise ValueError(f"it is cut short: {self.dtype} {self.shape} needs {self.end:,} bytes, not {size:,}")
        return self

    def view(self, data: Any) -> Array:
        return np.ndarray(self.shape, self.dtype, data, self.offset, order="F" if self.fortran else "C")


def checked_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.hasobject:
        raise ValueError("it holds Python objects, and pickles are never loaded")
    try:
        as_dtype(dtype.newbyteorder("="))
    except TypeError:
        raise ValueError(f"its type is {dtype}, but only booleans, integers and floats can be read") from None
    return dtype


def layout_of(data: Any) -> Layout:
    """Of a whole file in memory."""
    return _parse(bytes(data[: _header_size(bytes(data[:_PREFIX]))])).within(len(data))


def read_layout(file: BinaryIO | Any, size: int) -> Layout:
    """Of the file of `size` bytes that starts here."""
    prefix = file.read(_PREFIX)
    return _parse(prefix + file.read(max(0, _header_size(prefix) - _PREFIX))).within(size)


def load(data: Any) -> Array:
    return layout_of(data).view(data)


def mismatch(found: Spec, expected: Spec, model: str) -> ValueError:
    return ValueError(f"it is {found}, but {model} is {expected}; all samples must have one type and rank")


def decode(ctx: Context, files: Ragged, spec: Spec, model: str, convert: bool = False) -> Ragged:
    """The arrays in a batch of whole files. `model` says where `spec` came from; `convert` allows other types."""
    data, layouts = files.data.data, []
    for n, (start, size) in enumerate(zip(files.offsets.tolist(), files.sizes.tolist(), strict=True)):
        try:
            layouts.append(layout := layout_of(data[start : start + size]))
            if len(layout.shape) != spec.ndim or not (convert or layout.dtype == spec.dtype or layout.spec == spec):
                raise mismatch(layout.spec, spec, model)
        except ValueError as error:
            ctx.fail(n, error)
    ctx.stop_at_failures()
    shapes = np.array([layout.shape for layout in layouts], np.int64).reshape(len(layouts), spec.ndim)
    output = ctx.allocate(shapes, spec.dtype)
    plain = np.array([layout.dtype == spec.dtype and not layout.fortran for layout in layouts])
    sources = files.addresses + [layout.offset for layout in layouts]
    packed_rows.copy(output.addresses, sources, output.sizes * spec.dtype.itemsize * plain)

    def rearrange(n: int) -> None:
        array = layouts[n].view(files[n]).astype(layouts[n].spec.dtype, copy=False)
        output[n][...] = array if array.dtype == spec.dtype else saturated(np, array, spec.dtype)

    ctx.map(rearrange, np.flatnonzero(~plain).tolist())
    ctx.stop_at_failures()
    return output


def _header_size(prefix: bytes) -> int:
    if not prefix.startswith(MAGIC) or len(prefix) < _PREFIX:
        hint = ", as the archives of readers.npz do" if prefix.startswith(b"PK") else ""
        raise ValueError(f"not a .npy file: it starts with {prefix!r}{hint}" if prefix else "the file is empty")
    if prefix[6] not in (1, 2, 3):
        raise ValueError(f"version {prefix[6]} of the .npy format is not known")
    start = 10 if prefix[6] == 1 else 12
    if (length := int.from_bytes(prefix[8:start], "little")) > _LONGEST_HEADER:
        raise ValueError(f"its header claims {length:,} bytes; the limit is {_LONGEST_HEADER:,}")
    return start + length


@functools.lru_cache(1024)
def _parse(header: bytes) -> Layout:
    if len(header) < _header_size(header):
        raise ValueError("it is cut short within its header")
    try:
        shape, fortran, dtype = _entries(header)
        are_counts = all(type(side) is int and side >= 0 for side in shape)
        if not are_counts or len(shape) > _MOST_AXES or math.prod(filter(None, shape)) >= 2**60:
            raise ValueError(shape)
        fortran = fortran and sum(side > 1 for side in shape) > 1
    except Exception:  # NumPy lets through whatever Python's tokeniser and parser raise
        raise ValueError(f"its header is damaged: {header[10:]!r:.120}") from None
    return Layout(checked_dtype(dtype), shape, fortran, len(header))


def _entries(header: bytes) -> Any:
    # Version 3 differs from 2 only in the names of a record's fields, and records are refused.
    read = np.lib.format.read_array_header_1_0 if header[6] == 1 else np.lib.format.read_array_header_2_0
    try:
        return read(io.BytesIO(header[8:]))
    except SystemError:  # Python 3.11's parser fails if a finaliser lets another thread parse meanwhile
        return read(io.BytesIO(header[8:]))
