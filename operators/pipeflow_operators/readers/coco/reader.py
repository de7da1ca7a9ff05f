"""Images with their boxes, masks and keypoints."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Spec, address, emit_reader, operator, starts, take_options
from pipeflow.custom.kernels import Task
from pipeflow.errors import DatasetError, DataWarning
from pipeflow.types import Array
from pipeflow_operators.codecs.packed_rows import spans
from pipeflow_operators.readers import encodings
from pipeflow_operators.readers.coco import annotations, masks
from pipeflow_operators.readers.coco.photos import SizeCheck
from pipeflow_operators.readers.listing import as_on_disk
from pipeflow_operators.storage import (
    STORED_READER,
    FileSet,
    Index,
    PathLike,
    Paths,
    Storage,
    StoredDataset,
    StoredSource,
    absolute,
    cached_index,
    display,
    join,
    parent,
    path_list,
)

_BYTES, _LABELS = Spec(np.dtype(np.uint8), 1), Spec(np.dtype(np.int32), 1)
_POINTS = Spec(np.dtype(np.float32), 2)
_SIZE_THRESHOLD = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class CocoReader(StoredSource):
    root: str
    path: str
    images: tuple[str, ...] | None = field(repr=False)
    ltrb: bool
    ratio: bool
    clip: bool
    size_threshold: float
    skip_empty: bool
    include_crowds: bool
    raw_labels: bool
    masks: annotations.Masks
    image_ids: bool
    keypoints: bool
    crowd_flags: bool
    encoding: str | None
    decoded_upright: set[bool] = field(default_factory=set, repr=False)  # each decoder adds its `adjust_orientation`

    @property
    def class_ids(self) -> tuple[int, ...]:
        return (3,) if self.masks == "pixels" else ()

    def index(self) -> Index:
        settings = self.masks, self.keypoints, self.encoding

        def build() -> Index:
            return annotations.parse(self.storage.read_bytes(self.path), display(self.path), *settings)

        try:
            return cached_index(self.storage, ("coco", 3, *settings), [self.path], build)
        except OSError as error:
            raise DatasetError(f"cannot read the annotations: {error}") from error

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        specs = [_BYTES, _POINTS, _LABELS]
        specs += [Spec(np.dtype(np.int32), 2), _POINTS] * (self.masks == "polygons")
        specs += [Spec(np.dtype(np.int32), 3, "HWC")] * (self.masks == "pixels")
        if self.image_ids:
            dtype = self.index()["ids"].dtype
            specs.append(_BYTES if dtype.kind == "S" else Spec(dtype, 1))
        specs += [Spec(np.dtype(np.float32), 3)] * self.keypoints
        return (*specs, *[Spec(np.dtype(bool), 1)] * self.crowd_flags)

    def open(self) -> "Coco":
        if (index := self.index())["guessed"]:
            encodings.warn(self.path)
        for remark in filter(None, index["remarks"].tobytes().decode().split("\0")):
            warnings.warn(remark, DataWarning, stacklevel=1)
        return Coco(self, index)


class Coco(StoredDataset):
    """The options are applied to all objects at once, so that a batch only has to gather its own."""

    def __init__(self, source: CocoReader, index: Index) -> None:
        self._source, self._index = source, index
        names = index["names"].tobytes().decode(errors="surrogateescape").split("\0")
        owners = np.repeat(np.arange(len(names)), np.diff(index["objects"]))
        extents = index["sizes"][owners, ::-1].astype(np.float32)  # width and height, for each object
        corners, sides = index["boxes"][:, :2], index["boxes"][:, 2:]
        ends = corners + sides
        if source.clip:
            limits = np.where(extents > 0, extents, np.inf)
            outside = (corners < 0) | (ends > limits)
            corners, ends = corners.clip(0, limits), ends.clip(0, limits)
            sides = np.where(outside, ends - corners, sides)
        eligible = source.include_crowds | ~index["crowds"]
        wanted = (sides >= np.float32(source.size_threshold)).all(axis=1) & eligible
        self._objects = np.flatnonzero(wanted)
        self._counts = np.bincount(owners[wanted], minlength=len(names))
        self._firsts = starts(self._counts)

        self._images = np.arange(len(names)) if source.images is None else self._named(names, source.images)
        self._report_losses(names, owners, eligible & np.isin(owners, self._images), wanted, sides)
        if source.skip_empty:
            self._images = self._images[self._counts[self._images] > 0]
        if not len(self._images):
            raise DatasetError(f"skip_empty leaves no image: none in {display(source.path)} has a box that is kept")
        if source.ratio and len(unsized := self._images[index["sizes"][self._images, 0] == 0]):
            raise DatasetError(f"ratio needs sizes, but {display(source.path)} has none for {names[unsized[0]]}")
        if source.raw_labels and index["categories"].dtype != np.int32:
            raise DatasetError("avoid_class_remapping needs category ids that are integers of 32 bits")

        self._scales = np.maximum(extents, 1) if source.ratio else np.ones_like(extents)
        self._boxes = np.hstack([corners, ends if source.ltrb else sides]) / np.tile(self._scales, 2)
        self._labels = index["categories" if source.raw_labels else "labels"]
        paths = [join(source.root, as_on_disk(names[image], source.root)) for image in self._images.tolist()]
        super().__init__(FileSet(source.storage, paths))
        if source.masks == "pixels":
            masks.paint.load()
        scalable = source.ratio and source.masks != "pixels"
        self._check_sizes = SizeCheck(index["sizes"][self._images], self.files.name, may_be_scaled=scalable)

    def _report_losses(self, names: Sequence[str], owners: Array, asked: Array, kept: Array, sides: Array) -> None:
        """Warn of objects that are missing from an output, unless an argument asked for just that."""
        source, index = self._source, self._index
        outside = (index["boxes"][:, 2:] >= _SIZE_THRESHOLD).all(axis=1) & (sides < _SIZE_THRESHOLD).any(axis=1)
        losses = {
            "lie outside the width and height that it gives their images, so clipping leaves nothing of them. Correct "
            "those sizes, or give clip_boxes=False": outside,
            f"are left out, as their boxes are under {_SIZE_THRESHOLD} pixels wide or high. A bbox is x, y, width and "
            "height in pixels; size_threshold=0 keeps the empty ones": (
                ~kept & ~outside & (source.size_threshold == _SIZE_THRESHOLD)
            ),
        }
        if source.masks == "polygons":
            loss = "have no polygons. Masks that are run lengths, as those of crowds are, need pixelwise_masks=True"
            losses[loss] = kept & (np.diff(index["polygons"]) == 0)
        elif source.masks == "pixels":
            losses["have no segmentation, so the masks lack them"] = kept & (np.diff(index["runs"]) == 0)
            if source.raw_labels and index["categories"].dtype == np.int32:
                loss = "have a category id below 1, so the masks show background. Leave out avoid_class_remapping"
                losses[loss] = kept & (index["categories"] < 1)
        for loss, objects in losses.items():
            if len(found := np.flatnonzero(objects & asked)):
                count = f"{len(found):,} objects, such as one in {names[owners[found[0]]]},"
                warnings.warn(f"{display(source.path)}: {count} {loss}", DataWarning, stacklevel=1)

    def _named(self, names: Sequence[str], wanted: Sequence[str]) -> Array:
        images = defaultdict(list)
        for image, name in enumerate(names):
            images[name].append(image)
        if unknown := [name for name in wanted if name not in images]:
            where = display(self._source.path)
            raise DatasetError(f"{where} has no image {unknown[0]!r}; its names look like {names[0]!r}")
        return np.array([image for name in wanted for image in images[name]])

    def __len__(self) -> int:
        return len(self._images)

    def name(self, index: int) -> str:
        return self.files.name(index)

    @property
    def bucket_keys(self) -> Array | None:
        heights, widths = self._index["sizes"][self._images].T
        return widths / heights if heights.all() else None

    def identity(self) -> bytes:
        return self.files.identity() + self._index["ids"][self._images].tobytes()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        source, index, images = self._source, self._index, self._images[indices]
        counts = self._counts[images]
        objects = self._objects[spans(self._firsts[images], counts)]
        outputs = [_split(self._boxes[objects], counts), _split(self._labels[objects], counts)]
        if source.masks == "polygons":
            outputs += self._polygons(objects, counts)
        elif source.masks == "pixels":
            outputs.append(self._pixels(ctx, images, objects, counts))
        if source.image_ids:
            ids = index["ids"][images]
            text = ids.dtype.kind == "S"
            outputs.append(_split(_joined(ids), np.strings.str_len(ids)) if text else Ragged.dense(ids[:, None]))
        if source.keypoints:
            points = index["keypoints"][objects]
            points[..., :2] /= self._scales[objects, None]
            outputs.append(_split(points, counts))
        if source.crowd_flags:
            outputs.append(_split(index["crowds"][objects], counts))
        files = self.files.read(ctx, indices)
        self._check_sizes(ctx, indices, files, upright=source.decoded_upright != {False})
        return files, *outputs

    def _polygons(self, objects: Array, counts: Array) -> list[Ragged]:
        """Rows of (object, first vertex, end vertex), all counted within the sample, and the vertices."""
        polygons, owners = _members(self._index["polygons"], objects)
        vertices, outlines = _members(self._index["corners"], polygons)
        samples = np.repeat(np.arange(len(counts)), counts)[owners]
        lengths = np.bincount(outlines, minlength=len(polygons))
        totals = np.bincount(samples[outlines], minlength=len(counts))
        firsts = starts(lengths) - starts(totals)[samples]
        table = np.stack([owners - starts(counts)[samples], firsts, firsts + lengths], axis=1).astype(np.int32)
        points = self._index["vertices"][vertices] / self._scales[objects[owners[outlines]]]
        return [_split(table, np.bincount(samples, minlength=len(counts))), _split(points, totals)]

    def _pixels(self, ctx: Context, images: Array, objects: Array, counts: Array) -> Ragged:
        sizes, limit = self._index["sizes"][images], self._source.storage.max_file_bytes
        ctx.require(sizes.prod(axis=1) <= limit // 4, lambda i: f"its mask exceeds max_file_bytes, {limit:,}")
        output = ctx.allocate(np.pad(sizes, ((0, 0), (0, 1)), constant_values=1), np.int32)
        bounds, labels = self._index["runs"][objects[:, None] + [0, 1]], self._labels[objects]
        table = np.empty(len(images), masks.CANVAS)
        table["pixels"], table["height"], table["width"], table["count"] = output.addresses, *sizes.T, counts
        table["spans"], table["labels"] = _split(bounds, counts).addresses, _split(labels, counts).addresses
        table["rle"] = address(self._index["rle"])
        ctx.run(Task(masks.paint, table, lambda i: ValueError("the run lengths of one of its masks are damaged")))
        ctx.stop_at_failures()
        return output


def _split(values: Array, counts: Array) -> Ragged:
    """Samples of `counts[i]` rows each."""
    shapes = np.empty((len(counts), values.ndim), np.int64)
    shapes[:, 0], shapes[:, 1:] = counts, values.shape[1:]
    return Ragged.packed(values.ravel(), shapes)


def _members(bounds: Array, groups: Array) -> tuple[Array, Array]:
    """The items of these groups, and for each the position of its group in `groups`."""
    counts = bounds[groups + 1] - bounds[groups]
    return spans(bounds[groups], counts), np.repeat(np.arange(len(groups)), counts)


def _joined(texts: Array) -> Array:
    return np.frombuffer(bytearray().join(texts.tolist()), np.uint8)


@operator(name="readers.coco", forwards=STORED_READER)
def coco(
    *,
    annotations_file: PathLike,
    file_root: PathLike | None = None,
    images: Paths | None = None,
    ltrb: bool = False,
    ratio: bool = False,
    clip_boxes: bool = True,
    size_threshold: float = _SIZE_THRESHOLD,
    skip_empty: bool = False,
    include_iscrowd: bool = True,
    avoid_class_remapping: bool = False,
    polygon_masks: bool = False,
    pixelwise_masks: bool = False,
    image_ids: bool = False,
    keypoints: bool = False,
    crowd_flags: bool = False,
    encoding: str | None = None,
    save_img_ids: bool | None = None,
    **options: Any,
) -> tuple[DataNode, ...]:
    """Read a COCO data set: each image's bytes, its float32 boxes of shape (n, 4) and its int32 labels of shape (n,).

    The last five switches add outputs, in the order in which they are listed.

    >>> fn.readers.coco(file_root=f"{data}/coco", annotations_file=f"{data}/coco/instances.json", ltrb=True, ratio=True)
    >>> fn.readers.coco(annotations_file=f"{data}/coco/instances.json", pixelwise_masks=True, keypoints=True)

    Args:
        annotations_file: The JSON file.
        file_root: The folder that the images' names are relative to. By default, that of `annotations_file`.
        images: The names of the images to read, in this order. By default all, in the order of their ids.
        ltrb: Give boxes as left, top, right and bottom instead of left, top, width and height.
        ratio: Give boxes, vertices and keypoints as fractions of the image's size.
        clip_boxes: Cut off what lies outside the image.
        size_threshold: Leave out objects whose box is narrower or lower than this many pixels.
        skip_empty: Leave out images that have no object left.
        include_iscrowd: Keep the objects that are marked as crowds.
        avoid_class_remapping: Give category ids as labels, instead of positions in the list of categories from 1.
        polygon_masks: Two outputs: an int32 row of (object, first vertex, end vertex) for each polygon, and the
            float32 vertices as (x, y).
        pixelwise_masks: An int32 image of shape (H, W, 1): the largest label among the objects at each pixel, or 0.
        image_ids: The image's id, of shape (1,). It is int32 if all ids fit, or else int64, or else UTF-8 bytes.
        keypoints: (x, y, visibility) as float32 of shape (n, K, 3). Objects with fewer than K are filled with zeros.
        crowd_flags: Whether each object is a crowd, as bool of shape (n,).
        encoding: That of the JSON file, such as "cp1251". By default UTF-8, UTF-16, or cp1252 with a warning.
        save_img_ids: DALI's older name for `image_ids`.
    """
    if polygon_masks and pixelwise_masks:
        raise ValueError("give polygon_masks or pixelwise_masks, not both")
    path, settings = absolute(annotations_file), dict[str, Any](options)
    reader = CocoReader(
        storage=take_options(Storage, settings),
        root=parent(path) if file_root is None else absolute(file_root),
        path=path,
        images=None if images is None else path_list("images", images),
        ltrb=ltrb,
        ratio=ratio,
        clip=clip_boxes,
        size_threshold=float(size_threshold),
        skip_empty=skip_empty,
        include_crowds=bool(include_iscrowd),
        raw_labels=avoid_class_remapping,
        masks="polygons" if polygon_masks else "pixels" if pixelwise_masks else None,
        image_ids=bool(image_ids or save_img_ids),
        keypoints=bool(keypoints),
        crowd_flags=bool(crowd_flags),
        encoding=encodings.checked(encoding),
    )
    return emit_reader(reader, **settings)
