"""The index cache: what a reader has to learn by going through its files is learnt once."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from pipeflow.custom import progress
from pipeflow.types import Array
from pipeflow_operators.storage.disk import cache_folder, digest, making, replacing
from pipeflow_operators.storage.paths import absolute, display
from pipeflow_operators.storage.storage import Storage

Index: TypeAlias = Mapping[str, Array]  # numbers or fixed-width strings; never objects, which would need pickle

_FORMAT = 2
_STAMP = "__stamp__"


def file_indexes(storage: Storage, kind: object, paths: Sequence[str], build: Callable[[str], Index]) -> list[Index]:
    """`build(path)` for each file, from the cache unless the file has changed. `build` may run on several threads.

    `kind` names the format, the index's version and any setting that it depends on, such as `("npz", 1, axis)`.
    """
    if not paths:
        return []
    folder = cache_folder("indexes")
    places = [_place(folder, storage, kind, path) for path in paths]
    stamps = [digest(_FORMAT, stamp) for stamp in storage.stamps(paths)]
    found = dict(enumerate(map(_load, places, stamps)))
    missing = [n for n, index in found.items() if index is None]
    if not missing:
        return [index for index in found.values() if index is not None]

    def obtain(n: int, wait: bool) -> None:
        with making(places[n], wait=wait) as mine:
            if mine:
                watched = storage.watching([paths[n]])(lambda: build(paths[n]))
                found[n] = _load_or_build(places[n], stamps[n], watched)
                bar.update()

    # Ranks that start together share the work: each first passes over the files that another is busy with.
    with progress(_activity([paths[n] for n in missing]), len(missing)) as bar:
        storage.each(lambda n: obtain(n, False), missing, paths, most=8)
        for n in missing:
            if found[n] is None:
                obtain(n, True)
    return [index for index in found.values() if index is not None]


def file_index(storage: Storage, kind: object, path: str, build: Callable[[], Index]) -> Index:
    """What `file_indexes` gives for one file, with no notice: for work in the background."""
    with making(place := _place(cache_folder("indexes"), storage, kind, path)):
        return _load_or_build(place, digest(_FORMAT, storage.stamp(path)), storage.watching([path])(build))


def cached_index(storage: Storage, kind: object, paths: Sequence[str], build: Callable[[], Index]) -> Index:
    """One index for a set of files, built again if any of them changes. `kind` is as for `file_indexes`."""
    place = cache_folder("indexes") / f"{digest(kind, [storage.key(path) for path in paths])}.npz"
    stamp = digest(_FORMAT, storage.stamps(paths))
    if (index := _load(place, stamp)) is not None:
        return index
    with progress(_activity(paths)), making(place):
        return _load_or_build(place, stamp, storage.watching(paths)(build))


def _place(folder: Path, storage: Storage, kind: object, path: str) -> Path:
    return folder / f"{digest(kind, storage.key(path))}.npz"


def _activity(paths: Sequence[str]) -> str:
    others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return f"indexing {display(absolute(paths[0]))}{others} for first use"


def _load(place: Path, stamp: str) -> Index | None:
    try:
        with open(place, "rb") as file, np.load(file, allow_pickle=False) as stored:
            index = dict(stored)  # the archive's checksums are tested as it is read
        return index if index.pop(_STAMP) == digest(stamp, sorted(index)) else None
    except Exception:  # absent, or damaged in any of the ways that zipfile and NumPy report
        return None


def _load_or_build(place: Path, stamp: str, build: Callable[[], Index]) -> Index:
    if (loaded := _load(place, stamp)) is not None:
        return loaded
    index = {name: np.asarray(values) for name, values in build().items()}
    assert not any(values.dtype.hasobject for values in index.values()), "an index cannot hold Python objects"
    with contextlib.suppress(OSError), replacing(place) as file:  # a full disk costs only time
        np.savez(file, **index, **{_STAMP: np.array(digest(stamp, sorted(index)))})  # type: ignore[arg-type]
    return index
