"""`shard_sizes=`: how many samples each shard has, from a list or from the files that other tools write.

| open_clip, `pipeflow index` | `sizes.json`       | `{"00000.tar": 9120, ...}`                               |
| wids                        | any name           | `{"shardlist": [{"url": "00000.tar", "nsamples": 9120}]}` |
| img2dataset                 | `00000_stats.json` | `{"count": 10000, "successes": 9120, ...}`               |
"""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import unquote

import numpy as np

from pipeflow.custom import progress
from pipeflow.errors import DatasetError, DataWarning
from pipeflow.types import Array
from pipeflow_operators.storage import Paths, Storage, display, path_list
from pipeflow_operators.storage.paths import is_url, is_web

ShardSizes: TypeAlias = Iterable[int] | Mapping[str, int] | Paths
_Entry: TypeAlias = tuple[str, int]  # a shard's name and size

_STATS = "_stats.json"
_MOST = 1 << 40


@dataclass(frozen=True)
class GivenSizes:
    """Only one of these is given."""

    in_order: tuple[int, ...] = ()
    by_name: tuple[_Entry, ...] = ()
    files: tuple[str, ...] = ()


def checked_sizes(given: ShardSizes | None) -> GivenSizes | None:
    """A reader's argument, checked while tracing."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return GivenSizes(by_name=tuple((os.fsdecode(name), _count(size)) for name, size in given.items()))
    if not isinstance(given, os.PathLike | Iterable):
        raise TypeError(f"shard_sizes must have a number for each shard, or name JSON files, but is {given!r}")
    values: list[Any] = [given] if isinstance(given, str | os.PathLike) else list(given)
    if values and all(isinstance(value, str | os.PathLike) for value in values):
        return GivenSizes(files=path_list("shard_sizes", values))
    return GivenSizes(tuple(map(_count, values)))


def sizes_of_shards(storage: Storage, given: GivenSizes, paths: list[str]) -> Array:
    if given.files or given.by_name:
        sizes = _match(list(map(file_name, paths)), given.by_name or _read_all(storage, given.files))
    elif len(sizes := list(given.in_order)) != len(paths):
        raise DatasetError(f"there are {len(paths):,} shards, but shard_sizes has {len(sizes):,} numbers")
    if (empty := sizes.count(0)) and empty < len(sizes):
        others = f" and {empty - 1:,} more" * (empty > 1)
        message = f"shard_sizes says that there are no samples in {display(paths[sizes.index(0)])}{others}"
        warnings.warn(f"{message}, so nothing is read from there", DataWarning, stacklevel=1)
    return np.array(sizes, np.int64)


def _count(value: Any) -> int:
    """open_clip takes digits in quotes too."""
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(number, bool) or not hasattr(number, "__int__") or not 0 <= number < _MOST or number % 1:
        raise ValueError(f"shard_sizes must be whole numbers of samples, not {value!r:.100}")
    return int(number)


def file_name(path: str) -> str:
    """Without the parts of a URL that do not name the file."""
    return unquote(display(path)) if is_web(path) else path


def _read_all(storage: Storage, patterns: Sequence[str]) -> list[_Entry]:
    def read(path: str) -> list[_Entry]:
        data = storage.read_bytes(path)
        bar.update()
        try:
            return list(_entries(json.loads(data), file_name(path)))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DatasetError(
                f"{display(path)} does not give shard sizes as `pipeflow index`, img2dataset, open_clip or wids "
                f"write them: {cause}"
            ) from None

    files = storage.expand_unasked(patterns, ("sizes.json", f"*{_STATS}"))
    with progress("reading shard sizes", len(files)) as bar:
        return [entry for entries in storage.each(read, files, files) for entry in entries]


def _entries(content: Any, path: str) -> Iterator[_Entry]:
    folder = path.rpartition("/")[0]
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    if path.endswith(_STATS):  # its "count" includes the downloads that failed, which are not in the shard
        yield path.removesuffix(_STATS), _count(content["successes"])
        return
    listed: Iterable[tuple[str, Any]] = content.items()
    if "shardlist" in content or "datasets" in content:
        parts = [content, *content.get("datasets", ())]
        listed = ((shard["url"], shard["nsamples"]) for part in parts for shard in part.get("shardlist", ()))
    for name, size in listed:
        yield (
            file_name(name) if is_url(name) or name.startswith("/") else f"{folder}/{name.removeprefix('./')}",
            _count(size),
        )


def _match(names: list[str], entries: Sequence[_Entry]) -> list[int]:
    """Each shard's size. Either may have been moved, so only as much of a path's end counts as tells it from others."""
    sizes: dict[str, int] = {}
    for name, size in entries:
        if sizes.setdefault(name, size) != size:
            raise DatasetError(f"shard_sizes gives both {sizes[name]:,} and {size:,} for {display(name)}")
    listed = {name.rpartition("/")[2] for name in sizes}
    keys = [name if name.rpartition("/")[2] in listed else _without_extension(name) for name in names]
    found = {key: key for key in keys if key in sizes}
    unmatched, unclaimed, depth = set(keys) - found.keys(), sizes.keys() - found.keys(), 0
    while unmatched and unclaimed and depth <= max(key.count("/") for key in unmatched):
        depth += 1
        theirs = _by_end(unclaimed, depth)
        for end, ours in _by_end(unmatched, depth).items():
            if len(ours) == len(theirs.get(end, ())) == 1:
                found[ours[0]] = theirs[end][0]
                unmatched.remove(ours[0])
                unclaimed.remove(theirs[end][0])
    if unmatched:
        first = next(name for name, key in zip(names, keys, strict=True) if key in unmatched)
        others = f" and {len(unmatched) - 1:,} more" * (len(unmatched) > 1)
        raise DatasetError(
            f"shard_sizes has no entry that is clearly for {display(first)}{others}. "
            "Leave out the shards that it does not list, or write a new file with `pipeflow index`"
        )
    return [sizes[found[key]] for key in keys]


def _by_end(paths: Iterable[str], depth: int) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault("/".join(path.rsplit("/", depth)[-depth:]), []).append(path)
    return groups


def _without_extension(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.partition(".")[0]
