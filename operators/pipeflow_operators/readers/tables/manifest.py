"""A table that names files."""

import glob
import os
import string
import unicodedata
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Spec, emit_reader, operator, take_options
from pipeflow.errors import DatasetError, DataWarning
from pipeflow.types import Array
from pipeflow_operators.codecs import packed_rows
from pipeflow_operators.readers import listing
from pipeflow_operators.readers.file import Files
from pipeflow_operators.readers.rows.blocks import Blocks, Budget
from pipeflow_operators.readers.rows.source import select
from pipeflow_operators.readers.tables import cells
from pipeflow_operators.readers.tables.dialect import Settings
from pipeflow_operators.readers.tables.sheet import Sheet, load
from pipeflow_operators.readers.tables.table import per_column
from pipeflow_operators.storage import (
    STORED_READER,
    FileSet,
    PathLike,
    Storage,
    StoredSource,
    absolute,
    display,
    join,
    parent,
)

Names: TypeAlias = str | Sequence[str]

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_PATH_COLUMNS = ("path", "file", "filename", "filepath", "file_path", "image_path", "audio_path", "audio_filepath")


@dataclass(frozen=True, kw_only=True, eq=False)
class ManifestReader(StoredSource):
    root: str = field(repr=False)
    paths: tuple[list[str], ...] = field(repr=False)  # for each output that is a file
    columns: tuple[packed_rows.Column, ...] = field(repr=False)
    labels: Array | None = field(repr=False)
    class_names: Sequence[str] = field(repr=False)
    problems: Mapping[int, str] = field(repr=False)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return *[Spec(np.dtype(np.uint8), 1)] * len(self.paths), *map(packed_rows.spec_of, self.columns)

    def open(self) -> "Listed":
        return Listed(self)


class Listed(Files):
    def __init__(self, source: ManifestReader) -> None:
        files = FileSet(source.storage, [name for names in source.paths for name in names], source.root)
        super().__init__(files, np.zeros(len(source.paths[0]), int) if source.labels is None else source.labels)
        self._source, self.class_names = source, source.class_names
        self._specs = source.infer()[len(source.paths) :]
        self._bad = np.isin(np.arange(len(self)), list(source.problems))
        self._rows = Blocks(lambda _: (source.columns, {}), Budget(), scattered=False)

    @property
    def labels(self) -> Array | None:
        return self._source.labels

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        ctx.require(~self._bad[indices], lambda n: self._source.problems[indices[n]])
        contents = super().fetch(ctx, indices)[:-1]
        return *contents, *(self._rows.gather(ctx, 0 * indices, indices, self._specs) if self._specs else ())


@operator(name="readers.manifest", forwards=(Settings, *STORED_READER))
def manifest(
    file: PathLike,
    *,
    path: Names | Mapping[str, str] | None = None,
    label: str | None = None,
    columns: Names | None = None,
    where: Mapping[str, Any] | None = None,
    file_root: PathLike | None = None,
    class_names: Sequence[str] | None = None,
    fill_value: float | Mapping[str, float] | None = None,
    **options: Any,
) -> dict[str, DataNode]:
    """Read the files that a CSV, JSON Lines or Parquet table names, and give a dict of their bytes and its columns.

    A file's bytes stand under the name of its column. Numbers are scalars, lists are arrays and text is UTF-8 bytes.

    >>> fn.readers.manifest(f"{data}/coco/photos.csv", path="photo", label="animal", where={"split": "train"})
    >>> fn.readers.manifest(f"{data}/coco/photos.csv", path={"image": "{id}.jpg"}, columns=["weight"])

    Args:
        file: The table, or a folder with Hugging Face's metadata.jsonl, metadata.csv or metadata.parquet.
        path: The column, or the columns, with the files' paths. A dict names the outputs, and may have patterns such
            as "train/{id}.jpg". By default `file_name` and any `*_file_name`, or a column such as `path` or `file`.
        label: The column with the classes, which gives an int64. Words are numbered in sorted order, over all rows,
            so that splits agree; `Pipeline.class_names` has them. By default "label", if it has words or integers.
        columns: The other columns to give, as names or regular expressions. By default, all.
        where: The rows to read: a value, or a list of values, for each of some columns.
        file_root: The folder that paths are relative to. By default, that of the table.
        class_names: The labels' words in the order of their numbers, so that separate tables agree.
        fill_value: Stands in for missing numbers, or a dict with a value for each of some columns. Without one, such a
            row is a bad sample. Missing text is empty.
    """
    if not isinstance(where, Mapping | None):
        raise TypeError(f'where must be a dict such as {{"split": "train"}}, not {where!r:.60}')
    rest = dict[str, Any](options)
    settings, storage, table = take_options(Settings, rest), take_options(Storage, rest), absolute(file)
    try:
        table = _table_at(storage, table)
        root = parent(table) if file_root is None else absolute(file_root)
        if not len((sheet := load(storage, table, settings)).places):
            raise ValueError("it has no rows")
        rows, patterns = _selected(sheet, where or {}), _patterns(sheet, path)
        problems = {n: sheet.problems[rows[n]] for n in np.flatnonzero(np.isin(rows, list(sheet.problems))).tolist()}
        faults = dict[int, str]()
        paths = tuple(_paths(sheet, pattern, rows, root, faults) for pattern in patterns.values())
        outputs, names, labels = dict[str, packed_rows.Column](), list(class_names or ()), None
        if label in patterns:
            raise ValueError(f'both path= and label= give {label!r}; name the files as in path={{"mask": "{label}"}}')
        if (label := label or _default_label(sheet, columns)) is not None and label not in patterns:
            outputs[label], names = _numbered(sheet.typed(sheet.find(label)), label, rows, names, faults)
            labels = _classes(outputs[label], [*faults, *problems])
        taken = {name.casefold() for name in (*patterns, *outputs, *patterns.values())}
        others = [name for name in _chosen(sheet, columns) if name.casefold() not in taken]
        for name, fill in zip(others, per_column("fill_value", fill_value, others), strict=True):
            values = sheet.typed(sheet.find(name), "float32").take(rows)
            fill = 0 if fill is None and (cells.content(values) != "plain" or cells.is_untyped(values.type)) else fill
            outputs[name] = cells.Cells(name, fill, storage.max_file_bytes, faults).values(values)
    except (OSError, ValueError) as error:
        raise DatasetError(f"{display(table)}: {error}") from error
    faults = {n: f"row {sheet.places[rows[n]]}: {fault}" for n, fault in faults.items()} | problems
    reader = ManifestReader(
        storage=storage,
        root=root,
        paths=paths,
        columns=tuple(outputs.values()),
        labels=labels,
        class_names=names,
        problems={n: f"{display(table)}, {fault}" for n, fault in faults.items()},
    )
    return dict(zip([*patterns, *outputs], emit_reader(reader, **rest), strict=True))


def _table_at(storage: Storage, place: str) -> str:
    if not storage.is_folder(place):
        return place
    if not (tables := [table for name in _METADATA if storage.exists(table := join(place, name))]):
        raise ValueError(f"it is a folder without {', '.join(_METADATA)}; give the table itself")
    return tables[0]


def _chosen(sheet: Sheet, columns: Names | None) -> list[str]:
    """A struct stands for its fields."""
    if columns is None:
        return list(sheet.columns)
    if not (wanted := [columns] if isinstance(columns, str) else list(columns)):
        return []
    loose = [name for name in wanted if name.casefold() in map(str.casefold, sheet.columns)]
    names = select(
        dict.fromkeys([*sheet.columns, *(k.partition(".")[0] for k in sheet.columns), *loose]), wanted, "column"
    )
    fields = {
        name: [key for key in sheet.columns if key.startswith(f"{name}.")] for name in {*names} - {*sheet.columns}
    }
    groups = (fields.get(name) or [name] for name in names)
    return list(dict.fromkeys(name for group in groups for name in group))


def _selected(sheet: Sheet, where: Mapping[str, Any]) -> Array:
    """A row that could not be read stays, to be reported, as it may be one of them."""
    chosen = np.ones(len(sheet.places), bool)
    for name, given in where.items():
        wanted = set(given) if isinstance(given, Collection) and not isinstance(given, str) else {given}
        as_text = all(isinstance(value, str) for value in wanted)
        values = (sheet.columns[sheet.find(name)] if as_text else sheet.typed(sheet.find(name))).to_pylist()
        if any(isinstance(value, list) for value in values):
            raise ValueError(f"where cannot choose by the column {name!r}, which has lists")
        if absent := wanted - (present := set(values)):
            listed = ", ".join(sorted(map(repr, present))[:30])
            raise ValueError(f"no row has {name}={min(absent, key=repr)!r}; the values are {listed:.300}")
        _warn_of_spellings(name, wanted, present, "is left out")
        chosen &= [value in wanted for value in values]
    if not chosen.any():
        raise ValueError(f"no row has all of {dict(where)}")
    chosen[list(sheet.problems)] = True
    return np.flatnonzero(chosen)


def _warn_of_spellings(name: str, words: Collection[Any], present: Collection[Any], outcome: str) -> None:
    """Single letters are spared: "A" and "a" are classes in many data sets."""

    def bare(word: str) -> str:
        return unicodedata.normalize("NFKC", word).strip().rstrip(".,;").casefold()

    usual = {bare(word): word for word in sorted(word for word in words if isinstance(word, str) and len(word) > 1)}
    for word in sorted(word for word in present if isinstance(word, str)):
        if (other := usual.get(bare(word), word)) != word and (words is present or word not in words):
            warnings.warn(
                f"the column {name!r} has both {other!r} and {word!r}, which {outcome}", DataWarning, stacklevel=1
            )
            return


def _patterns(sheet: Sheet, path: Names | Mapping[str, str] | None) -> dict[str, str]:
    """The column, or the pattern, for each output that is a file."""
    if path is None:
        path = [name for name in sheet.columns if f"_{name.lower()}".endswith("_file_name")]
        if not path and len(path := [name for name in sheet.columns if name.lower() in _PATH_COLUMNS]) != 1:
            raise ValueError(f"give path=, the column with the files' paths; there are {', '.join(sheet.columns):.300}")
    if not path:
        raise ValueError("path must name at least one column")
    return dict(path) if isinstance(path, Mapping) else {n: n for n in ([path] if isinstance(path, str) else path)}


def _paths(sheet: Sheet, pattern: str, rows: Array, root: str, faults: dict[int, str]) -> list[str]:
    if "{" not in pattern:
        pattern = f"{{{pattern}.path}}" if f"{pattern}.path" in sheet.columns else f"{{{pattern}}}"
    names = [""] * len(rows)
    for literal, column, form, _ in string.Formatter().parse(pattern):
        names = [name + literal for name in names]
        if column is None:
            continue
        values = (sheet.typed(sheet.find(column)) if form else sheet.columns[sheet.find(column)]).take(rows).to_pylist()
        for n, value in enumerate(values):
            value = os.fsdecode(value) if isinstance(value, bytes) else value
            if not isinstance(value, str | int) or value == "" or "\0" in str(value):
                faults.setdefault(n, f"the column {column!r} has {value!r:.60}, not a file's name")
            else:
                names[n] += format(value, form or "")
    names = [listing.as_on_disk(name, root) for name in names]
    if not any(listing.may_exist(root, name) for name in names if name):
        first = next(filter(None, names), "")
        raise ValueError(
            f"none of its files exists; the first would be {display(join(root, first))!r}. {_advice(first, root)}"
        )
    return names


def _advice(missing: str, root: str) -> str:
    """A table is often kept one folder away from the one that its paths start in."""
    nearby = [os.path.dirname(root), os.getcwd(), *sorted(glob.glob(f"{glob.escape(root)}/*/"))]
    if found := next((folder for folder in nearby if os.path.isfile(os.path.join(folder, missing))), None):
        return f"There is such a file with file_root={os.path.normpath(found)!r}"
    return 'Is file_root right? A folder or an ending can be added as in path={"image": "train/{id}.jpg"}'


def _default_label(sheet: Sheet, columns: Names | None) -> str | None:
    name = next((name for name in _chosen(sheet, columns) if name.lower() == "label"), None)
    return name if name and _is_of_classes(sheet.typed(sheet.find(name))) else None


def _is_of_classes(column: Any) -> bool:
    values = cells.innermost(column).drop_null()
    if cells.content(values) == "text" or not cells.arrow().types.is_floating(values.type):
        return bool(len(values)) and cells.content(values) != "bytes"
    return bool(np.all(np.nan_to_num(values.to_numpy(), nan=0, posinf=0.5, neginf=0.5) % 1 == 0))


def _numbered(
    column: Any, name: str, rows: Array, classes: list[str], faults: dict[int, str]
) -> tuple[packed_rows.Column, list[str]]:
    """The labels of these rows, and the classes' names. A list of labels gives a vector."""
    pa = cells.arrow()
    if not _is_of_classes(column):
        raise ValueError(f"the column {name!r} has neither words nor integers. Leave out label= to get it as it is")
    if is_text := cells.content(column) == "text":
        words = set(cells.innermost(column).to_pylist()) - {None, ""}
        _warn_of_spellings(name, words, words, "is another class")
        classes = classes or sorted(words)
    numbers = {word: n for n, word in enumerate(classes)}

    def number(n: int, value: Any) -> int:
        if is_text and value in numbers:
            return numbers[value]
        if not is_text and value is not None and listing.is_label(float(value)):
            return int(value)
        missing = value is None or value == "" or value != value
        fault = "no label" if missing else f"{value!r:.60}, which is not among the classes"
        faults.setdefault(n, f"the column {name!r} has {fault}")
        return 0

    values = column.take(rows).to_pylist()
    if len(cells.innermost(column)) == len(column) and not any(isinstance(value, list) for value in values):
        return np.array([number(n, value) for n, value in enumerate(values)], np.int64), classes
    lists = [[number(n, item) for item in ([None] if value is None else value)] for n, value in enumerate(values)]
    return cells.Cells(name, None, 0, {}).values(pa.array(lists, pa.large_list(pa.int64()))), classes


def _classes(labels: packed_rows.Column, bad: list[int]) -> Array | None:
    """For samplers. A row without a label joins the class of another, so that it makes up none."""
    if isinstance(labels, Ragged):
        return None
    classes, good = labels.astype(np.int32), np.delete(labels, bad)
    classes[bad] = good[0] if len(good) else 0
    return classes
