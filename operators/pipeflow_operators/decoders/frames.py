"""Numbered frames of videos to pixels, for the video decoder and the video readers."""

import contextlib
import itertools
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.custom import Context, DataNode, Decoder, HostPixels, Node, Ragged, Spec, Window, emit
from pipeflow.types import Array
from pipeflow_operators.codecs.video import direct
from pipeflow_operators.codecs.video.clips import CLIP, FILLED, ClipFormat
from pipeflow_operators.codecs.video.index import VideoIndex
from pipeflow_operators.codecs.video.videos import Videos

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True, eq=False)
class _Clip:
    sample: int
    first_row: int
    numbers: list[int]
    name: str
    data: Array | None
    index: VideoIndex


@dataclass(frozen=True)
class DecodeFrames(Decoder):
    """The inputs are a clip's frame numbers, its video's name, and perhaps the video's bytes.

    Shapes and regions have a row for each frame, and one for a clip without any.
    """

    videos: Videos
    format: ClipFormat

    def infer(self, *inputs: Spec) -> Spec:
        return CLIP

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        if len(node.inputs) == 2 and not self.format.ycbcr:  # a video that comes as bytes goes through PyAV
            direct.obstacle()

    def inspect(self, ctx: Context, *inputs: Ragged) -> tuple[Array, Array]:
        shapes, orientations = np.full((ctx.size, 3), 3), np.ones(ctx.size, np.int64)
        for clip in self._clips(ctx, *inputs):
            rows = slice(clip.first_row, clip.first_row + max(len(clip.numbers), 1))
            shapes[rows, :2] = clip.index.size
            orientations[rows] = clip.index.facts["orientation"] if self.format.adjust_orientation else 1
        return shapes, orientations

    def decode_cpu(self, ctx: Context, region: Window, *inputs: Ragged) -> HostPixels:
        count = len(region.size)
        shapes, places = np.full((count, 3), 3), np.empty((count, 5), np.int64)
        shapes[:, :2] = region.size
        # Keeping FFmpeg's frames would save a copy, but fresh memory costs more than that; this comes from a pool.
        pixels = ctx.allocate(shapes, np.uint8, on_gpu=False)
        places[:, 0:4:2], places[:, 1:4:2], places[:, 4] = region.start, region.start + region.size, pixels.addresses
        listed = places.tolist()  # the top, bottom, left and right of each region, and its address
        # Clips that are decoded from the same key frame share the work.
        groups = defaultdict(list)
        for clip in self._clips(ctx, *inputs):
            groups[clip.name, clip.index.start_of.item(max(clip.numbers[0], 0)) if clip.numbers else 0].append(clip)
        led_by = {clips[0].sample: clips for clips in groups.values()}

        def decode(leader: int) -> None:
            ctx.per_thread(self.videos, lambda: contextlib.closing(self.videos))
            clips = led_by[leader]
            with contextlib.suppress(*[Exception] * (len(clips) > 1)):
                return self._fill(clips, listed, pixels)
            for clip in clips:  # so that only the clips that need a damaged frame fail
                try:
                    self._fill([clip], listed, pixels)
                except Exception as error:
                    ctx.fail(clip.sample, error)

        ctx.map(decode, led_by)
        return HostPixels(places[:, 4], np.zeros(count, bool), 3 * region.size[:, 1], (), 0, pixels, pixels.data)

    def _clips(self, ctx: Context, numbers: Ragged, names: Ragged, encoded: Ragged | None = None) -> list[_Clip]:
        clips, first_row = [], 0
        for row in range(ctx.size) if ctx.owners is None else np.flatnonzero(np.diff(ctx.owners, prepend=-1)).tolist():
            name, data = os.fsdecode(names[row].tobytes()), None if encoded is None else encoded[row]
            chosen = numbers[row].tolist()
            try:
                if max(chosen, default=0) >= len(index := self.videos.index(name, data)):
                    raise ValueError("the video has changed while it was being read")
                clips.append(_Clip(row, first_row, chosen, name, data, index))
            except Exception as error:
                ctx.fail(row, error)
            first_row += max(len(chosen), 1)
        ctx.stop_at_failures()
        return clips

    def _fill(self, clips: list[_Clip], places: list[list[int]], images: Ragged) -> None:
        """Decode clips of one video. A frame is decoded once, and converted once for each region of it."""
        rows_of = defaultdict(list)
        for clip in clips:
            for row, number in enumerate(clip.numbers, clip.first_row):
                rows_of[number].append(row)
        for row in rows_of.pop(FILLED, ()):
            images[row][...] = self.format.fill_value
        if not (numbers := sorted(rows_of)):
            return
        with self.videos.cursor(clips[0].name, clips[0].data, clips[0].index, numbers[0], self.format) as cursor:
            runs = cursor.plan(numbers)
            if cursor.write(runs, {number: [places[row] for row in rows] for number, rows in rows_of.items()}):
                return
            for number, frame in zip(numbers, itertools.chain.from_iterable(map(cursor.frames, runs)), strict=True):
                converted = {}
                for row in rows_of[number]:
                    if (image := images[row]).size:
                        if (box := tuple(places[row][:4])) not in converted:
                            converted[box] = self.format.convert(cursor, frame, box)
                        image[...] = converted[box]


def decode_frames(videos: Videos, format: ClipFormat, *inputs: DataNode, name: str | None = None) -> DataNode:
    return emit(DecodeFrames(videos, format), *inputs, device="cpu", name=name)
