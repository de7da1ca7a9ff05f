"""A COCO annotation file as a few flat arrays."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import numpy as np

from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.readers import encodings
from pipeflow_operators.readers.coco import masks

Masks: TypeAlias = Literal["polygons", "pixels"] | None
Entry: TypeAlias = dict[str, Any]


def parse(data: bytes, path: str, wanted_masks: Masks, keypoints: bool, encoding: str | None) -> dict[str, Array]:
    """The images in the order of their ids, and the objects in the order of their images.

    `objects[i]` is where image i's objects start. In the same way `polygons` and `runs` say where each object's start
    in `corners` and `rle`, and `corners` where each polygon's start in `vertices`.
    """
    document, guessed = _load(data, path, encoding)
    images, ids = _sorted_images(_entries(document, "images", path), path)
    names, sizes = [], []
    for image in images:
        with _blaming(path, "image", image):
            if not isinstance(name := image["file_name"], str) or not name or "\0" in name:
                raise ValueError(f"{name!r} is not a file name")
            names.append(name.replace("\\", "/"))
            sizes.append(_size(image, required=wanted_masks == "pixels"))
    remarks: list[str] = []  # kept in the index, to be repeated on every run
    objects, owners, labels = _objects(document, {key: n for n, key in enumerate(ids)}, path, remarks)

    boxes = np.empty((len(objects), 4), np.float32)
    crowds, shapes, points = [], [], []
    for n, entry in enumerate(objects):
        with _blaming(path, "annotation", entry):
            boxes[n] = _box(entry["bbox"])
            crowds.append(bool(int(entry.get("iscrowd") or 0)))
            if wanted_masks == "polygons":
                shapes.append(masks.polygons(entry.get("segmentation")))
            elif wanted_masks == "pixels":
                shapes.append([masks.run_lengths(entry.get("segmentation"), *sizes[owners[n]])])
            if keypoints:
                points.append(_keypoints(entry.get("keypoints") or []))

    index = {
        "guessed": np.array(guessed),
        "remarks": np.frombuffer(
            "\0".join(remarks + _repeats(objects, boxes, path)).encode(errors="replace"), np.uint8
        ),
        "names": np.frombuffer("\0".join(names).encode(errors="surrogateescape"), np.uint8),
        "ids": _id_array(ids),
        "sizes": np.array(sizes, np.int64),
        "objects": np.searchsorted(owners, np.arange(len(images) + 1)),
        "boxes": boxes,
        "labels": np.array(labels, np.int32),
        "categories": _id_array([_key(entry["category_id"]) for entry in objects]),
        "crowds": np.array(crowds, bool),
    }
    pieces = [piece for shape in shapes for piece in shape]
    if wanted_masks == "polygons":
        index["polygons"], index["corners"] = _bounds(shapes), _bounds(pieces)
        index["vertices"] = np.concatenate([np.empty((0, 2), np.float32), *pieces], dtype=np.float32)
    elif wanted_masks == "pixels":
        index["runs"], index["rle"] = _bounds(pieces), np.concatenate([np.empty(0, np.uint8), *pieces])
    if keypoints:
        index["keypoints"] = np.zeros((len(points), max(map(len, points), default=0), 3), np.float32)
        for padded, found in zip(index["keypoints"], points, strict=True):
            padded[: len(found)] = found
    return index


def _load(data: bytes, path: str, encoding: str | None) -> tuple[Entry, bool]:
    try:
        is_wide = not encoding and b"\0" in data[:4]  # JSON's own rule tells UTF-16 from UTF-32, without a mark too
        text, guessed = (data, False) if is_wide else encodings.decode(data, encoding)
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or not document.get("images"):
        raise DatasetError(f'{path} lists no images: a COCO file is a JSON object with an "images" list')
    return document, guessed


def _entries(document: Entry, key: str, path: str) -> list[Entry]:
    entries = document.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DatasetError(f'{path}: "{key}" must be a list of JSON objects')
    return entries


def _sorted_images(images: list[Entry], path: str) -> tuple[list[Entry], list[int | str]]:
    by_id = _by_id(images, "image", path)
    ids = sorted(by_id, key=lambda key: (isinstance(key, str), key))
    return [images[by_id[key]] for key in ids], ids


def _by_id(entries: list[Entry], kind: str, path: str) -> dict[int | str, int]:
    positions: dict[int | str, int] = {}
    for n, entry in enumerate(entries):
        with _blaming(path, kind, entry):
            if entries[positions.setdefault(_key(entry["id"]), n)] != entry:
                raise ValueError(f"another {kind} has the same id")
    return positions


def _objects(
    document: Entry, images: dict[int | str, int], path: str, remarks: list[str]
) -> tuple[list[Entry], Array, list[int]]:
    """The annotations sorted by image, and each one's image and label."""
    categories = _by_id(_entries(document, "categories", path), "category", path)
    found, strays = [], []
    for entry in _entries(document, "annotations", path):
        with _blaming(path, "annotation", entry):
            if (owner := images.get(_key(entry["image_id"]))) is None:
                strays.append(entry)
            elif (position := categories.get(_key(entry["category_id"]))) is None:
                raise ValueError(f'its category, {entry["category_id"]!r}, is not among the "categories"')
            else:
                found.append((owner, position + 1, entry))
    if strays:
        example = f"annotation {strays[0].get('id')!r} of image {strays[0]['image_id']!r}"
        message = f"{path}: {len(strays):,} annotations belong to no listed image, such as {example}"
        if not found:
            raise DatasetError(message)
        remarks.append(message)
    found.sort(key=lambda item: item[0])
    return [item[2] for item in found], np.array([item[0] for item in found], np.int64), [item[1] for item in found]


def _repeats(objects: list[Entry], boxes: Array, path: str) -> list[str]:
    """Merging files can list an annotation twice, which would make two objects of one."""
    counts = Counter(
        (str(entry["id"]), _key(entry["image_id"]), _key(entry["category_id"]), box.tobytes())
        for entry, box in zip(objects, boxes, strict=True)
        if "id" in entry
    )
    if not (extra := counts.total() - len(counts)):
        return []
    example = f"such as annotation {counts.most_common(1)[0][0][0]}"
    return [f"{path}: {extra:,} annotations repeat another's id, image and box, {example}. Remove them from the file"]


@contextmanager
def _blaming(path: str, kind: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, TypeError, OverflowError) as error:
        which = f"{kind} {entry['id']!r}" if "id" in entry else f"the {kind} {entry!r:.200}"
        reason = f'it has no "{error.args[0]}"' if isinstance(error, KeyError) else error
        raise DatasetError(f"{path}, {which}: {reason}") from None


def _key(value: object) -> int | str:
    """An id, with 7, 7.0 and "7" alike: files that several tools have written mix them."""
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdigit() and str(int(value)) == value else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise ValueError(f"an id must be an integer or a string, not {value!r}")


def _id_array(ids: list[int | str]) -> Array:
    """int32 as in DALI if all fit, else int64, else text."""
    for bits in (32, 64):
        if all(isinstance(key, int) and -(1 << bits - 1) <= key < 1 << bits - 1 for key in ids):
            return np.array(ids, f"int{bits}")
    return np.array([str(key).encode(errors="replace") for key in ids])


def _size(image: Entry, required: bool) -> tuple[int, int]:
    """Height and width, or zeros if they are not given."""
    height, width = (int(float(image.get(side) or 0)) for side in ("height", "width"))
    if 0 < height < 2**31 and 0 < width < 2**31:
        return height, width
    if required or height < 0 or width < 0 or (height and width):
        raise ValueError(f"it needs a positive height and width, but has {height} and {width}")
    return 0, 0


def _box(values: Any) -> list[float]:
    try:
        box = list(map(float, values)) if isinstance(values, list) else []
    except (ValueError, TypeError):
        box = []
    if len(box) != 4 or not sum(map(abs, box)) < 1e30:
        raise ValueError(f"bbox must be four finite numbers, not {values!r:.200}")
    return box


def _keypoints(values: Any) -> Array:
    points = np.array(values, np.float32)
    if points.size % 3:
        raise ValueError(f"keypoints must be triples of x, y and visibility, but there are {points.size} numbers")
    return points.reshape(-1, 3)


def _bounds(pieces: list[Any]) -> Array:
    return np.cumsum([0, *map(len, pieces)], dtype=np.int64)
