"""Anything with a length and items as a reader."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np
from PIL import Image

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Spec
from pipeflow.errors import DatasetError
from pipeflow.external.declared import Declared, current_definition
from pipeflow.external.fingerprint import fingerprint
from pipeflow.external.processes import Processes, packed, portable
from pipeflow.graph.registry import operator
from pipeflow.runtime.context import Cancelled, Context
from pipeflow.runtime.inputs import Converter, gather
from pipeflow.runtime.source import Dataset, Source, emit_reader

Path: TypeAlias = tuple[Any, ...]  # the keys that lead from an item to one of its values

_ITEMS_TRIED = 16  # for a good one, and for one without empty lists
_POLL_SECONDS = 0.1


@dataclass(frozen=True, eq=False)
class Items:
    """Takes an item apart into arrays, one for each path."""

    paths: Sequence[Path]
    image_mode: str | None
    lengths: Mapping[Path, int]  # of the lists whose parts are values of their own

    def arrays(self, item: Any) -> list[Any]:
        for path, length in self.lengths.items():
            if (found := len(_follow(item, path))) != length:
                raise ValueError(
                    f"{_named(path)} has {found} parts, but the first item's has {length}. A list may vary in length "
                    "only if it makes one array; give it as that, or leave it out with keys="
                )
        arrays = []
        for path in self.paths:
            try:
                arrays.append(Converter().sample(self._converted(_follow(item, path))))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{_named(path)}: {error}") from error
        return arrays

    def _converted(self, value: Any) -> Any:
        return value.convert(self.image_mode) if self.image_mode and isinstance(value, Image.Image) else value


@dataclass(frozen=True, eq=False)
class _Remote:
    """What a worker process calls. The data set was pickled before any item was read, and so before it opened files."""

    source: Any

    def __call__(self, items: Items, indices: list[int]) -> list[list[Any] | Exception]:
        results: list[list[Any] | Exception] = []
        for index in indices:
            try:
                results.append(items.arrays(self.source[index]))
            except Exception as error:
                results.append(portable(error))
        return results


class PythonDataset(Dataset):
    def __init__(self, source: Any, items: Items, processes: Processes | None, version: str | None) -> None:
        self._source, self._items, self._processes, self._version = source, items, processes, version
        self._length = len(source)

    def __len__(self) -> int:
        return self._length

    def name(self, index: int) -> str:
        return f"{type(self._source).__name__}[{index}]"

    @property
    def labels(self) -> Array | None:
        targets = getattr(self._source, "targets", None)  # as torchvision's data sets have
        return np.asarray(targets) if targets is not None and len(targets) == len(self) else None

    def identity(self) -> bytes:
        known_by = (type(self._source).__name__, fingerprint(self._source)) if self._version is None else self._version
        return repr((len(self), known_by)).encode()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        if self._processes:
            rows = self._from_processes(ctx, self._processes, indices)
        else:
            rows = ctx.map(lambda row: self._items.arrays(self._source[int(indices[row])]))
        return tuple(gather(ctx, [row and row[n] for row in rows], n) for n in range(len(self._items.paths)))

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def _from_processes(self, ctx: Context, processes: Processes, indices: Array) -> list[Any]:
        parts = np.array_split(indices, min(processes.count, len(indices)))
        futures = [processes.submit(self._items, part.tolist()) for part in parts]
        while wait(futures, _POLL_SECONDS).not_done:
            if ctx.resources.cancelled[0]:
                for future in futures:
                    future.cancel()
                raise Cancelled
        rows = [row for future in futures for row in future.result()]
        ctx.fail_all({n: row for n, row in enumerate(rows) if isinstance(row, Exception)})
        return [None if isinstance(row, Exception) else row for row in rows]


@dataclass(frozen=True, eq=False)
class DatasetReader(Source):
    uploads: ClassVar = True

    source: Any = field(repr=False)
    items: Items
    specs: tuple[Spec, ...]
    remote: bytes | None = field(repr=False)
    workers: int
    version: str | None

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.specs

    def open(self) -> PythonDataset:
        processes = Processes(self.remote, self.workers) if self.remote else None
        return PythonDataset(self.source, self.items, processes, self.version)


@operator(name="readers.dataset", forwards=[emit_reader])
def dataset(
    source: Any,
    /,
    *,
    keys: Sequence[Any] | None = None,
    image_mode: str | None = None,
    parallel: bool = False,
    version: str | None = None,
    **options: Any,
) -> Any:
    """Read anything that has `__len__` and `__getitem__`, such as a list or a torch or Hugging Face data set.

    It gives nodes in the form of an item: one, or nested tuples, lists and dicts of them. Values may be arrays of any
    framework, numbers and lists of them, PIL images (as HWC), bytes, strings or paths (as uint8). The first item sets
    their types. A torch tensor with the shape of an image, such as (3, 224, 224), has the layout CHW.

    >>> fn.readers.dataset([(np.full((2, 3), n), f"item {n}") for n in range(7)], random_shuffle=True)

    Args:
        keys: Which entries of an item to read. By default, all that are not None in the first.
        image_mode: A Pillow mode, such as "RGB", to convert every image to.
        parallel: Read on the pipeline's `py_num_workers` processes. Otherwise its threads read, several at once.
        version: What a saved state knows the data set by, with its length. By default, its class and some entries.
    """
    if not isinstance(version, str | None):
        raise TypeError(f"version must be a string, not {type(version).__name__}")
    if isinstance(keys, str):
        raise TypeError(f"keys must be a list, such as [{keys!r}]")
    if isinstance(source, str | os.PathLike):
        raise TypeError(f"it takes a data set, not the path {source!r}. For a folder, use fn.readers.file")
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(
            f"{type(source).__name__} lacks __len__ or __getitem__. "
            "For an iterable, use fn.external_source with batch=False"
        )
    workers = current_definition().settings.py_num_workers if parallel else 0
    remote = packed(_Remote(source)) if workers else None
    form, items, specs = _examine(source, keys, image_mode)
    nodes = emit_reader(DatasetReader(source, items, specs, remote, workers, version), **options)
    return _filled(form, dict(zip(items.paths, nodes, strict=True)))


def _examine(source: Any, keys: Sequence[Any] | None, image_mode: str | None) -> tuple[Any, Items, tuple[Spec, ...]]:
    """The form of the first good item, how to read such items, and their values' types."""
    rows: list[list[Any]] = []
    errors = []
    for index in range(min(len(source), _ITEMS_TRIED)):
        try:
            item = source[index]
            if not rows:
                paths: list[Path] = []
                first, form = item, _form(item, (), paths, keys)
                is_list = keys is None and isinstance(item, list) and isinstance(form, tuple)
                items = Items(paths, image_mode, _list_lengths(list(form) if is_list else form))
            rows.append(items.arrays(item))
        except Exception as error:
            errors.append(error)
        if rows and all(any(array.shape != (0,) for array in column) for column in zip(*rows, strict=True)):
            break
    if not rows or not paths:
        why = f"none of its first items can be read: {errors[0]!r}" if errors else "it is empty"
        raise DatasetError(f"{type(source).__name__} gives no data, as {why}") from next(iter(errors), None)
    layouts = [_layout(_follow(first, path), array) for path, array in zip(paths, rows[0], strict=True)]
    columns = zip(layouts, zip(*rows, strict=True), strict=True)
    return form, items, tuple(Declared(None, None, layout).spec(column) for layout, column in columns)


@dataclass(frozen=True)
class _Leaf:
    path: Path


def _form(value: Any, path: Path, paths: list[Path], keys: Sequence[Any] | None = None) -> Any:
    """`value` with a `_Leaf` for each array, whose paths are added to `paths`."""
    if isinstance(value, Mapping):
        chosen = [key for key in value if value[key] is not None] if keys is None else keys
        return {key: _form(value[key], (*path, key), paths) for key in chosen}
    if isinstance(value, tuple) or keys is not None or (isinstance(value, list) and _has_parts(value, path)):
        parts = [_form(value[key], (*path, key), paths) for key in (range(len(value)) if keys is None else keys)]
        return _like(value if keys is None and (path or isinstance(value, tuple)) else (), parts)
    paths.append(path)
    return _Leaf(path)


def _has_parts(value: list[Any], path: Path) -> bool:
    """Within an item, a list that makes one array is one value, as its length may vary."""
    if _is_numbers(value):
        return False
    if not path or any(isinstance(part, Mapping | Image.Image | str | bytes) for part in value):
        return True
    try:
        return np.asarray(value).dtype.kind not in "biuf"
    except (TypeError, ValueError):  # its parts differ in shape, as the views of an image do
        return True


def _is_numbers(value: Any) -> bool:
    return (
        all(map(_is_numbers, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | np.number)
    )


def _follow(item: Any, path: Path) -> Any:
    for key in path:
        item = item[key]
    return item


def _filled(form: Any, nodes: Mapping[Path, Any]) -> Any:
    if isinstance(form, dict):
        return {key: _filled(value, nodes) for key, value in form.items()}
    return nodes[form.path] if isinstance(form, _Leaf) else _like(form, [_filled(part, nodes) for part in form])


def _like(model: Any, values: list[Any]) -> Any:
    """A list stays one, and a named tuple keeps its names."""
    return values if isinstance(model, list) else getattr(model, "_make", tuple)(values)


def _list_lengths(form: Any, path: Path = ()) -> dict[Path, int]:
    if isinstance(form, _Leaf):
        return {}
    lengths = {path: len(form)} if isinstance(form, list) else {}
    for key, part in form.items() if isinstance(form, dict) else enumerate(form):
        lengths |= _list_lengths(part, (*path, key))
    return lengths


def _layout(value: Any, array: Array) -> str:
    """PIL's images are HWC, and torch's CHW. A tensor counts as one if only its first axis can be the channels."""
    if isinstance(value, Image.Image):
        return "HWC"
    from_torch = any(kind.__module__ == "torch" for kind in type(value).__mro__)
    return "CHW" if from_torch and array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4 else ""


def _named(path: Path) -> str:
    return "item" + "".join(f"[{key!r}]" for key in path)
