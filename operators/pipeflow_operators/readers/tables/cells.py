"""Arrow columns as NumPy data, without a step per row."""

import contextlib
import functools
import io
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pipeflow.custom import Ragged, Spec, saturated, starts
from pipeflow.errors import DataWarning, import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs import npy, packed_rows

ZIP_MAGIC = b"PK\x03\x04"


@functools.cache
def arrow() -> Any:
    import_extra("pyarrow.compute", "formats")
    return import_extra("pyarrow", "formats")


def is_bytes(kind: Any) -> bool:
    types = arrow().types
    binary = types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)
    return bool(binary or types.is_fixed_size_binary(kind))


def _is_text(kind: Any) -> bool:
    types = arrow().types
    return bool(is_bytes(kind) or types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _plain(array: Any) -> Any:
    """Without dictionary coding or an extension's wrapper, and with maps as lists of structs."""
    pa = arrow()
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if pa.types.is_map(kind := array.type):
        return array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    return _plain(array.dictionary_decode()) if pa.types.is_dictionary(kind) else array


def innermost(array: Any) -> Any:
    """The values inside any lists."""
    return innermost(array.flatten()) if _is_list((array := _plain(array)).type) else array


def content(array: Any) -> Literal["plain", "text", "bytes"]:
    array = innermost(array)
    return "bytes" if is_bytes(array.type) else "text" if _is_text(array.type) else "plain"


def whole(column: Any) -> Any:
    """A table's column as one array. It has several chunks only where its strings exceed 2 GiB."""
    pa = arrow()
    if len(chunks := getattr(column, "chunks", [column])) < 2:
        return chunks[0] if chunks else pa.nulls(0, column.type)
    return (column.cast(pa.large_binary()) if _is_text(column.type) else column).combine_chunks()


def is_untyped(kind: Any) -> bool:
    """Whether a column has Arrow's null type inside any lists, as one does that was written without values."""
    return is_untyped(kind.value_type) if _is_list(kind) else bool(arrow().types.is_null(kind))


def is_media(kind: Any) -> bool:
    """Whether it is the type of Hugging Face's images and audio."""
    return bool(arrow().types.is_struct(kind)) and {field.name for field in kind} == {"bytes", "path"}


def by_name(columns: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict`, but no column is lost in silence."""
    found = {}
    for name, column in columns:
        if name in found:
            warnings.warn(
                f"several columns or fields of structs are named {name!r}, and only the last is read. Rename one",
                DataWarning,
                stacklevel=1,
            )
        found[name] = column
    return found


def all_leaves(columns: Iterable[tuple[str, Any]], paths: bool = False) -> dict[str, Any]:
    return by_name(leaf for name, array in columns for leaf in leaves(name, array, paths).items())


def leaves(name: str, array: Any, paths: bool = False) -> dict[str, Any]:
    """A column, or one for each field of its structs, named as in "objects.bbox".

    An image or a sound stands for its bytes. With `paths`, "image.path" is there too.
    """
    pa, plain = arrow(), _plain(array)
    if pa.types.is_struct(plain.type):
        fields = by_name(zip((field.name for field in plain.type), plain.flatten(), strict=True))
        if is_media(plain.type):
            data = fields["bytes"].cast(pa.binary()) if is_untyped(fields["bytes"].type) else fields["bytes"]
            return {name: data} | ({f"{name}.path": fields["path"]} if paths else {})
        return all_leaves(((f"{name}.{key}", field) for key, field in fields.items()), paths)
    if _is_list(plain.type) and (inner := leaves(name, items := plain.flatten(), paths)).get(name) is not items:
        offsets, nulls = pa.array(np.append(0, _lengths(plain).cumsum())), plain.is_null()
        return {key: pa.LargeListArray.from_arrays(offsets, values, mask=nulls) for key, values in inner.items()}
    return {name: array}


def _lengths(lists: Any) -> Array:
    return np.asarray(arrow().compute.list_value_length(lists).fill_null(0).to_numpy(), np.int64)


def _text(array: Any) -> tuple[Array, Array]:
    """Each string's length, and all their bytes."""
    array = array.cast(arrow().large_binary())
    array = array.fill_null(b"") if array.null_count else array
    if not len(array):
        return np.empty(0, np.int64), np.empty(0, np.uint8)
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return np.diff(bounds), np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]


def _numbers(array: Any) -> Any:
    """Times count their own unit, and decimals become floats."""
    pa, kind = arrow(), array.type
    if pa.types.is_temporal(kind) and kind.bit_width <= 64:
        return array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    if pa.types.is_null(kind):
        return array.cast(pa.float32())
    if pa.types.is_decimal(kind):
        return array.cast(pa.float64())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array
    raise ValueError(f"its values, of the type {kind}, cannot be read; leave it out with columns=")


def _dense(array: Any) -> Array | None:
    """Numbers without nulls, perhaps in lists of one fixed size, which need no copy."""
    types, shape = arrow().types, [len(array)]
    while types.is_fixed_size_list(array.type) and not array.null_count:
        shape.append(array.type.list_size)
        array = array.flatten()
    is_plain = (types.is_integer(array.type) or types.is_floating(array.type)) and not array.null_count
    return array.to_numpy().reshape(shape) if is_plain else None


@dataclass(frozen=True)
class Cells:
    """A column being converted, with what is wrong with its rows."""

    name: str
    fill: float | None  # for nulls and for the gaps in uneven lists; None makes those bad samples
    limit: int  # on the bytes that padding and unpacking may make
    problems: dict[int, str]

    def _blame(self, rows: Array, problem: str) -> None:
        for row in np.unique(rows).tolist():
            self.problems.setdefault(row, f"the column {self.name!r} {problem}")

    def _nulls(self, array: Any, owners: Array) -> Array:
        nulls = np.asarray(array.is_null().to_numpy(zero_copy_only=False))
        if self.fill is None:
            self._blame(owners[nulls], "has a null; fill_value= would stand in for it, or leave it out with columns=")
        return nulls

    def values(self, column: Any) -> packed_rows.Column:
        """Each level of lists is an axis, and so are the bytes of a string."""
        array, count = _plain(column), len(column)
        if (dense := _dense(column)) is not None:
            return dense
        owners, extents = np.arange(count), []  # the row of each element at this depth
        levels: list[Array] = []
        while _is_list(array.type) or _is_text(array.type):
            owners = np.repeat(owners, levels[-1]) if levels else owners
            if array.null_count:
                self._nulls(array, owners)
            lengths, inner = _text(array) if _is_text(array.type) else (_lengths(array), _plain(array.flatten()))
            extents.append(extent := np.full(count, getattr(array.type, "list_size", 0)))
            np.maximum.at(extent, owners, lengths)
            if levels and self.fill is None and _is_list(array.type):
                self._blame(owners[lengths != extent[owners]], "has uneven lists; fill_value= would pad them")
            levels.append(lengths)
            if isinstance(inner, np.ndarray):
                flat, padding = inner, np.zeros(1, np.uint8)
                break
            array = inner
        else:
            flat, padding = self._leaf(_numbers(array), owners, levels)
            if arrow().types.is_decimal(array.type) and not array.type.scale and (abs(flat) >= 2**53).any():
                warnings.warn(
                    f"the column {self.name!r} has whole decimals beyond 2**53, which are rounded to float64. If they "
                    "are ids, save them as integers or text",
                    DataWarning,
                    stacklevel=1,
                )
        if not levels:
            return flat
        shapes = np.stack(extents, axis=1)
        if (size := shapes.prod(axis=1, dtype=float).sum()) != len(flat):
            if size * flat.itemsize > self.limit:
                raise ValueError(f"padding the column {self.name!r} would exceed max_file_bytes, {self.limit:,}")
            if not isinstance(inner, np.ndarray):  # strings are always padded with zeros
                self._check_padding(padding)
            flat = _padded(flat, levels, shapes, padding)
        if (shape := getattr(column.type, "shape", None)) and hasattr(column.type, "permutation"):  # Arrow's tensors
            order = column.type.permutation or list(range(len(shape)))
            if order != np.argsort(order).tolist():  # pyarrow writes the inverse of what the specification says
                raise ValueError(f"the permutation {order} of its tensors is ambiguous; store them contiguously")
            return flat.reshape(count, *shape).transpose(0, *(axis + 1 for axis in order))
        return Ragged.packed(flat, shapes)

    def _check_padding(self, padding: Array) -> None:
        if self.fill is not None and padding.dtype.kind != "f" and padding.item() != self.fill:
            warnings.warn(
                f"the column {self.name!r} is padded with {padding.item()}, since its type, {padding.dtype}, cannot "
                f"hold the fill_value {self.fill}. Give fill_value as a dict, with another value for this column",
                DataWarning,
                stacklevel=1,
            )

    def _leaf(self, array: Any, owners: Array, levels: list[Array]) -> tuple[Array, Array]:
        present = (array.drop_null() if array.null_count else array).to_numpy(zero_copy_only=False)
        dtype, fill = present.dtype, np.array([self.fill or 0])
        padding = saturated(np, np.nan_to_num(fill) if dtype.kind != "f" else fill, dtype)
        if not array.null_count:
            return present, padding
        owners = np.repeat(owners, levels[-1]) if levels else owners
        nulls = self._nulls(array, owners)
        if dtype.kind != "f" and padding != fill:
            self._blame(owners[nulls], f"has a null, and its type, {dtype}, cannot hold the fill_value {self.fill}")
        flat = np.full(len(array), padding)
        flat[~nulls] = present
        return flat, padding

    def arrays(self, files: packed_rows.Column, spec: Spec) -> packed_rows.Column:
        """From cells that are each a whole .npy file, or a .npz with one array: Petastorm's."""
        assert isinstance(files, Ragged)
        with contextlib.suppress(ValueError):  # usually all have one header
            if files.is_uniform and (layout := npy.layout_of(files[0])).is_plain and layout.spec == spec:
                headers, data = np.split(files.as_dense()[:, : layout.end], [layout.offset], axis=1)
                if (headers == headers[0]).all():
                    return np.ascontiguousarray(data).view(spec.dtype).reshape(len(data), *layout.shape)
        cells = []
        for row in range(len(files)):
            cells.append(np.full((0,) * spec.ndim, self.fill or 0, spec.dtype))
            try:
                if len(files[row]) or self.fill is None:
                    array = unpacked(files[row].data, self.limit)
                    if (found := Spec(array.dtype.newbyteorder("="), array.ndim)) != spec:
                        raise npy.mismatch(found, spec, "its first cell")
                    cells[-1] = array
            except Exception as error:
                self._blame(np.array([row]), f"has a bad cell: {error}")
        return packed_rows.joined(cells, spec)


def unpacked(cell: Any, limit: int) -> Array:
    if cell[: len(ZIP_MAGIC)] != ZIP_MAGIC:
        return npy.load(cell)
    with zipfile.ZipFile(io.BytesIO(cell)) as archive:
        if len(entries := archive.infolist()) != 1 or entries[0].file_size > limit:
            raise ValueError(f"an archive must hold one array of at most max_file_bytes, {limit:,}")
        with archive.open(entries[0]) as member:
            return npy.load(member.read(entries[0].file_size))


def _padded(flat: Array, levels: list[Array], shapes: Array, padding: Array) -> Array:
    """Nested lists as boxes of these shapes."""
    sizes = shapes.prod(axis=1)
    owners, places = np.arange(len(shapes)), starts(sizes)
    for depth, lengths in enumerate(levels):
        owners = np.repeat(owners, lengths)
        strides = shapes[:, depth + 1 :].prod(axis=1)
        places = np.repeat(places, lengths) + packed_rows.spans(0 * lengths, lengths) * strides[owners]
    boxes = np.full(sizes.sum(), padding)
    boxes[places] = flat
    return boxes
