"""Clips from folders of frames."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, DataNode, DeviceName, Ragged, Spec, operator, starts
from pipeflow.errors import DatasetError
from pipeflow.types import Array, DALIImageType
from pipeflow_operators import storage
from pipeflow_operators.arguments import whole
from pipeflow_operators.codecs.video.clips import MAX_FRAMES
from pipeflow_operators.decoders.image import MAX_PIXELS, image
from pipeflow_operators.readers.file import DEFAULT_FILTERS, IMAGE_FILTERS
from pipeflow_operators.readers.listing import matching, one_path
from pipeflow_operators.readers.video.dataset import Sampling
from pipeflow_operators.storage import FileSet, PathLike, StoredDataset, StoredSource
from pipeflow_operators.tensor.join import stack

_PATTERNS = [pattern for pattern in DEFAULT_FILTERS if pattern in IMAGE_FILTERS]


class Sequences(StoredDataset):
    """Each of a clip's frames is an output, so that the image decoder takes them as it takes any files."""

    def __init__(self, files: FileSet, firsts: Array, sampling: Sampling) -> None:
        super().__init__(files)
        self._firsts, self._offsets = firsts, sampling.stride * np.arange(sampling.length)
        self.lookahead = -(-files.lookahead // sampling.length)

    def __len__(self) -> int:
        return len(self._firsts)

    def name(self, index: int) -> str:
        first, last = map(self.files.name, self._firsts[index] + self._offsets[[0, -1]])
        return first if first == last else f"{first} to {last.rpartition('/')[2]}"

    def identity(self) -> bytes:
        return self.files.identity() + self._firsts.tobytes() + self._offsets.tobytes()

    def ranges(self, indices: Array) -> tuple[Array]:
        return (np.add.outer(self._offsets, self._firsts[indices]).ravel(),)

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        return tuple(self.files.read(ctx, self._firsts[indices] + offset) for offset in self._offsets)


@dataclass(frozen=True, eq=False)
class SequenceReader(StoredSource):
    root: str
    file_filters: tuple[str, ...] | None  # None if the user chose none
    sampling: Sampling

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(np.dtype(np.uint8), 1),) * self.sampling.length

    def open(self) -> Sequences:
        root, folders = storage.absolute(self.root), defaultdict(list)
        filters = (self.file_filters, ()) if self.file_filters else (_PATTERNS, IMAGE_FILTERS)
        for name in sorted(matching(root, self.storage.walk(root), *filters), key=_natural):
            folders[name.rpartition("/")[0]].append(storage.join(root, name))
        sizes = np.array([len(frames) for frames in folders.values()], np.int64)
        counts = self.sampling.counts(sizes)
        if not counts.any():
            wanted = f"{self.sampling.length} images with a stride of {self.sampling.stride}"
            raise DatasetError(f"no folder in {storage.display(root)} has {wanted}: the most is {sizes.max(initial=0)}")
        clips = np.arange(counts.sum()) - np.repeat(starts(counts), counts)
        files = FileSet(self.storage, [path for frames in folders.values() for path in frames])
        return Sequences(files, np.repeat(starts(sizes), counts) + clips * self.sampling.step, self.sampling)


def _natural(name: str) -> list[int | str]:
    """A key that puts 9.png before 10.png."""
    return [int(piece) if n % 2 else piece for n, piece in enumerate(re.split(r"([0-9]+)", name))]


@operator(name="readers.sequence", forwards=storage.STORED_READER)
def sequence(
    *,
    file_root: PathLike,
    sequence_length: int,
    step: int = 1,
    stride: int = 1,
    file_filters: str | Sequence[str] | None = None,
    image_type: DALIImageType = types.RGB,
    max_frames: int = MAX_FRAMES,
    max_pixels: int = MAX_PIXELS,
    **options: Any,
) -> DataNode:
    """Read and decode clips, as FHWC, from folders of images. A clip stays in one folder.

    >>> fn.readers.sequence(file_root=f"{data}/frames", sequence_length=2, stride=2, step=3)

    Args:
        file_root: Each folder in it, at any depth, is one video. Numbers in names are sorted by value.
        sequence_length: The frames in a clip.
        step: The distance between the starts of clips.
        stride: The distance between a clip's frames.
        file_filters: Glob patterns for the frames. By default, the usual images' endings, with a warning about others.
        image_type: The colour space, as `output_type` of `decoders.image`.
        max_frames: The limit on `sequence_length`.
        max_pixels: A clip fails if one of its frames has more pixels.
    """
    sampling = Sampling(whole("sequence_length", sequence_length), whole("stride", stride), whole("step", step))
    if sampling.length > max_frames:
        raise ValueError(f"sequence_length is {sampling.length:,}; the limit, max_frames, is {max_frames:,}")
    place: DeviceName = options.pop("device", None) or "cpu"
    filters = None if file_filters is None else storage.path_list("file_filters", file_filters)
    files = storage.emit_stored(SequenceReader(one_path("file_root", file_root), filters, sampling), **options)
    frames = [image(encoded, output_type=image_type, max_pixels=max_pixels) for encoded in files]
    return stack(*frames, axis_name="F").to(place)
