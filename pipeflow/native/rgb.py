"""Records whose `channels` is the constant 3.

Numba optimises a helper before it inlines it, so a loop over channels unrolls only if the count is part of a type.
"""

from typing import Any

from numba import types
from numba.core.datamodel import models
from numba.extending import lower_getattr, register_model

from pipeflow.native.intrinsics import intrinsic


class _RgbRecord(types.Record):  # type: ignore[misc]
    def __init__(self, plain: Any) -> None:
        self.__dict__.update({name: value for name, value in vars(plain).items() if name != "_code"})
        self.name = f"Rgb{plain.name}"


def _three(context: Any, builder: Any, row_type: Any, row: Any) -> Any:
    return context.get_constant(row_type.typeof("channels"), 3)


register_model(_RgbRecord)(models.RecordModel)
lower_getattr(_RgbRecord, "channels")(_three)


@intrinsic
def as_rgb(typing: Any, row: Any) -> Any:
    """The same record, for code that is compiled anew with three channels."""
    return _RgbRecord(row)(row), lambda context, builder, signature, values: values[0]
