"""Images with a text file of objects each, as Darknet and Ultralytics keep them."""

import contextlib
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Spec, operator
from pipeflow.errors import DatasetError, DataWarning
from pipeflow.types import Array
from pipeflow_operators.codecs import packed_rows
from pipeflow_operators.readers import encodings, listing
from pipeflow_operators.readers.file import IMAGE_FILTERS, Files
from pipeflow_operators.readers.rows.source import Selection
from pipeflow_operators.storage import (
    STORED_READER,
    PathLike,
    Paths,
    Storage,
    StoredSource,
    absolute,
    display,
    emit_stored,
    join,
    parent,
)
from pipeflow_operators.storage.paths import split_tail

_BOXES, _LABELS = Spec(np.dtype(np.float32), 2), Spec(np.dtype(np.int32), 1)
_LONGEST_LINE = 1 << 16
_OVERHANG = 0.5  # tools let boxes stick out a little; further out, the numbers are pixels


@dataclass(frozen=True, eq=False)
class YoloReader(StoredSource):
    images: Selection = field(repr=False)
    label_root: str | None = field(repr=False)
    ltrb: bool
    polygons: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return Spec(np.dtype(np.uint8), 1), _BOXES, _LABELS

    def open(self) -> "Annotated":
        images = self.images.paths(self.storage, IMAGE_FILTERS, Storage.expand)
        texts = [self._text_of(image) for image in images]
        dataset = Annotated.of(self.storage, "", [images, texts], [0] * len(images), optional=1)
        dataset.source = self
        if self.storage.exists(classes := join(parent(texts[0]), "classes.txt")):  # as LabelImg writes it
            dataset.class_names = [line for _, line in listing.list_lines(self.storage, classes, self.images.encoding)]
        if self.images.file_root is not None and self.images.files is None and self.images.file_list is None:
            self._report_unread(parent(self._text_of(join(absolute(self.images.file_root), "any.jpg"))), texts)
        return dataset

    def _report_unread(self, folder: str, texts: list[str]) -> None:
        """Labels with another name or place than their image's would leave it without objects in silence."""
        paths = (join(folder, name) for name in self.storage.walk(folder)) if os.path.isdir(folder) else ()
        others = sorted({path for path in paths if path.lower().endswith(".txt")}.difference(texts))
        if unread := list(filter(self._has_objects, others)):
            warnings.warn(
                f"{len(unread):,} files of labels, such as {display(unread[0])}, belong to no image that is read, so "
                "their objects are left out. Give each its image's name and sub-folder, with the ending .txt",
                DataWarning,
                stacklevel=1,
            )

    def _has_objects(self, path: str) -> bool:
        """By its first line. Notes and lists of names have none."""
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            return bool(len(self.parse(file.readline(_LONGEST_LINE))[1]))
        return False

    def _text_of(self, image: str) -> str:
        head, tail = split_tail(image)
        text = os.path.splitext(head)[0] + ".txt"
        if self.label_root is not None:
            root = split_tail(absolute(self.images.file_root or ""))[0].rstrip("/") + "/"
            if not text.startswith(root):
                raise DatasetError(f"label_root mirrors file_root, but {display(image)} is not in that")
            return join(self.label_root, text.removeprefix(root))
        return "/labels/".join(text.rsplit("/images/", 1)) + tail

    def parse(self, data: bytes) -> tuple[Array, Array]:
        """The boxes and the classes in one file."""
        boxes, labels = [], []
        for number, line in listing.numbered_lines(encodings.decode(data, None)[0]):
            try:
                label, *values = map(float, line.split())
                boxes.append(self._box(values))
                if not listing.is_label(label) or label < 0:
                    raise ValueError("the class must be a whole number from 0")
            except ValueError as error:
                raise ValueError(f"line {number} of its labels, {line!r:.80}: {error}") from None
            labels.append(label)
        return np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int32)

    def _box(self, values: list[float]) -> tuple[float, float, float, float]:
        if not all(-_OVERHANG <= value <= 1 + _OVERHANG for value in values):
            raise ValueError("coordinates must be shares of the image's size, from 0 to 1")
        if len(values) == 4 and min(values[2:]) >= 0:
            x, y, width, height = values
            left, top = x - width / 2, y - height / 2
        elif self.polygons and len(values) >= 6 and len(values) % 2 == 0:
            left, top = min(values[::2]), min(values[1::2])
            width, height = max(values[::2]) - left, max(values[1::2]) - top
        else:
            raise ValueError("expected a class, a centre, a width and a height, or with polygons=True an outline")
        return (left, top, left + width, top + height) if self.ltrb else (left, top, width, height)


class Annotated(Files):
    source: YoloReader

    @property
    def labels(self) -> None:
        return None

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        images, texts, _ = super().fetch(ctx, indices)
        objects = []
        for n in range(len(indices)):
            try:
                objects.append(self.source.parse(texts[n].tobytes()))
            except ValueError as error:
                ctx.fail(n, error)
        ctx.stop_at_failures()
        boxes, labels = zip(*objects, strict=True)
        return images, packed_rows.joined(boxes, _BOXES), packed_rows.joined(labels, _LABELS)


@operator(name="readers.yolo", forwards=STORED_READER)
def yolo(
    *,
    file_root: PathLike | None = None,
    file_list: PathLike | None = None,
    files: Paths | None = None,
    label_root: PathLike | None = None,
    ltrb: bool = True,
    polygons: bool = False,
    encoding: str | None = None,
    **options: Any,
) -> tuple[DataNode, ...]:
    """Read images with YOLO labels. Gives each one's bytes, its float32 boxes of shape (N, 4), and N int32 classes.

    The labels of images/a.jpg are in labels/a.txt, and those of an image in no `images` folder are beside it. An image
    without such a file has no objects. Coordinates are shares of the image's size.

    >>> fn.readers.yolo(file_root=f"{data}/coco")

    Args:
        file_root: A folder of images, such as "images/train", which is searched at any depth. With `files` or
            `file_list`, the folder that their names are relative to.
        file_list: A text file with an image's name on each line. Names are relative to its folder.
        files: Images, folders or glob patterns.
        label_root: The folder that has the labels, laid out as the images are in `file_root`.
        ltrb: Give left, top, right and bottom, as the box operators take them. Otherwise left, top, width and height.
        polygons: Lines may hold an outline, as in data sets for segmentation, which gives its bounding box.
        encoding: That of `file_list` and classes.txt, such as "cp1251". By default UTF-8, UTF-16, or cp1252 with a
            warning.
    """
    if file_root is None and file_list is None and files is None:
        raise ValueError("give file_root, file_list or files")
    if label_root is not None and file_root is None:
        raise ValueError("label_root goes with file_root")
    images = Selection(file_root=file_root, file_list=file_list, files=files, encoding=encodings.checked(encoding))
    return emit_stored(
        YoloReader(images, None if label_root is None else absolute(label_root), ltrb, polygons), **options
    )
