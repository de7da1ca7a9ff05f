"""The readers of .npy, .npz and HDF5 files."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from pipeflow.custom import DataNode, emit_reader, operator, take_options
from pipeflow_operators.readers.arrays.catalog import Key, count_samples
from pipeflow_operators.readers.arrays.datasets import LARGE_SAMPLE, ArrayReader
from pipeflow_operators.readers.arrays.formats import Format, Hdf5, Member, Npy, Npz
from pipeflow_operators.readers.arrays.region import Region
from pipeflow_operators.readers.rows.source import ROWS_READER, Found, select

Names: TypeAlias = str | Sequence[str]
SampleAxis: TypeAlias = int | Mapping[str, int] | None

_HINTS = ("cache_header_information", "register_buffers", "use_o_direct")
_FORWARDS = (Region, *ROWS_READER)


@operator(name="readers.numpy", hints=_HINTS, forwards=_FORWARDS)
def numpy(*, file_filter: Names = "*.npy", sample_axis: int | None = None, **options: Any) -> DataNode:
    """Read arrays from .npy files. The first file sets the type and the rank.

    >>> fn.readers.numpy(file_root=f"{data}/npy")
    >>> fn.readers.numpy(files=f"{data}/stacked.npy", sample_axis=-1, roi_start=[1, 0], rel_roi_end=[1.0, 0.5])

    Args:
        file_filter: Glob patterns for the files in folders.
        sample_axis: The axis along which each file holds many samples. By default a file is one sample.
    """
    return _emit(Npy, file_filter, None, sample_axis, None, dict(options))[""]


@operator(name="readers.npz", hints=_HINTS, forwards=_FORWARDS)
def npz(
    *,
    file_filter: Names = "*.npz",
    keys: Names | None = None,
    sample_axis: SampleAxis = None,
    roi_keys: Names | None = None,
    **options: Any,
) -> dict[str, DataNode]:
    """Read .npz archives, compressed or not, and give their arrays by name. The first file sets the types and ranks.

    >>> fn.readers.npz(file_root=f"{data}/npz", keys=["x", "y"], sample_axis=-1)

    Args:
        file_filter: Glob patterns for the files in folders.
        keys: The arrays to read, as names or regular expressions. By default, all.
        sample_axis: The axis along which the arrays hold many samples, or a dict with one for each key. By default a
            file is one sample.
        roi_keys: The arrays that the region applies to. By default, all but those whose samples are scalars.
    """
    return _emit(Npz, file_filter, keys, sample_axis, roi_keys, dict(options))


@operator(name="readers.hdf5", hints=_HINTS, forwards=_FORWARDS)
def hdf5(
    *,
    file_filter: Names = ("*.h5", "*.hdf5", "*.hdf"),
    keys: Names | None = None,
    sample_axis: SampleAxis = None,
    roi_keys: Names | None = None,
    **options: Any,
) -> dict[str, DataNode]:
    """Read HDF5 files, and give their data sets by path. The first file sets the types and ranks.

    >>> fn.readers.hdf5(file_root=f"{data}/hdf5", keys=["records", "labels"], sample_axis=0)

    Args:
        file_filter: Glob patterns for the files in folders.
        keys: The data sets to read, as paths such as "train/images" or regular expressions. By default, all.
        sample_axis: The axis along which they hold many samples, or a dict with one for each key. By default a file
            is one sample.
        roi_keys: The data sets that the region applies to. By default, all but those whose samples are scalars.
    """
    keys = keys if keys is None else [key.removeprefix("/") for key in ([keys] if isinstance(keys, str) else keys)]
    return _emit(Hdf5, file_filter, keys, sample_axis, roi_keys, dict(options))


def _emit(
    make: type[Format],
    file_filter: Names,
    wanted: Names | None,
    sample_axis: SampleAxis,
    roi_keys: Names | None,
    options: dict[str, Any],
) -> dict[str, DataNode]:
    region, found = take_options(Region, options), Found.by(options, file_filter)
    kind, asked = make(found.storage), [wanted] if isinstance(wanted, str) else wanted or ()

    def look(path: str) -> dict[str, Member]:
        if not (names := select(kind.keys(path, asked), wanted, "array")):
            raise ValueError("it holds no arrays")
        return dict(zip(names, kind.members(path, names), strict=True))

    members = found.first(look)
    axes = sample_axis if isinstance(sample_axis, Mapping) else dict.fromkeys(members, sample_axis)
    if set(axes) != set(members):
        raise ValueError(f"sample_axis must have an axis for each of {list(members)}, but has {list(axes)}")
    keys = {name: Key.of(name, member, axes[name]) for name, member in members.items()}
    count_samples(list(keys.values()), list(members.values()))
    cropped = [name for name in select(keys, roi_keys, "array") if keys[name].spec.ndim] if region.arguments else []
    if region.arguments and not cropped:
        raise ValueError("a region was given, but the samples are scalars")
    for name in cropped:
        region.axes(keys[name].spec.ndim)
    reader = ArrayReader(
        storage=found.storage,
        found=found,
        specs=tuple(key.spec for key in keys.values()),
        format=kind,
        keys=tuple(keys.values()),
        region=region,
        cropped=frozenset(cropped),
        small_files=make is Npy and sample_axis is None and members[""].layout.end < LARGE_SAMPLE,
    )
    return dict(zip(keys, emit_reader(reader, **options, **region.arguments), strict=True))
