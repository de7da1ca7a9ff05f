"""The part of each array that is wanted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, TypeAlias

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, Numbers, PerSample, Ragged, saturated
from pipeflow.types import Array

Window: TypeAlias = tuple[slice, ...]
Policy: TypeAlias = Literal["error", "pad", "trim_to_shape"]

_BOUNDS = ("roi_start", "rel_roi_start", "roi_end", "rel_roi_end", "roi_shape", "rel_roi_shape")
RULES = dict.fromkeys(_BOUNDS, Argument(None, lambda values: abs(values) < 2**53, "finite"))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Region:
    """A box within each sample.

    Args:
        roi_start: Where the region to read starts on each of `roi_axes`, in elements.
        rel_roi_start: The same as fractions of the sample's shape.
        roi_end: Where it ends, in elements.
        rel_roi_end: The same as fractions.
        roi_shape: Its size in elements, instead of an end.
        rel_roi_shape: The same as fractions.
        roi_axes: The sample's axes that those values refer to. By default, all.
        out_of_bounds_policy: What a region that sticks out gives: an "error", the part inside ("trim_to_shape"), or
            that part surrounded by `fill_value` ("pad").
        fill_value: The padding.
    """

    roi_start: PerSample[Numbers] | None = None
    rel_roi_start: PerSample[Numbers] | None = None
    roi_end: PerSample[Numbers] | None = None
    rel_roi_end: PerSample[Numbers] | None = None
    roi_shape: PerSample[Numbers] | None = None
    rel_roi_shape: PerSample[Numbers] | None = None
    roi_axes: int | Sequence[int] = ()
    out_of_bounds_policy: Policy = "error"
    fill_value: float = 0.0

    def __post_init__(self) -> None:
        for rivals in (_BOUNDS[:2], _BOUNDS[2:]):
            if len(given := [name for name in rivals if name in self.arguments]) > 1:
                raise ValueError(f"give only one of {' and '.join(given)}")
        if (policy := self.out_of_bounds_policy) not in ("error", "pad", "trim_to_shape"):
            raise ValueError(f'out_of_bounds_policy must be "error", "pad" or "trim_to_shape", not {policy!r}')

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _BOUNDS if getattr(self, name) is not None}

    def axes(self, ndim: int) -> list[int]:
        """Those that the region applies to, in samples of this rank."""
        given = np.atleast_1d(self.roi_axes).tolist() or range(ndim)
        if not all(isinstance(axis, int) and -ndim <= axis < ndim for axis in given):
            raise ValueError(f"roi_axes is {given}, but the samples have {ndim} axes")
        if len(set(axes := [axis % ndim for axis in given])) < len(axes):
            raise ValueError(f"roi_axes names an axis twice: {given}")
        for name, value in self.arguments.items():
            if not isinstance(value, DataNode):
                _require_count(name, np.size(value), axes)
        return axes

    def cut(self, ctx: Context, shapes: Array, dtype: np.dtype[Any], limit: int, arguments: dict[str, Array]) -> "Cut":
        """Allocate the regions of samples of these shapes. Without `arguments` they are whole."""
        starts, ends = np.zeros_like(shapes), shapes.copy()
        if arguments:
            axes = self.axes(shapes.shape[1])
            starts[:, axes], ends[:, axes] = _bounds(shapes[:, axes], arguments, axes)

        def described(i: int) -> str:
            return f"the region from {starts[i].tolist()} to {ends[i].tolist()}"

        ctx.require(starts <= ends, lambda i: f"{described(i)} ends before it starts")
        first, last = starts.clip(0, shapes), ends.clip(0, shapes)
        if self.out_of_bounds_policy == "error":
            inside = (starts == first) & (ends == last)
            ctx.require(inside, lambda i: f"{described(i)} is not within the shape {shapes[i].tolist()}")
        elif self.out_of_bounds_policy == "trim_to_shape":
            starts, ends = first, last
        sizes = (ends - starts).prod(axis=1, dtype=float) * dtype.itemsize
        ctx.require(sizes <= limit, lambda i: f"it has {sizes[i]:,.0f} bytes; the limit, max_file_bytes, is {limit:,}")
        padding = saturated(np, np.array([self.fill_value], float), dtype)[0]
        return Cut(ctx.allocate(ends - starts, dtype), first, last, first - starts, padding)


@dataclass(frozen=True)
class Cut:
    output: Ragged
    starts: Array  # of the part that is inside the sample
    ends: Array
    margins: Array  # where that part goes in the output
    padding: Any

    def fill(self, sample: int, read: Callable[[Window, Array], None]) -> None:
        """`read(window, target)` puts that window of the sample in `target`."""
        target, sides = self.output[sample], self.ends[sample] - self.starts[sample]
        if target.shape != tuple(sides.tolist()):
            target[...] = self.padding
            target = target[tuple(map(slice, self.margins[sample], self.margins[sample] + sides))]
        if sides.all():
            read(tuple(map(slice, self.starts[sample].tolist(), self.ends[sample].tolist())), target)


def _require_count(name: str, count: int, axes: Sequence[int]) -> None:
    if count not in (1, len(axes)):
        raise ValueError(f"{name} has {count} values, but the region has {len(axes)} axes; roi_axes chooses them")


def _bounds(extents: Array, arguments: dict[str, Array], axes: Sequence[int]) -> tuple[Array, Array]:
    for name, values in arguments.items():
        _require_count(name, values.shape[1], axes)

    def bound(name: str, default: Array, precision: type[Any]) -> Array:
        if (fractions := arguments.get(f"rel_{name}")) is not None:
            return np.asarray(fractions.astype(np.float32) * extents.astype(precision))
        return np.broadcast_to(arguments.get(name, default), extents.shape)

    # The precisions are those that put a bound which is halfway between two elements where DALI puts it.
    origin = np.zeros(extents.shape)
    starts, ends = bound("roi_start", origin, np.float32), bound("roi_end", extents, np.float32)
    if "rel_roi_shape" in arguments:
        ends = bound("roi_start", origin, np.float64) + bound("roi_shape", origin, np.float64)
    elif "roi_shape" in arguments:
        ends = _whole(starts) + arguments["roi_shape"]
    return _whole(starts), _whole(ends)


def _whole(values: Array) -> Array:
    return np.asarray(saturated(np, values.clip(-(2.0**61), 2.0**61), np.dtype(np.int64)))


def read_strided(
    file: BinaryIO, offset: int, dtype: np.dtype[Any], strides: Sequence[int], target: Array, far: bool
) -> None:
    """Fill `target` from elements that lie `strides` apart, skipping gaps where that saves more than a read costs.

    Pieces are small enough to be rearranged within the CPU's cache, unless the file is `far` and each takes a request.
    """
    gap, piece = (1 << 20, 1 << 24) if far else (1 << 14, 1 << 20)
    axes = [axis for axis in range(target.ndim) if target.shape[axis] > 1]
    span = dtype.itemsize + sum((target.shape[axis] - 1) * strides[axis] for axis in axes)
    alike = dtype == target.dtype and all(strides[axis] == target.strides[axis] for axis in axes)
    if alike and target.flags.c_contiguous:
        return _read_into(file, offset, target.reshape(-1).view(np.uint8))
    if axes:
        outer = max(axes, key=strides.__getitem__)
        count, stride = target.shape[outer], strides[outer]
        step = 1 if count * stride - span > gap else max(1, piece // stride)
        if step < count:
            for first in range(0, count, step):
                part = target[(slice(None),) * outer + (slice(first, first + step),)]
                read_strided(file, offset + first * stride, dtype, strides, part, far)
            return
    _read_into(file, offset, data := np.empty(span, np.uint8))
    target[...] = np.ndarray(target.shape, dtype, data, strides=strides)


def _read_into(file: Any, offset: int, target: Array) -> None:
    file.seek(offset)
    if file.readinto(target.data) < len(target):
        raise OSError(f"the file is cut short: it ends before byte {offset + len(target):,}")
