"""Arrays from the bytes of .npy files."""

from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Node, Operator, Ragged, Spec, emit, operator, require_nodes
from pipeflow.errors import SampleError
from pipeflow.pipeline import Pipeline
from pipeflow.types import DataType, as_dtype
from pipeflow_operators.codecs import npy, packed_rows
from pipeflow_operators.storage import StoredSource

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_SAMPLES_TO_TRY = 8


@dataclass(frozen=True)
class NumpyDecoder(Operator):
    spec: Spec
    model: str  # where the spec came from
    convert: bool
    phase = "decode"

    def infer(self, *inputs: Spec) -> Spec:
        return self.spec

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        packed_rows.prepare()

    def run_cpu(self, ctx: Context, files: Ragged) -> Ragged:
        return npy.decode(ctx, files, self.spec, self.model, self.convert)


@operator(name="decoders.numpy")
def numpy(
    data: DataNode,
    /,
    *,
    dtype: DataType | None = None,
    ndim: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Decode the bytes of .npy files. Unless `dtype` and `ndim` are both given, a sample is read now to learn them.

    >>> fn.decoders.numpy(fn.readers.file(file_root=f"{data}/npy", file_filters="*.npy")[0])

    Args:
        dtype: Convert to this type, rounding and clamping as `cast` does.
        ndim: The arrays' rank.
    """
    require_nodes(data)
    if not data.spec.is_bytes:
        raise ValueError(f"the input must be a file's bytes, uint8 1-d, not {data.spec}")
    if ndim is not None and not (isinstance(ndim, int | np.integer) and 0 <= ndim <= 64):
        raise ValueError(f"ndim must be an integer from 0 to 64, not {ndim!r}")
    first = _first_spec(data) if dtype is None or ndim is None else Spec(as_dtype(dtype), int(ndim))
    spec = Spec(first.dtype if dtype is None else as_dtype(dtype), first.ndim if ndim is None else int(ndim))
    return emit(NumpyDecoder(spec, "the output", dtype is not None), data, device=device, name=name)


def _first_spec(data: DataNode) -> Spec:
    """Run what makes `data` once, in a pipeline of its own."""
    if not all(isinstance(root.operator, StoredSource) for root in data.roots):
        raise ValueError(
            "the input does not come from files, so it cannot be looked at in advance: give dtype and ndim"
        )
    with Pipeline(batch_size=1, num_threads=1, seed=0, prefetch_queue_depth=1) as pipe:
        pipe.set_outputs(data)
    problems: list[Exception] = []
    with closing(pipe):
        pipe.build()
        while len(problems) < _SAMPLES_TO_TRY:  # one bad sample must not stop the others
            try:
                return npy.layout_of(pipe.run()[0].at(0)).spec
            except (SampleError, ValueError) as error:
                problems.append(error)
    raise ValueError(f"none of the first samples is an array: {problems[0]}")
