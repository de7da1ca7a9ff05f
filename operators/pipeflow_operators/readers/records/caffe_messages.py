"""The parts of Caffe's and Caffe2's protocol buffers that their data sets use."""

import functools
from typing import Any

import numpy as np

from pipeflow.errors import import_extra
from pipeflow.types import Array

# Name, number and type of each field. Repeated ones are read whether packed or not.
_SCHEMA = {
    "Datum": "channels 1 int32, height 2 int32, width 3 int32, data 4 bytes, label 5 int32, float_data 6 float[], "
    "encoded 7 bool",
    "TensorProto": "dims 1 int64[], data_type 2 int32, float_data 3 float[], int32_data 4 int32[], byte_data 5 bytes, "
    "string_data 6 bytes[], double_data 9 double[], int64_data 10 int64[]",
    "TensorProtos": "protos 1 TensorProto[]",
}

# For each of Caffe2's type numbers, the field that holds the values and their type.
_TENSORS = {
    1: ("float_data", "float32"), 2: ("int32_data", "int32"), 5: ("int32_data", "bool"), 6: ("int32_data", "uint8"),
    7: ("int32_data", "int8"), 8: ("int32_data", "uint16"), 9: ("int32_data", "int16"), 10: ("int64_data", "int64"),
    13: ("double_data", "float64"),
}  # fmt: skip
_FLOAT, _BYTE, _STRING = 1, 3, 4


def parse(kind: str, value: bytes) -> Any:
    message = _messages()[kind]
    try:
        return message.FromString(value)
    except import_extra("google.protobuf.message", "formats").DecodeError:
        raise ValueError(f"the record is damaged, or is not a {kind}") from None


def tensor(proto: Any) -> Array:
    """A TensorProto's values, flat."""
    kind = proto.data_type or _FLOAT
    if kind == _BYTE or (kind == _STRING and len(proto.string_data) == 1):
        return np.frombuffer(proto.byte_data if kind == _BYTE else proto.string_data[0], np.uint8)
    if kind not in _TENSORS:
        raise ValueError(
            f"a tensor has {len(proto.string_data)} strings"
            if kind == _STRING
            else f"tensors of type {kind} are not supported"
        )
    name, dtype = _TENSORS[kind]
    return np.array(getattr(proto, name)).astype(dtype)


@functools.cache
def _messages() -> dict[str, Any]:
    """The message classes by name. They live in a pool of their own, so they cannot clash with a framework's."""
    descriptors, pools, factory = (
        import_extra(f"google.protobuf.{module}", "formats")
        for module in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="caffe.proto")
    for message, fields in _SCHEMA.items():
        described = file.message_type.add(name=message)
        for name, number, declared in map(str.split, fields.split(",")):
            kind = declared.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == declared else kinds.LABEL_REPEATED
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": getattr(kinds, f"TYPE_{kind.upper()}")}
            described.field.add(name=name, number=int(number), label=label, **typed)
    pool = pools.DescriptorPool()
    pool.Add(file)
    return {name: factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _SCHEMA}
