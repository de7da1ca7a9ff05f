"""WebDataset: tar files in which the members that share a name, up to its first dot, make a sample."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Spec, operator
from pipeflow.errors import DatasetError
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.readers.records import tar
from pipeflow_operators.readers.records.compressed import Plain
from pipeflow_operators.readers.records.reader import ShardReader
from pipeflow_operators.readers.records.shards import Shards
from pipeflow_operators.readers.records.sizes import ShardSizes, checked_sizes
from pipeflow_operators.readers.records.spans import Column
from pipeflow_operators.readers.records.tar_index import Components, Missing
from pipeflow_operators.storage import STORED_READER, FileSet, Index, Paths, Storage, display, emit_stored, path_list

_SLACK = 8192  # bytes per sample that are cheaper to read than to step over


class Archives(Shards):
    """`spans` has a column for each output."""

    def __init__(self, storage: Storage, paths: list[str], indexes: list[Index], dtypes: Sequence[np.dtype[Any]]):
        super().__init__(storage, paths, indexes)
        self._dtypes = dtypes
        self._keys = [(index["keys"], index["key_ends"]) for index in indexes]
        self._extensions = [
            (index["spellings"].tolist(), [Column(column) for column in index["spelt"].T if len(column)])
            for index in indexes
        ]
        # One read for a whole sample, unless much lies between its components or they must be aligned.
        some = np.arange(0, len(self), len(self) // 4096 + 1)
        wanted, spanned = self.spans[some][1].sum(), _whole(*self.spans[some])[1].sum()
        self._at_once = all(dtype == np.uint8 for dtype in dtypes) and spanned <= 1.25 * wanted + _SLACK * len(some)

    def place(self, index: int, shard: int, row: int) -> str:
        """The offset and name of the first output's member that the sample has."""
        (keys, ends), (spellings, columns) = self._keys[shard], self._extensions[shard]
        key = os.fsdecode(keys[ends[row - 1] if row else 0 : ends[row]].tobytes())
        for start, column in zip(self.spans[np.array([index])][0][0], columns, strict=True):
            if extension := spellings[column[np.array([row])][0]]:
                return f":{start}:{key and f'{key}.{extension}'}"
        return f":{self.start(index)}:{key}"

    def identity(self) -> bytes:
        """Without the components, so that a run can resume with other outputs."""
        return self.layout() + b"".join(keys.tobytes() for keys, _ in self._keys)

    def ranges_of(self, shards: Array, starts: Array, sizes: Array) -> tuple[Array, ...]:
        return (shards, *_whole(starts, sizes)) if self._at_once else super().ranges_of(shards, starts, sizes)

    def read(self, ctx: Context, files: FileSet, shards: Array, starts: Array, sizes: Array) -> tuple[Ragged, ...]:
        if self._at_once:
            firsts, lengths = _whole(starts, sizes)
            spans = files.read(ctx, shards, firsts, lengths)
            offsets = spans.offsets[:, None] + np.where(sizes > 0, starts - firsts[:, None], 0)
            return tuple(Ragged(spans.data, sizes[:, [n]], offsets[:, n].copy()) for n in range(len(self._dtypes)))
        items = np.array([dtype.itemsize for dtype in self._dtypes])
        kinds = ", ".join(map(str, self._dtypes))
        ctx.require(sizes % items == 0, lambda i: f"{sizes[i].tolist()} bytes do not divide into values of {kinds}")
        columns = (files.read(ctx, shards, starts[:, n], sizes[:, n]) for n in range(len(items)))
        return tuple(
            Ragged.packed(c.data.view(d), c.shapes // d.itemsize) for c, d in zip(columns, self._dtypes, strict=True)
        )


def _whole(starts: Array, sizes: Array) -> tuple[Array, Array]:
    """The start and the size of the range that holds all of each sample's components."""
    ends = np.where(sizes > 0, starts + sizes, 0).max(axis=1)
    firsts = np.where(sizes > 0, starts, ends[:, None]).min(axis=1)
    return firsts, ends - firsts


@dataclass(frozen=True, eq=False)
class WebDatasetReader(ShardReader):
    patterns = ("*.tar", "*.tar.*", "*.tgz", "*.tbz2", "*.txz")

    components: Components
    dtypes: tuple[np.dtype[Any], ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(Spec(dtype, 1) for dtype in self.dtypes)

    @property
    def kind(self) -> object:
        return "tar", 5, self.components

    @property
    def uncounted(self) -> str:
        return ', not counting those that missing_component_behavior="skip" leaves out' * (
            self.components.missing == "skip"
        )

    def begins(self, head: bytes) -> bool:
        return tar.is_header(head)

    def index(self, path: str, source: Plain, index_path: str | None = None) -> Index:
        return self.components.index(self.storage, path, source, index_path)

    def oddities(self, paths: list[str], indexes: list[Index]) -> list[str]:
        others = (message for check in (_gaps, _misfits, _links) for message in check(paths, indexes))
        return [*_absent(self.components, paths, indexes), *others]

    def dataset(self, paths: list[str], indexes: list[Index]) -> Archives:
        return Archives(self.storage, paths, indexes, self.dtypes)


def _absent(components: Components, paths: list[str], indexes: list[Index]) -> list[str]:
    held = sorted({name for index in indexes for name in index["extensions"].tolist()})
    found, messages = np.any([index["found"] for index in indexes], axis=0), []
    if held and not found.all():
        absent = ", ".join(";".join(components.extensions[n]) for n in np.flatnonzero(~found))
        messages.append(f"no sample has any of {absent}. {display(paths[0])} has {', '.join(held[:20])}")
    if misses := sum(int(index["misses"]) for index in indexes):
        missed = sorted({name for index in indexes for name in index["missed"].tolist()})
        first = next(path for path, index in zip(paths, indexes, strict=True) if index["misses"])
        wanted = {extension.lower() for extensions in components.extensions for extension in extensions}
        remedy = (
            "Pass case_sensitive_extensions=False"
            if all(name.lower() in wanted for name in missed)
            else "An extension is all after a name's first dot: rename the members, or add these to ext after a ;"
        )
        messages.append(
            f"{misses:,} member{'s are' if misses > 1 else ' is'} left out, first in {display(first)}, "
            f"since ext does not name {', '.join(missed[:20])}. {remedy}"
        )
    if held and len(found) and not found.any():
        raise DatasetError("; ".join(messages))
    return messages


def _gaps(paths: list[str], indexes: list[Index]) -> Iterator[str]:
    if doubted := [(path, index) for path, index in zip(paths, indexes, strict=True) if index["doubt"] >= 0]:
        path, index = doubted[0]
        cause = (
            "has no end marker: it was cut short or its writer was not closed"
            if index["unclosed"]
            else f"has zeros in place of a header at byte {int(index['doubt']):,}, as if cut short in downloading "
            "(unless `tar -b` padded it)"
        )
        others = f" (and from {len(doubted) - 1:,} more files)" * (len(doubted) > 1)
        yield f"{display(path)} {cause}, so samples may be missing{others}"


def _misfits(paths: list[str], indexes: list[Index]) -> Iterator[str]:
    if found := [path for path, index in zip(paths, indexes, strict=True) if index.get("misfit")]:
        others = f" (and {len(found) - 1:,} more files)" * (len(found) > 1)
        yield (
            f"{display(found[0])}{others} does not fit its index file, so its samples may be the wrong bytes: the "
            "index is out of date or another's, it misplaces names of over 100 bytes as wds2idx does, or the file is "
            "damaged. Leave out index_paths, and an index is made and cached"
        )


def _links(paths: list[str], indexes: list[Index]) -> Iterator[str]:
    if found := [(path, int(index["links"])) for path, index in zip(paths, indexes, strict=True) if index["links"]]:
        yield (
            f"{sum(count for _, count in found):,} members are left out, first in {display(found[0][0])}, since they "
            "are symbolic links and hold no data. Make the archive with `tar --dereference`"
        )


@operator(name="readers.webdataset", forwards=STORED_READER)
def webdataset(
    *,
    paths: Paths,
    ext: str | Sequence[str],
    index_paths: Paths | None = None,
    shard_sizes: ShardSizes | None = None,
    dtypes: DataType | Sequence[DataType] | None = None,
    missing_component_behavior: str = "",
    case_sensitive_extensions: bool = True,
    **options: Any,
) -> DataNode | tuple[DataNode, ...]:
    """Read WebDataset tar files, plain or compressed, and give the bytes of some of each sample's components.

    >>> fn.readers.webdataset(paths=f"{data}/train-*.tar", ext=["jpg;png", "cls"])

    Args:
        paths: Files, folders, globs or brace patterns such as `train-{000..127}.tar`.
        ext: For each output, what follows the first dot of its member's name. Semicolons separate alternatives, of
            which the first in the archive is taken.
        index_paths: Index files from DALI's `wds2idx`, one for each tar. Without them an index is made and cached.
        shard_sizes: How many samples each file has, so that none is opened before it is needed: a list, or the JSON
            files that `pipeflow index`, img2dataset, open_clip or wids wrote.
        dtypes: For each output, the type that its bytes are taken as. By default uint8.
        missing_component_behavior: For a sample without one of the outputs: "empty" (the default) gives no bytes,
            "skip" leaves it out of the data set, and "error" fails it.
        case_sensitive_extensions: Whether `ext` minds case.
    """
    if (missing := missing_component_behavior.lower() or "empty") not in ("empty", "skip", "error"):
        raise ValueError(f'missing_component_behavior must be "empty", "skip" or "error", not {missing!r}')
    names = (name if case_sensitive_extensions else name.lower() for name in path_list("ext", ext))
    extensions = tuple(tuple(name.split(";")) for name in names)
    given: Any = [np.uint8] * len(extensions) if dtypes is None else dtypes
    listed = given if isinstance(given, list | tuple) else [given]
    if len(listed) != len(extensions):
        raise ValueError(f"ext gives {len(extensions)} outputs, but there are {len(listed)} dtypes")
    reader = WebDatasetReader(
        path_list("paths", paths),
        None if index_paths is None else path_list("index_paths", index_paths),
        checked_sizes(shard_sizes),
        Components(extensions, bool(case_sensitive_extensions), cast(Missing, missing)),
        tuple(map(as_dtype, listed)),
    )
    outputs = emit_stored(reader, **options)
    return outputs[0] if len(outputs) == 1 else outputs
