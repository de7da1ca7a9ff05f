"""Caffe's and Caffe2's data sets: LMDB databases of protocol buffers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Spec, operator
from pipeflow.errors import DatasetError
from pipeflow.types import UINT8, Array, DataType, as_dtype
from pipeflow_operators.readers.records import lmdb
from pipeflow_operators.readers.records.caffe_messages import parse, tensor
from pipeflow_operators.readers.records.shards import Shards
from pipeflow_operators.storage import (
    STORED_READER,
    FileSet,
    Paths,
    StoredSource,
    display,
    emit_stored,
    file_indexes,
    path_list,
)

_SINGLE, _SPARSE, _DENSE, _WEIGHTED_SPARSE, _NO_LABEL = range(5)
_RECORDS_TO_TRY = 16


@dataclass(frozen=True, eq=False)
class DatabaseReader(StoredSource):
    paths: tuple[str, ...] = field(repr=False)

    def outputs(self, value: bytes) -> list[Array]:
        raise NotImplementedError

    def open(self) -> "Databases":
        return Databases(self, lmdb.find_databases(self.storage, self.paths))


class Databases(Shards):
    def __init__(self, reader: DatabaseReader, paths: list[str]) -> None:
        storage = reader.storage
        super().__init__(storage, paths, file_indexes(storage, ("lmdb", 3), paths, lambda p: lmdb.index(storage, p)))
        self._reader = reader

    def read(self, ctx: Context, files: FileSet, shards: Array, starts: Array, sizes: Array) -> tuple[Ragged, ...]:
        values, specs = files.read(ctx, *self.ranges_of(shards, starts, sizes)), ctx.node.specs
        samples: list[list[Array] | None] = [None] * ctx.size
        for row in range(ctx.size):  # protobuf holds the GIL, so the workers would not help
            try:
                samples[row] = _conforming(self._reader.outputs(values[row].tobytes()), specs)
            except ValueError as error:
                ctx.fail(row, error)
        return tuple(ctx.stack([sample and sample[n] for sample in samples], n) for n in range(len(specs)))


def _conforming(outputs: list[Array], specs: tuple[Spec, ...]) -> list[Array]:
    for n, (output, spec) in enumerate(zip(outputs, specs, strict=True)):
        if (output.dtype, output.ndim) != (spec.dtype, spec.ndim):
            first = f"{spec.ndim}-d {spec.dtype}"
            raise ValueError(f"output {n} is {output.ndim}-d {output.dtype}, but in the first record it is {first}")
    return outputs


@dataclass(frozen=True, eq=False)
class CaffeReader(DatabaseReader):
    image: bool
    label: bool
    raw: bool
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        image = Spec(self.dtype, 3, "HWC") if self.raw else Spec(self.dtype, 1)
        return (image,) * self.image + (Spec(np.dtype(np.int32), 1),) * self.label

    def outputs(self, value: bytes) -> list[Array]:
        datum = parse("Datum", value)
        label = np.array([datum.label] * datum.HasField("label"), np.int32)
        return ([self._image(datum)] if self.image else []) + [label] * self.label

    def _image(self, datum: Any) -> Array:
        if datum.float_data and self.dtype == np.uint8:
            raise ValueError("the record holds floats. Read it with dtype=types.FLOAT")
        if datum.encoded and (self.raw or self.dtype != np.uint8):
            raise ValueError("the record holds an encoded image. Read it as bytes, and use fn.decoders.image")
        values = np.array(datum.float_data, np.float32) if datum.float_data else np.frombuffer(datum.data, np.uint8)
        shape = datum.channels, datum.height, datum.width
        if self.raw and (min(shape) < 0 or shape[0] * shape[1] * shape[2] != len(values)):
            raise ValueError(f"the record has {len(values)} values, but its channels, height and width are {shape}")
        return (values.reshape(shape).transpose(1, 2, 0) if self.raw else values).astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Caffe2Reader(DatabaseReader):
    image: bool
    label_type: int
    num_labels: int
    additional_inputs: int
    bbox: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self._specs

    @cached_property
    def _specs(self) -> tuple[Spec, ...]:
        """Only the records say what types they hold, so the first good one is read while tracing."""
        problem = "there are none"
        try:
            paths = lmdb.find_databases(self.storage, self.paths)
            for path in paths:
                for value in lmdb.first_values(self.storage, path, _RECORDS_TO_TRY):
                    try:
                        return tuple(Spec(a.dtype, a.ndim, "HWC" * (a.ndim == 3)) for a in self.outputs(value))
                    except ValueError as error:
                        problem = str(error)
        except OSError as error:
            raise DatasetError(str(error)) from error
        raise DatasetError(f"none of the first records of {display(paths[0])} can be read: {problem}")

    def outputs(self, value: bytes) -> list[Array]:
        protos = parse("TensorProtos", value).protos
        labels = {_NO_LABEL: 0, _WEIGHTED_SPARSE: 2}.get(self.label_type, 1)
        if len(protos) < (needed := self.image + labels + self.additional_inputs + self.bbox):
            raise ValueError(f"the record has {len(protos)} tensors, but the arguments call for {needed}")
        tensors = map(tensor, protos)
        outputs = [self._image(next(tensors), tuple(protos[0].dims), bool(protos[0].string_data))] if self.image else []
        outputs += [self._label(*(next(tensors) for _ in range(labels)))] if labels else []
        outputs += [next(tensors) for _ in range(self.additional_inputs + self.bbox)]
        if self.bbox and len(outputs[-1]) != 4:
            raise ValueError(f"a box has 4 values, not {len(outputs[-1])}")
        return outputs

    def _image(self, values: Array, sides: tuple[int, ...], encoded: bool) -> Array:
        if encoded:
            return values
        if len(sides) not in (2, 3) or min(sides) < 0 or np.prod(sides, dtype=object) != len(values):
            raise ValueError(f"the image has {len(values)} values, but its dimensions are {sides}")
        return values.reshape((*sides, 1)[:3])

    def _label(self, values: Array, weights: Array | None = None) -> Array:
        if self.label_type == _SINGLE and len(values) != 1:
            raise ValueError(f"the record has {len(values)} labels. Is label_type right?")
        if self.label_type in (_SINGLE, _DENSE):
            return values
        if not ((values >= 0) & (values < self.num_labels) & (values % 1 == 0)).all():
            raise ValueError(f"labels must be from 0 to num_labels - 1, {self.num_labels - 1}, not {values.tolist()}")
        if weights is not None and len(weights) != len(values):
            raise ValueError(f"there are {len(values)} labels but {len(weights)} weights")
        dense = np.zeros(self.num_labels, values.dtype if weights is None else np.float32)
        dense[values.astype(np.int64)] = 1 if weights is None else weights
        return dense


def _emit(reader: DatabaseReader, options: dict[str, Any]) -> DataNode | tuple[DataNode, ...]:
    if not (outputs := emit_stored(reader, **options)):
        raise ValueError("the arguments leave no output")
    return outputs[0] if len(outputs) == 1 else outputs


@operator(name="readers.caffe", forwards=STORED_READER)
def caffe(
    *,
    path: Paths,
    image_available: bool = True,
    label_available: bool = True,
    raw: bool = False,
    dtype: DataType = UINT8,
    **options: Any,
) -> DataNode | tuple[DataNode, ...]:
    """Read Caffe LMDB databases, and give each record's data and its int32 label of shape (1,).

    >>> fn.readers.caffe(path=f"{data}/caffe_lmdb")

    Args:
        path: The databases' folders or data files.
        image_available: Whether to give the data.
        label_available: Whether to give the label. A record without one gives shape (0,).
        raw: The records hold pixels rather than encoded images: give them as HWC images, with the channels in the
            order stored (BGR from Caffe's tools). Otherwise they are given flat, plane after plane.
        dtype: uint8, or float32 for records of floats.
    """
    if as_dtype(dtype) not in (np.uint8, np.float32):
        raise ValueError(f"dtype must be uint8 or float32, not {as_dtype(dtype)}")
    flags = bool(image_available), bool(label_available), bool(raw)
    return _emit(CaffeReader(path_list("path", path), *flags, as_dtype(dtype)), options)


@operator(name="readers.caffe2", forwards=STORED_READER)
def caffe2(
    *,
    path: Paths,
    image_available: bool = True,
    label_type: int = 0,
    num_labels: int = 1,
    additional_inputs: int = 0,
    bbox: bool = False,
    **options: Any,
) -> DataNode | tuple[DataNode, ...]:
    """Read Caffe2 LMDB databases, and give each record's image, label, further tensors and box, in that order.

    An encoded image is given as bytes, and a raw one as HWC. The other outputs are flat, in their stored types.

    >>> fn.readers.caffe2(path=f"{data}/caffe2_lmdb")

    Args:
        path: The databases' folders or data files.
        image_available: Whether the records begin with an image.
        label_type: 0 for one label; 1 for a list of classes, given as `num_labels` zeros and ones; 2 for a vector;
            3 for a list of classes and one of weights, given as `num_labels` float32; 4 for none.
        num_labels: The number of classes, for label types 1 and 3.
        additional_inputs: How many tensors follow the label.
        bbox: Whether a box of four values follows those.
    """
    if label_type not in range(5):
        raise ValueError(f"label_type must be from 0 to 4, not {label_type!r}")
    if num_labels not in range(1, 2**31) or additional_inputs not in range(2**31):
        raise ValueError("num_labels must be a positive integer, and additional_inputs an integer that is not negative")
    settings = bool(image_available), int(label_type), int(num_labels), int(additional_inputs), bool(bbox)
    return _emit(Caffe2Reader(path_list("path", path), *settings), options)
