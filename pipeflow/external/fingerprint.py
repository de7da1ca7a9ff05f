"""What tells one Python data set from another of the same length."""

import os
from typing import Any

# Where torch's and torchvision's data sets, and the many that are modelled on them, keep their order.
_ATTRIBUTES = ("indices", "targets", "labels", "samples", "files", "paths", "ids", "tensors", "dataset", "datasets")
_BYTES = 1024


def fingerprint(value: Any, count: int = 64, depth: int = 8) -> Any:
    """Plain data taken from about `count` evenly spaced places in each collection.

    A data set's own `__getitem__` is never called, as it may be slow or random.
    """
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value).rpartition("/")[2]  # files may be moved
    if isinstance(value, bytes):
        return len(value), value[:_BYTES]
    if isinstance(value, int | float):  # as plain numbers, whose repr is the same under every NumPy
        return float(value) if isinstance(value, float) else int(value)
    if not depth:
        return None
    if hasattr(value, "tolist") and hasattr(value, "reshape"):  # an array of any framework
        flat = value.reshape([-1])
        value = flat[:: max(1, len(flat) // count) | 1].tolist()  # an odd step does not keep to one column
    if type(value) is dict:
        value = list(value.values())
    if type(value) in (list, range) or isinstance(value, tuple):
        return [fingerprint(item, max(4, count // 4), depth - 1) for item in value[:: max(1, len(value) // count)]]
    own = getattr(value, "__dict__", {})
    return [fingerprint(own[name], count, depth - 1) for name in _ATTRIBUTES if name in own]
