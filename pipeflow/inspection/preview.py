"""A picture of a few samples after each operator that the user called."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pipeflow.core.dtypes import Array
from pipeflow.core.spec import IMAGE_LAYOUTS
from pipeflow.families.image.fused import Fused
from pipeflow.graph.builtin import Constant, Split, Transfer
from pipeflow.graph.node import DataNode, Graph, Node, Origin, Slot
from pipeflow.inspection import panels
from pipeflow.inspection.panels import FAINT, FONT, INK, PAPER, SIZE
from pipeflow.runtime.context import Context
from pipeflow.sampling.sampler import Samples

_GAP, _LINE = 10, 13


@dataclass
class Recorder:
    """Copies what each node makes for the first rows of a batch."""

    samples: Samples  # those rows
    values: dict[Slot, dict[int, Array]] = field(default_factory=dict)

    def __call__(self, ctx: Context, rows: Array, outputs: list[Any]) -> None:
        running = set(_identities(ctx.samples))  # a stand-in has the row of the sample that it replaces
        shown = {row for row, identity in enumerate(_identities(self.samples)) if identity in running}
        for n, batch in enumerate(outputs):
            if shown and (ctx.node, n) not in self.values:
                batch = batch if isinstance(batch.data, np.ndarray) else batch.with_data(ctx.gpu.download(batch.data))
                self.values[ctx.node, n] = {row: batch[i].copy() for i, row in enumerate(rows.tolist()) if row in shown}


def _identities(samples: Samples) -> Iterator[tuple[int, int]]:
    return zip(samples.positions.tolist(), samples.picks.tolist(), strict=True)


@dataclass
class _Cell:
    picture: Image.Image | None = None
    lines: list[str] = field(default_factory=list)

    @property
    def height(self) -> int:
        return (self.picture.height + 2 if self.picture else 0) + _LINE * len(self.lines)


def draw(graph: Graph, recorder: Recorder, samples: list[tuple[str, str]]) -> Image.Image:
    """`graph` is not optimised. Each sample has a name and, if it failed, a reason."""
    shown = [value for value in _called(graph) if recorder.values.get(value.slot)]
    overlays = _boxes_of_images(graph, recorder, shown)
    ends = [("/".join(name.split("/")[-2:]), reason) for name, reason in samples]
    heads = [panels.wrapped(name) + panels.wrapped(reason and f"FAILED: {reason}", 6) for name, reason in ends]
    table = [[_Cell(), *(_Cell(None, lines) for lines in heads)]]
    for value in shown:
        origin = value.node.origin
        title = origin.operator + (f" [{value.index}]" if len(value.node.specs) > 1 else "")
        label = _Cell(
            None, [*panels.wrapped(title), *panels.wrapped(os.path.basename(origin.location)), str(value.spec)]
        )
        cells = (_cell(graph, recorder, value, row, overlays.get(value.slot)) for row in range(len(samples)))
        table.append([label, *cells])
    heights = [max(cell.height for cell in row) + _GAP for row in table]
    sheet = Image.new("RGB", ((SIZE + _GAP) * len(table[0]) + _GAP, sum(heights) + _GAP), PAPER)
    pen, top = ImageDraw.Draw(sheet), _GAP
    for row, height in zip(table, heights, strict=True):
        for column, cell in enumerate(row):
            left, y = _GAP + column * (SIZE + _GAP), top
            if cell.picture:
                sheet.paste(cell.picture, (left, y))
                y += cell.picture.height + 2
            for n, line in enumerate(cell.lines):
                pen.text((left, y + n * _LINE), line, FAINT if n and not column else INK, FONT)
        top += height
        pen.line([(0, top - _GAP // 2), (sheet.width, top - _GAP // 2)], (225, 225, 222))
    return sheet


def _called(graph: Graph) -> list[DataNode]:
    """The values that the user's calls returned, without those inside an operator."""
    returned = {value.slot for value in graph.outputs}
    for node in graph.nodes:
        returned |= {value.slot for value in node.dependencies if value.node.origin is not node.origin}
    values = (DataNode(node, n) for node in graph.nodes for n in range(len(node.specs)) if (node, n) in returned)
    return [value for value in values if not isinstance(value.node.operator, Constant | Split | Transfer)]


def _cell(graph: Graph, recorder: Recorder, value: DataNode, row: int, boxes: Slot | None) -> _Cell:
    if (sample := recorder.values[value.slot].get(row)) is None:
        return _Cell(None, ["-"])  # it took another branch, or failed
    layout, picture = value.spec.layout, panels.picture(sample, value.spec.layout)
    if picture is None:
        return _Cell(None, panels.wrapped(panels.as_text(sample)))
    lines = [" x ".join(map(str, sample.shape))]
    if boxes and "F" not in layout and (drawn := recorder.values[boxes].get(row)) is not None:
        corners, fractions = panels.box_format(list(recorder.values[boxes].values()))
        extent = (1, 1) if fractions else (sample.shape[layout.index("H")], sample.shape[layout.index("W")])
        picture = panels.with_boxes(picture, drawn, corners, extent)
        lines.append(f"boxes as {'ltrb' if corners else 'xywh'} in {'fractions' if fractions else 'pixels'}")
    for name, slot in _drawn_arguments(graph, value.node.origin).items():
        if row in recorder.values.get(slot, ()):
            lines += panels.wrapped(f"{name} = {panels.as_text(recorder.values[slot][row])}", 2)
    return _Cell(picture, lines)


def _drawn_arguments(graph: Graph, origin: Origin) -> dict[str, Slot]:
    """The per-sample arguments that the user gave to a call."""
    return {
        name.partition(".")[2] if isinstance(node.operator, Fused) else name: value.slot
        for node in graph.nodes
        if node.origin is origin
        for name, value in node.arguments.items()
        if isinstance(value, DataNode) and value.node.origin is not origin
    }


def _boxes_of_images(graph: Graph, recorder: Recorder, values: list[DataNode]) -> dict[Slot, Slot]:
    """Boxes belong to an image if the two depend on the same of the nodes that feed both kinds, such as a coin.

    Of several such, the pipeline's outputs get the last that is still as many boxes, and other images the first.
    """
    images = [value for value in values if value.spec.layout in IMAGE_LAYOUTS]
    boxes = [value for value in values if panels.is_boxes(value.spec, list(recorder.values[value.slot].values()))]
    counts = {value.slot: {row: len(sample) for row, sample in recorder.values[value.slot].items()} for value in boxes}
    above: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        above[node] = {node}.union(*(above[value.node] for value in node.dependencies))
    shared = set[Node]().union(*(above[v.node] for v in images)) & set[Node]().union(*(above[v.node] for v in boxes))
    found, outputs = {}, {value.slot for value in graph.outputs}
    for image in images:
        if fitting := [value.slot for value in boxes if above[value.node] & shared == above[image.node] & shared]:
            as_many = [slot for slot in fitting if counts[slot].items() <= counts[fitting[0]].items()]
            found[image.slot] = as_many[-1 if image.slot in outputs else 0]
    return found
