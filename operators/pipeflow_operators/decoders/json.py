"""Fields of each sample's JSON document."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from json import loads
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, DataNode, DeviceName, Operator, Ragged, Spec, emit_all, operator
from pipeflow.errors import suggestion
from pipeflow.types import as_dtype

_BYTES = Spec(np.dtype(np.uint8), 1)
_NUMBERS = {int, float, bool}
_LARGEST_BFLOAT16 = (2 - 2.0**-7) * 2.0**127


class Cell(NamedTuple):
    """One sample's value of one field."""

    shape: Sequence[int]
    values: Any  # a flat list, or bytes for text


@dataclass(frozen=True)
class Field:
    key: str
    spec: Spec
    is_text: bool
    default: Cell | None = None

    @classmethod
    def of(cls, key: str, kind: Any, default: Any) -> "Field":
        if not isinstance(key, str):
            raise TypeError(f"a field is named by a string, not by {key!r}")
        ndim = 0
        while get_origin(kind) is list:
            (kind,), ndim = get_args(kind), ndim + 1
        if kind is str and ndim:
            raise ValueError(f"lists of text are not supported. Name one entry, as in '{key}.0'")
        spec = _BYTES if kind is str else Spec(as_dtype(types.FLOAT if kind is float else kind), ndim)
        field = cls(key, spec, kind is str)
        try:
            plain = default if isinstance(default, str | None) else np.asarray(default).tolist()
            return field if default is None else cls(key, spec, field.is_text, field.cell(plain))
        except ValueError as error:
            raise ValueError(f"the default does not fit: {error}") from None

    def read(self, document: Any) -> Cell:
        value = _follow(document, self.key)
        if value is not None and value == value:  # NaN is how pandas writes a missing value
            return self.cell(value)
        if self.default is None:
            keys = list(document) if isinstance(document, dict) else []
            hint = suggestion(self.key, keys) if self.key not in keys else ""
            raise ValueError(f"the field {self.key!r} is missing, null or NaN, and has no default{hint}")
        return self.default

    def cell(self, value: Any) -> Cell:
        if self.is_text:
            if type(value) is not str:
                raise self._refusal(value, "text")
            return Cell((len(encoded := value.encode()),), encoded)
        shape, values = [], [value]
        for _ in range(self.spec.ndim):
            if any(type(row) is not list or len(row) != len(values[0]) for row in values):
                raise self._refusal(value, "a list" + " of equally long lists" * (self.spec.ndim - 1))
            shape.append(len(values[0]) if values else 0)
            values = list(itertools.chain.from_iterable(values))
        if not _NUMBERS.issuperset(map(type, values)):
            wanted = "a list of numbers" if self.spec.ndim else "a number"
            raise self._refusal(value, f"{wanted}. Its type could be given as str, or such as list[float]")
        low, high, is_whole = self._range
        for number in values:
            if (not low <= number <= high or number % 1) if is_whole else high < abs(number) < math.inf:
                raise self._refusal(value, f"within what {self.spec.dtype} can hold")
        return Cell(shape, values)

    def batch(self, cells: Sequence[Cell]) -> Ragged:
        shapes = np.array([cell.shape for cell in cells], np.int64).reshape(len(cells), self.spec.ndim)
        if self.is_text:
            return Ragged.packed(np.frombuffer(bytearray().join(cell.values for cell in cells), np.uint8), shapes)
        values = list(itertools.chain.from_iterable(cell.values for cell in cells))
        exact = np.array(values, self.spec.dtype if self._range[2] else np.float64)
        return Ragged.packed(exact.astype(self.spec.dtype, copy=False), shapes)

    @cached_property
    def _range(self) -> tuple[float, float, bool]:
        """The type's least and greatest values, and whether it holds only whole ones."""
        dtype = self.spec.dtype
        if dtype.kind in "biu":
            return (0, 1, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max, True)
        largest = float(np.finfo(dtype).max) if dtype.kind == "f" else _LARGEST_BFLOAT16
        return -largest, largest, False

    def _refusal(self, value: Any, wanted: str) -> ValueError:
        return ValueError(f"the field {self.key!r} is {value!r:.80}, which is not {wanted}")


def _follow(value: Any, key: str) -> Any:
    """What a key with dots leads to, or None. A dot may also be part of a name."""
    if type(value) is list:
        head, dot, rest = key.partition(".")
        found = value[int(head)] if head.isdecimal() and int(head) < len(value) else None
        return _follow(found, rest) if dot else found
    if type(value) is not dict:
        return None
    if key in value:
        return value[key]
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        if (found := _follow(value.get(key[:end]), key[end + 1 :])) is not None:
            return found
    return None


@dataclass(frozen=True)
class JsonDecoder(Operator):
    fields: tuple[Field, ...]
    phase = "decode"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if not inputs[0].is_bytes:
            raise ValueError(f"the input must be a document's bytes, uint8 1-d, not {inputs[0]}")
        return tuple(field.spec for field in self.fields)

    def run_cpu(self, ctx: Context, documents: Ragged) -> tuple[Ragged, ...]:
        rows, data = [], memoryview(documents.data)
        # On one thread: parsing holds the GIL, so workers would only take turns.
        for row, (start, size) in enumerate(zip(documents.offsets.tolist(), documents.sizes.tolist(), strict=True)):
            try:
                document = _parsed(bytes(data[start : start + size]))
                rows.append([field.read(document) for field in self.fields])
            except ValueError as error:
                ctx.fail(row, error)
        ctx.stop_at_failures()
        return tuple(field.batch(cells) for field, cells in zip(self.fields, zip(*rows, strict=True), strict=True))


def _parsed(data: bytes) -> Any:
    try:
        document = loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error if data else 'it is empty'}") from error
    if not isinstance(document, dict | list):
        raise ValueError(f"the document is {document!r:.80}, which has no fields")
    return document


@operator(name="decoders.json")
def json(
    data: DataNode,
    /,
    fields: str | Sequence[str] | Mapping[str, Any],
    *,
    dtype: Any = None,
    default: Any = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> Any:
    """Give fields of each sample's JSON document, which is parsed once.

    Numbers and booleans are scalars, lists are arrays, and text is UTF-8 bytes. A sample fails if a value is of another
    kind or does not fit its type, or if a field without a default is missing, null or NaN.

    >>> fn.decoders.json(types.Constant(b'{"similarity": 0.31}'), "similarity")
    >>> fn.decoders.json(types.Constant(b'{"a": {"b": [1, 2]}}'), {"a.b": list[int], "c": str}, default={"c": "none"})

    Args:
        fields: A key, which gives a node; a list of keys, which gives a tuple; or a dict from keys to their types,
            which gives a dict. Dots lead into objects and lists, as in "faces.0.box".
        dtype: The type of fields that have none of their own: `float` (float32, the default), `int` (int64), `bool`,
            `str`, any data type, or lists of numbers such as `list[float]` and `list[list[types.INT32]]`.
        default: Stands in for a field that is missing, null or NaN. A dict has a value for each of some fields.
    """
    keys = [fields] if isinstance(fields, str) else list(fields)
    if not keys:
        raise ValueError("name at least one field")
    defaults = default if isinstance(default, Mapping) else dict.fromkeys(keys, default)
    if unknown := [key for key in defaults if key not in keys]:
        raise ValueError(f"there is a default for {unknown[0]!r}, which is not among the fields {keys}")
    kinds = {key: kind for key, kind in fields.items() if kind is not None} if isinstance(fields, Mapping) else {}
    chosen = (Field.of(key, kinds.get(key, float if dtype is None else dtype), defaults.get(key)) for key in keys)
    nodes = emit_all(JsonDecoder(tuple(chosen)), data, device=device, name=name)
    if isinstance(fields, Mapping):
        return dict(zip(keys, nodes, strict=True))
    return nodes[0] if isinstance(fields, str) else nodes
