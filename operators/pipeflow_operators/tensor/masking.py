"""Keeping the entries that a mask names."""

from dataclasses import dataclass

import numpy as np

from pipeflow.custom import (
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Extents,
    Node,
    Ragged,
    Spec,
    Strided,
    add_node,
    operator,
    starts,
    unrolled,
)


@dataclass(frozen=True)
class BooleanMask(CopyOperator):
    """The mask is on the host, since it decides the shapes."""

    def infer(self, *inputs: Spec) -> Spec:
        data, mask = inputs
        if mask.dtype != np.bool_ or not 1 <= mask.ndim <= data.ndim:
            raise ValueError(f"the mask must be bool, with 1 to {data.ndim} axes, not {mask}. A comparison gives one")
        return Spec(data.dtype, data.ndim - mask.ndim + 1, data.layout if mask.ndim == 1 else "")

    def known_shape(self, node: Node, index: int) -> Extents:
        return None, *node.inputs[0].extents[node.inputs[1].spec.ndim :]

    def run_cpu(self, ctx: Context, data: Ragged, mask: Ragged) -> Ragged:
        covered, rest = np.hsplit(data.shapes, [mask.shapes.shape[1]])
        ctx.require(covered == mask.shapes, lambda i: f"a mask of shape {mask.shapes[i]} is used on {data.shapes[i]}")
        sample, entry = (numbers[ctx.pack(mask).data] for numbers in unrolled(mask.sizes))
        counts, sizes = np.bincount(sample, minlength=ctx.size), rest.prod(axis=1)[sample]
        output = ctx.allocate(np.column_stack([counts, rest]), data.data.dtype)
        if sizes.any():
            source = Ragged(data.data, sizes[:, None], data.offsets[sample] + entry * sizes)
            ctx.copy((Strided.of(source), Strided.of(Ragged(output.data, source.shapes, starts(sizes)))))
        return output


@operator(gpu=True)
def boolean_mask(
    data: DataNode, mask: DataNode, /, *, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Keep the entries for which a mask is true. `data[mask]` does the same.

    >>> fn.boolean_mask(boxes, box_labels != 2)
    >>> fn.boolean_mask(squares, squares[:, :, 0] > 99)

    Args:
        mask: Its shape is that of the data's first axis, or of its first few, which then become one.
    """
    data = data if device is None else data.to(device)
    return add_node(BooleanMask(), (data, mask.cpu()), data.device, name=name)[0]
