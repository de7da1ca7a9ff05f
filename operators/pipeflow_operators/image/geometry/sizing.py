"""From the many ways to ask for a size, to an output size and the region of the input that it shows."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, Filter, between
from pipeflow.types import Array

FAR = 2**26

_MODES = ("default", "stretch", "not_larger", "not_smaller")
_ROUNDINGS = {"round": 0.5, "truncate": 0.0, "ceil": 1 - 1e-6}
# By INTERP_*.
_FILTERS = np.array([Filter.NEAREST, Filter.TRIANGLE, Filter.CUBIC, Filter.LANCZOS, Filter.TRIANGLE, Filter.GAUSSIAN])
_INTERPOLATION = Argument(1, lambda kind: np.isin(kind, range(len(_FILTERS))), "one of types.INTERP_*")
FILTER_RULES = dict.fromkeys(("min_filter", "mag_filter"), _INTERPOLATION)


@dataclass(frozen=True)
class Sizing:
    axes: int
    mode: str
    roi_relative: bool
    subpixel_scale: bool
    rounding: str = "round"

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {self.mode!r}")
        if self.rounding not in _ROUNDINGS:
            raise ValueError(f"size_rounding must be one of {tuple(_ROUNDINGS)}, not {self.rounding!r}")

    @property
    def rules(self) -> dict[str, Argument]:
        return _rules(self.axes)

    def plan(self, ctx: Context, sizes: Array, arguments: dict[str, Array]) -> tuple[Array, Array, Array]:
        """The output's size, and the region's start and end, each `[N, axes]`."""
        given = {name: values.reshape(ctx.size, -1) for name, values in arguments.items()}
        start, end = sizes * 0.0, sizes * 1.0
        if "roi_start" in given:
            start, end = (given[name] * (sizes if self.roi_relative else 1) for name in ("roi_start", "roi_end"))
        span = end - start
        ctx.require(span != 0, lambda i: f"the region from {start[i]} to {end[i]} is empty")
        if "resize_x" in given:
            wanted = np.hstack([given[f"resize_{axis}"] for axis in "zyx"[-self.axes :]])
        else:
            wanted = given["size"] if "size" in given else given["scales"] * sizes
        exact = self._fitted(abs(wanted), abs(span), given.get("max_size", np.inf))
        size = np.maximum(np.minimum(exact, FAR) + _ROUNDINGS[self.rounding], 1).astype(np.int64)
        if self.subpixel_scale:  # keep the scale that was asked for, by trimming or growing the region a little
            change = span * (size / exact - 1)
            start = start - change * given.get("alignment", 0.5)
            end = start + span + change
        return size, np.where(wanted < 0, end, start), np.where(wanted < 0, start, end)

    def _fitted(self, wanted: Array, extent: Array, limit: Array | float) -> Array:
        """The output's size before rounding. An extent of 0 was not given."""
        given, scale = wanted > 0, wanted / extent
        if self.mode == "stretch":
            return np.asarray(np.minimum(np.where(given, wanted, extent), limit))
        if not given.all():
            mean = np.where(given, scale, 1).prod(axis=1) ** (1 / np.maximum(given.sum(axis=1), 1))
            scale = np.where(given, scale, mean[:, None])
        if self.mode == "default":
            return np.asarray(np.minimum(np.where(given, wanted, scale * extent), limit))
        scale = scale.min(axis=1) if self.mode == "not_larger" else scale.max(axis=1)
        return np.asarray(extent * np.minimum(scale, (limit / extent).min(axis=1))[:, None])


@functools.cache
def _rules(axes: int) -> dict[str, Argument]:
    return FILTER_RULES | {
        **dict.fromkeys(("size", "scales", "roi_start", "roi_end"), between(-FAR, FAR, axes)),
        **dict.fromkeys(("resize_z", "resize_y", "resize_x"), between(-FAR, FAR)),
        "max_size": between(1, FAR, axes),
        "alignment": between(0, 1, axes),
    }


def filters(size: Array, start: Array, end: Array, min_filter: Array, mag_filter: Array) -> Array:
    """The `Filter` of each axis."""
    kinds = np.where(abs(end - start) > size, min_filter[:, None], mag_filter[:, None])
    return np.asarray(_FILTERS[kinds.astype(np.int64)])


def filter_arguments(interp_type: Any, min_filter: Any, mag_filter: Any) -> dict[str, Any]:
    if not isinstance(interp_type, DataNode) and not _INTERPOLATION.test(np.array(interp_type)).all():
        raise ValueError(_INTERPOLATION.complaint("interp_type", np.array(interp_type)))
    chosen = {"min_filter": min_filter, "mag_filter": mag_filter}
    return {name: interp_type if value is None else value for name, value in chosen.items()}


def region_arguments(roi_start: Any, roi_end: Any) -> dict[str, Any]:
    if (roi_start is None) != (roi_end is None):
        raise ValueError("give both roi_start and roi_end, or neither")
    return {"roi_start": roi_start, "roi_end": roi_end}
