"""Encoded video to frames."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, DeviceName, Operator, PerSample, Ragged, Spec, emit, operator
from pipeflow.types import Array
from pipeflow_operators.codecs.video.clips import CLIP, MAX_FRAMES, MAX_PIXELS, ClipFormat
from pipeflow_operators.codecs.video.cursor import Cursor
from pipeflow_operators.codecs.video.index import Opener, VideoIndex, build_index


def _integer_from(least: int) -> Argument:
    return Argument(1, lambda n: (n >= least) & (n < 2**31) & (n % 1 == 0), f"an integer of at least {least}")


@dataclass(frozen=True)
class VideoDecoder(Operator):
    format: ClipFormat

    ragged_arguments = ("frames",)
    rules: ClassVar[Mapping[str, Argument]] = {
        **dict.fromkeys(("start_frame", "end_frame", "sequence_length"), _integer_from(0)),
        "stride": _integer_from(1),
    }
    phase = "decode"

    def infer(self, *inputs: Spec) -> Spec:
        if inputs[0].dtype != np.uint8 or inputs[0].ndim != 1:
            raise ValueError(f"the input must be the bytes of a file (uint8, 1-d), not {inputs[0]}")
        return CLIP

    def run_cpu(self, ctx: Context, encoded: Ragged, frames: Ragged | None = None, **given: Array) -> Ragged:
        shapes = np.zeros((ctx.size, 4), np.int64)

        def opener(i: int) -> Opener:
            data = encoded[i].tobytes()
            return lambda: io.BytesIO(data)

        def plan(i: int) -> tuple[VideoIndex, Array]:
            index = build_index(opener(i), self.format.max_pixels)
            if frames is None:
                numbers = self._range(index, **{name: int(values[i]) for name, values in given.items()})
            elif (numbers := frames[i].ravel()).dtype.kind not in "iu":
                raise ValueError(f"frames must be integers, not {numbers.dtype}")
            elif index.cut_short and (numbers >= len(index)).any():
                raise index.missing_end()
            self.format.check_length(len(numbers))
            numbers = self.format.padded(np.array(numbers, np.int64), len(index))
            shapes[i] = self.format.shape(len(numbers), index.size)
            return index, numbers

        def decode(i: int) -> None:
            index, numbers = plans[i]
            with contextlib.closing(Cursor(opener(i), index, self.format.max_pixels)) as cursor:
                self.format.fill(cursor, [(numbers, output[i])])

        plans: list[Any] = ctx.map(plan)
        output = ctx.allocate(shapes, np.uint8)
        ctx.map(decode, [i for i, planned in enumerate(plans) if planned])
        return output

    def _range(
        self,
        index: VideoIndex,
        start_frame: int = 0,
        end_frame: int | None = None,
        sequence_length: int | None = None,
        stride: int = 1,
    ) -> Any:
        if start_frame >= (count := len(index)):
            raise ValueError(f"start_frame is {start_frame}, but the video has {count} frames")
        end = count if end_frame is None else end_frame
        end = end if sequence_length is None else start_frame + sequence_length * stride
        if end < start_frame:
            raise ValueError(f"end_frame is {end}, which is before start_frame, {start_frame}")
        if index.cut_short and (end > count or end_frame is sequence_length is None):
            raise index.missing_end()
        return range(start_frame, min(end, count) if self.format.pad_mode == "none" else end, stride)


@operator(name="decoders.video", gpu=True, hints=["affine", "build_index"])
def video(
    encoded: DataNode,
    /,
    *,
    start_frame: PerSample[int] | None = None,
    end_frame: PerSample[int] | None = None,
    sequence_length: PerSample[int] | None = None,
    stride: PerSample[int] | None = None,
    frames: PerSample[Sequence[int]] | None = None,
    pad_mode: str = "constant",
    fill_value: int | Sequence[int] = 0,
    interpolate_chroma: bool = False,
    max_frames: int = MAX_FRAMES,
    max_pixels: int = MAX_PIXELS,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Decode a video, or some of its frames, to RGB in FHWC. For the GPU, it is decoded on the CPU and uploaded.

    >>> fn.decoders.video(fn.readers.file(file_root=f"{data}/videos", file_filters="*.mp4")[0], stride=2, device=device)

    Args:
        start_frame: The first frame, by default 0.
        end_frame: The frame to stop before, by default the video's end.
        sequence_length: How many frames to give, instead of `end_frame`.
        stride: The distance between them, by default 1.
        frames: Their numbers, in any order, instead of all the above.
        pad_mode: What lies beyond the video: `fill_value` ("constant"); the nearest frame ("edge" or "repeat"); its
            mirror image, with the last frame twice ("reflect_1001" or "symmetric") or once ("reflect_101" or
            "reflect"); or nothing, which shortens a range ("none").
        fill_value: One value, or one for each channel.
        interpolate_chroma: Interpolate the colour planes and round exactly, as DALI's CPU decoder does. The default
            is FFmpeg's, which is faster.
        max_frames: A sample with more frames fails.
        max_pixels: So does one with more pixels, in all its frames.
    """
    chosen = {"start_frame": start_frame, "end_frame": end_frame, "sequence_length": sequence_length, "stride": stride}
    if frames is not None and any(value is not None for value in chosen.values()):
        raise ValueError(f"frames cannot be combined with {', '.join(chosen)}")
    if end_frame is not None and sequence_length is not None:
        raise ValueError("give end_frame or sequence_length, not both")
    decoder = VideoDecoder(ClipFormat(pad_mode, fill_value, max_frames, max_pixels, bool(interpolate_chroma)))
    clips = emit(decoder, encoded, frames=frames, device="cpu", name=name, **chosen)
    return clips.to(device or "cpu")
