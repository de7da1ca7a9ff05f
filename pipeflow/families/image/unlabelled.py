"""Noticing tensors that have no layout, and are not in the one that is assumed."""

import warnings
import weakref

from pipeflow.core.ragged import Ragged
from pipeflow.graph.node import Node

MOST_CHANNELS, MOST_BANDS = 4, 16  # the latter of a satellite's image
_warned: "weakref.WeakSet[Node]" = weakref.WeakSet()


def warn_if_channels_first(node: Node, batch: Ragged) -> None:
    """Say once for each node that its input looks like torch's CHW, though the last axis is taken for channels."""
    spec = node.inputs[0].spec
    if spec.layout or spec.ndim < 3 or node in _warned:
        return
    heights, widths, channels = batch.shapes[:, -3:].T
    is_flat = (heights <= MOST_CHANNELS) | (heights <= MOST_BANDS) & (channels > MOST_BANDS)
    suspects = batch.shapes[is_flat & (heights > 0) & (widths > heights) & (channels > MOST_CHANNELS)]
    if len(suspects):
        _warned.add(node)
        taken, likely = ("HWC", "CHW") if spec.ndim == 3 else ("DHWC", "FCHW")
        warnings.warn(
            f"{node.origin}: the input has no layout, so its shape {tuple(suspects[0].tolist())} is taken as {taken}, "
            f'with {suspects[0, -1]} channels. If it is {likely}, say so with layout="{likely}" on its source, or with '
            f'fn.reshape(data, layout="{likely}"). If {taken} is right, naming that silences this warning',
            stacklevel=1,
        )
