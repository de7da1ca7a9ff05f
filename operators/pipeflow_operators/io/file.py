"""Reading files whose paths come from the graph."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Node, Operator, Ragged, Spec, emit, operator
from pipeflow_operators.storage import FileSet, Storage, absolute, is_url, local

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True, eq=False)
class ReadFile(Operator):
    storage: Storage = field(repr=False)
    phase = "read"

    def infer(self, *inputs: Spec) -> Spec:
        if not inputs[0].is_bytes:
            raise ValueError(f"a path must be bytes, which is 1-d uint8, not {inputs[0].ndim}-d {inputs[0].dtype}")
        return Spec(np.dtype(np.uint8), 1)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        local.prepare()

    def run_cpu(self, ctx: Context, encoded: Ragged) -> Ragged:
        paths = [os.fsdecode(encoded[row].tobytes().rstrip(b"\0")) for row in range(ctx.size)]
        ctx.require(
            np.array([path != "" and "\0" not in path for path in paths]),
            lambda _: "the path is empty, or has a NUL character in it",
        )
        for row, path in enumerate(paths):
            try:
                if is_url(path):
                    self.storage.remote.locate(path)
            except OSError as error:
                ctx.fail(row, error)
        ctx.stop_at_failures()
        return FileSet(self.storage, list(map(absolute, paths))).read(ctx, np.arange(ctx.size))


@operator(name="io.file.read", hints=("dont_use_mmap", "use_o_direct"), forwards=[Storage])
def read(
    filepaths: DataNode,
    /,
    *,
    device: DeviceName | None = None,
    name: str | None = None,
    **options: Any,
) -> DataNode:
    """Read the file or URL that each sample names, and give its bytes. A path is UTF-8, and may be padded with zeros.

    >>> fn.io.file.read(types.Constant(np.frombuffer(f"{data}/train-0.rec".encode(), np.uint8)))
    """
    return emit(ReadFile(Storage(**options)), filepaths, device=device, name=name)
