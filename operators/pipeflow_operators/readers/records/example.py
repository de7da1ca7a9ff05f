"""Taking features out of `tf.train.Example` messages, without the GIL and without copying single strings.

The message nests Features (field 1), their entries (1) of a key (1) and a Feature (2), its list (1 for strings, 2 for
floats, 3 for integers) and the values (1). As in protobuf, unknown fields are passed over, repeated messages merge,
and the last entry with a key wins.
"""

import math

import numpy as np

from pipeflow.custom import Context, Ragged, Row, address, helper, record
from pipeflow.custom.kernels import Task, array_at, task
from pipeflow.types import Array
from pipeflow_operators.readers.records.features import Feature, FeatureType, string

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND = 1 << 3 | _BYTES, 2 << 3 | _BYTES
_STRINGS, _FLOATS, _INTEGERS = 1, 2, 3
_LISTS = {FeatureType.string: _STRINGS, FeatureType.float32: _FLOATS, FeatureType.int64: _INTEGERS}

_SEARCH = record(
    **dict.fromkeys(("message", "message_size", "key", "key_size", "wanted"), np.int64),
    **dict.fromkeys(("kind", "count", "first", "first_size", "longest"), np.int64),  # what was found
    **dict.fromkeys(("target", "capacity", "item_size"), np.int64),  # where values go, once there is room for them
)


def prepare() -> None:
    _extract.load()


class Extraction:
    """One feature of a batch of messages. Run `task` to find it, `allocate`, and if need be run it again to fill."""

    def __init__(self, name: str, feature: Feature, messages: Ragged) -> None:
        self._name, self._feature, self._messages = name, feature, messages
        self._key = np.frombuffer(name.encode(), np.uint8)
        self._rows = rows = np.zeros(len(messages), _SEARCH)
        rows["message"], rows["message_size"] = messages.addresses, messages.sizes
        rows["key"], rows["key_size"], rows["wanted"] = address(self._key), len(self._key), _LISTS[feature.kind]
        self.task = Task(_extract, rows, lambda _: ValueError("the record is not a tf.train.Example"))

    def allocate(self, ctx: Context, limit: int) -> tuple[Ragged, bool]:
        """The output, and whether the task has yet to fill it. Records whose feature does not fit fail."""
        feature, rows, group = self._feature, self._rows, math.prod(self._feature.shape)
        for row in np.flatnonzero(~self._fits(limit)).tolist():
            ctx.fail(row, ValueError(self._complaint(rows[row], limit)))
            rows["count"][row] = rows["longest"][row] = 0
        default = np.zeros(0) if feature.default is None else feature.default
        defaulted = np.flatnonzero(rows["count"] == 0).tolist() if default.size else []
        widths = rows["first_size" if feature.is_one_string else "longest"].copy()
        if feature.is_one_string and not defaulted:
            return Ragged(self._messages.data, widths[:, None], self._messages.offsets + rows["first"]), False
        widths[defaulted] = default.size
        groups = rows["count"] // group if feature.variable else np.ones_like(widths)
        sides = [*[groups] * feature.variable, *feature.shape * (not feature.is_one_string)]
        shapes = np.empty((len(rows), feature.ndim), np.int64)
        for axis, side in enumerate([*sides, widths][: feature.ndim]):
            shapes[:, axis] = side
        output = ctx.allocate(shapes, feature.dtype)
        for row in defaulted:
            output[row][...] = default
        rows["target"], rows["capacity"] = output.addresses, np.minimum(rows["count"], groups * group)
        rows["item_size"] = widths if feature.kind is string else feature.dtype.itemsize
        return output, True

    def _fits(self, limit: int) -> Array:
        feature, rows, group = self._feature, self._rows, math.prod(self._feature.shape)
        if feature.variable:
            shaped = rows["count"] % group == 0
        else:
            present = feature.is_one_string | (rows["count"] == group)
            shaped = np.where(rows["count"] == 0, feature.default is not None, present)
        of_the_kind = (rows["kind"] == 0) | (rows["kind"] == rows["wanted"])
        return np.asarray(shaped & of_the_kind & (rows["count"] * rows["longest"] <= limit))

    def _complaint(self, row: Row, limit: int) -> str:
        feature = self._feature
        if row["kind"] not in (0, row["wanted"]):
            held = next(kind.name for kind, number in _LISTS.items() if number == row["kind"])
            return f"the feature {self._name!r} holds {held} values, not {feature.kind.name}"
        if not row["count"]:
            return f"the record has no feature {self._name!r}, and there is no default"
        if row["count"] * row["longest"] > limit:
            return f"the feature {self._name!r} would be padded to more than max_file_bytes, which is {limit:,}"
        shape = (-1, *feature.shape) if feature.variable else feature.shape
        return f"the feature {self._name!r} has {row['count']} values, which do not make the shape {shape}"


@helper
def _varint(data: Array, at: int, end: int) -> tuple[int, int]:
    """A number and where it ends, which is beyond `end` if it is malformed."""
    number = 0
    for n in range(min(10, end - at)):
        number |= np.int64(data[at + n] & 127) << 7 * n  # type: ignore[assignment]
        if data[at + n] < 128:
            return number, at + n + 1
    return 0, end + 1


@helper
def _field(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """A field's tag, and where its value starts and stops. The tag is 0 if it is malformed."""
    tag, start = _varint(data, at, end)
    wire, stop = tag & 7, end + 1
    if wire in (_VARINT, _BYTES):
        number, stop = _varint(data, start, end)
        if wire == _BYTES:
            start, stop = stop, stop + number if 0 <= number <= end else end + 1
    elif wire in (_FIXED32, _FIXED64):
        stop = start + (4 if wire == _FIXED32 else 8)
    return tag if tag >= 8 and stop <= end else 0, start, stop


@helper
def _find_entry(data: Array, key: Array) -> tuple[int, int]:
    """Where the last entry with this key starts and stops: (0, 0) if there is none, (-1, -1) if malformed."""
    found, at = (0, 0), 0
    while at < len(data):
        tag, inner, at = _field(data, at, len(data))
        while tag == _FIRST and inner < at:
            entry_tag, entry, inner = _field(data, inner, at)
            part, matches = entry, len(key) == 0
            while entry_tag == _FIRST and part < inner:
                part_tag, start, part = _field(data, part, inner)
                if not part_tag:
                    return -1, -1
                if part_tag == _FIRST:
                    matches = part - start == len(key)
                    for n in range(len(key) if matches else 0):
                        matches &= data[start + n] == key[n]
            if not entry_tag:
                return -1, -1
            if entry_tag == _FIRST and matches:
                found = entry, inner
        if not tag:
            return -1, -1
    return found


@helper
def _take_values(row: Row, data: Array, at: int, end: int) -> bool:
    """Count one list's values, and store those that there is room for."""
    target = array_at(row.target, row.capacity * row.item_size, np.uint8)
    while at < end:
        tag, start, at = _field(data, at, end)
        if not tag:
            return False
        if row.kind == _INTEGERS and tag in (_FIRST, 1 << 3 | _VARINT):
            while start < at:
                number, start = _varint(data, start, at)
                if row.count < row.capacity:
                    array_at(row.target, row.capacity, np.int64)[row.count] = number
                row.count += 1
            if start > at:
                return False
        elif row.kind == _FLOATS and tag in (_FIRST, 1 << 3 | _FIXED32):
            if (at - start) % 4:
                return False
            _copy(target[4 * row.count :], data[start:at])
            row.count += (at - start) // 4
        elif row.kind == _STRINGS and tag == _FIRST:
            if not row.count:
                row.first, row.first_size = start, at - start
            slot = target[row.count * row.item_size : (row.count + 1) * row.item_size]
            _copy(slot, data[start:at])
            slot[at - start :] = 0
            row.count, row.longest = row.count + 1, max(row.longest, at - start)
    return True


@helper
def _copy(target: Array, source: Array) -> None:
    for n in range(min(len(target), len(source))):
        target[n] = source[n]


@task(_SEARCH)
def _extract(row: Row, scratch: int) -> bool:
    data = array_at(row.message, row.message_size, np.uint8)
    row.kind = row.count = row.first = row.first_size = row.longest = 0
    at, end = _find_entry(data, array_at(row.key, row.key_size, np.uint8))
    while at < end:
        tag, inner, at = _field(data, at, end)
        while tag == _SECOND and inner < at:
            list_tag, start, inner = _field(data, inner, at)
            if not list_tag:
                return False
            if list_tag & 7 == _BYTES and list_tag >> 3 <= _INTEGERS:
                if list_tag >> 3 != row.kind:  # a Feature has one list, so another kind replaces it
                    row.kind = list_tag >> 3
                    row.count = row.first = row.first_size = row.longest = 0
                if row.kind == row.wanted and not _take_values(row, data, start, inner):
                    return False
    return end >= 0
