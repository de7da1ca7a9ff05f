"""`types.ScalarConstant`."""

import builtins
from collections.abc import Callable
from typing import Any

from pipeflow.core.dtypes import DALIDataType, DataType, to_dali_type
from pipeflow.graph.builtin import Constant
from pipeflow.graph.node import DataNode
from pipeflow.graph.trace import constant


def _as(dtype: str) -> Callable[["ScalarConstant"], "ScalarConstant"]:
    return lambda self: ScalarConstant(self.value, dtype)


class ScalarConstant(DataNode):
    """A number with a type, as in `images * types.Constant(2).uint8()`. It is a node, and also has its value."""

    def __init__(self, value: Any, dtype: DataType | None = None) -> None:
        super().__init__(constant(value, dtype=dtype, shape=()).node)

    @property
    def value(self) -> Any:
        assert isinstance(self.node.operator, Constant)
        return self.node.operator.value.item()

    @property
    def dtype(self) -> DALIDataType:
        return to_dali_type(self.spec.dtype)

    def __bool__(self) -> builtins.bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    uint8, uint16, uint32, uint64 = _as("u1"), _as("u2"), _as("u4"), _as("u8")
    int8, int16, int32, int64 = _as("i1"), _as("i2"), _as("i4"), _as("i8")
    float16, float32, float64, bool = _as("f2"), _as("f4"), _as("f8"), _as("?")
