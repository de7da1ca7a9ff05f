"""Records whose `channels` is the constant 3.

Numba optimises a helper before it inlines it, so a loop over channels unrolls only if the count is part of a type.
"""

import contextlib
from typing import Any

from numba import extending, types

from pipeflow.native.cache import announce_fallback
from pipeflow.native.intrinsics import intrinsic


def _three(context: Any, builder: Any, row_type: Any, row: Any) -> Any:
    return context.get_constant(row_type.typeof("channels"), 3)


_rgb_record: Any = None
with contextlib.suppress(AttributeError, TypeError):  # Numba does not promise that its records can be extended

    class _RgbRecord(types.Record):  # type: ignore[misc]
        def __init__(self, plain: Any) -> None:
            fields = [(name, {"type": kind, "offset": plain.offset(name)}) for name, kind in plain.members]
            super().__init__(fields, plain.size, plain.aligned)
            self.name = f"Rgb{plain.name}"

    extending.register_model(_RgbRecord)(extending.models.RecordModel)
    extending.lower_getattr(_RgbRecord, "channels")(_three)
    _rgb_record = _RgbRecord


@intrinsic
def as_rgb(typing: Any, row: Any) -> Any:
    """The same record, for code that is compiled anew with three channels."""
    try:
        result = _rgb_record(row)
    except (AttributeError, TypeError, KeyError):
        announce_fallback("kernels on RGB images are slower", "its record type cannot be extended")
        result = row
    return result(row), lambda context, builder, signature, values: values[0]
