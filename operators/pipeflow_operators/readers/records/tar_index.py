"""Grouping a tar's members into WebDataset samples."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, Literal, TypeAlias

import numpy as np

from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.readers.file import IMAGE_FILTERS
from pipeflow_operators.readers.listing import text_lines
from pipeflow_operators.readers.records import tar
from pipeflow_operators.readers.records.compressed import Plain
from pipeflow_operators.readers.records.regular_tar import Members, regular_members
from pipeflow_operators.readers.records.shards import cut_short, narrowed, shard_index
from pipeflow_operators.readers.records.zeros import ZEROED, zeros_from
from pipeflow_operators.storage import Index, Storage, display, is_url

Missing: TypeAlias = Literal["empty", "skip", "error"]

_REMOTE_READ = 8 << 20
_WORTH_COMPILING = 4 << 20  # bytes of a shard
_PHOTOS = tuple(pattern[1:] for pattern in IMAGE_FILTERS)
_INDEX_TITLE = re.compile(r"v1\.([12])\s+([0-9]{1,18})")


@dataclass(slots=True)
class _Sample:
    key: str
    start: int
    components: dict[str, tar.Member] = field(default_factory=dict)  # by extension
    damage: str | None = None


@dataclass(frozen=True)
class Components:
    """Which member of a sample each output is."""

    extensions: tuple[tuple[str, ...], ...]
    case_sensitive: bool
    missing: Missing

    def index(self, storage: Storage, path: str, source: Plain, index_path: str | None = None) -> Index:
        if index_path is not None:
            samples = list(_listed(storage.read_bytes(index_path), display(index_path), source.size))
            with storage.open(source.path, 1) as file:
                _fail_zeroed(samples, zeros_from(file, source.size), source.size)
                fits = _are_in_place(file, samples)
            return {**self._table(samples, source), "misfit": np.array(not fits)}
        with storage.open(source.path, _REMOTE_READ) as file:
            if source.size >= _WORTH_COMPILING and not source.damage and not is_url(source.path):
                members = regular_members(file, source.size)
                if members and (index := self._regular_table(members, source)):
                    return index
            found = tar.members(file, source.size, links := list[str]())
        is_foreign = found and found[0].damage not in (None, ZEROED) and not any(member.name for member in found)
        if is_foreign and source.size and not source.damage:
            raise DatasetError(f"{display(path)} is not a tar file")
        if source.damage:
            found.append(tar.Member("", source.size, 0, source.damage))
        # Where samples may be missing without any having failed.
        gaps = (n for n, member in enumerate(found) if not member.name)
        doubt = next((found[n].start for n in gaps if not any(m.damage for m in found[max(0, n - 1) : n + 2])), -1)
        endings = tuple(f".{extension.lower()}" for wanted in self.extensions for extension in wanted)
        lost = sum(name.lower().endswith(endings) for name in links)
        return self._table(self._group(found), source, doubt, lost)

    def _regular_table(self, members: Members, source: Plain) -> Index | None:
        """What `_group` and `_table` give, if each sample's members are neighbours and it has every output."""
        begins = np.append(True, members.keys[1:] != members.keys[:-1])[: len(members.keys)]
        keys, owners = members.keys[begins].tolist(), begins.cumsum() - 1
        kinds, spelt = np.unique(members.extensions, return_inverse=True)
        if not 0 < len(keys) == len(set(keys)) or len(np.unique(owners * len(kinds) + spelt)) < len(spelt):
            return None
        spellings = list(map(os.fsdecode, kinds.tolist()))
        chosen = np.empty((len(keys), len(self.extensions)), np.int64)
        for n, wanted in enumerate(self.extensions):
            fits = np.array([(name if self.case_sensitive else name.lower()) in wanted for name in spellings])
            candidates = np.flatnonzero(fits[spelt])
            if len(firsts := candidates[np.diff(owners[candidates], prepend=-1) > 0]) < len(keys):
                return None
            chosen[:, n] = firsts
        return {
            **self._table([], source),
            **shard_index(members.starts[chosen], members.sizes[chosen], {}, source.packed),
            **_names(keys, spellings, spelt[chosen]),
            "found": np.ones(len(self.extensions), bool),
            "extensions": np.array(spellings[:20], np.str_),
        }

    def _choose(self, sample: _Sample) -> list[str | None]:
        """The extension of each output's member."""
        held = [(name if self.case_sensitive else name.lower(), name) for name in sample.components]
        return [next((name for form, name in held if form in wanted), None) for wanted in self.extensions]

    def _members(self, sample: _Sample) -> list[tar.Member | None]:
        return [None if name is None else sample.components[name] for name in self._choose(sample)]

    def _near_misses(self, sample: _Sample, chosen: list[str | None]) -> Iterator[str]:
        """The extensions that an output is left empty despite: in another case, after a further dot, or a photo's."""
        absent = (wanted for wanted, name in zip(self.extensions, chosen, strict=True) if name is None)
        endings = tuple(f".{extension.lower()}" for wanted in absent for extension in wanted)
        endings += _PHOTOS if any(ending in _PHOTOS for ending in endings) else ()
        return (name for name in sample.components if name not in chosen and f".{name.lower()}".endswith(endings))

    def _group(self, members: Iterable[tar.Member]) -> list[_Sample]:
        samples: list[_Sample] = []
        by_key: dict[str, _Sample] = {}
        gaps: list[tuple[int, tar.Member]] = []
        for member in members:
            folder, slash, base = member.name.rpartition("/")
            stem, _, extension = base.partition(".")
            if not member.name or (member.damage and not (stem and extension)):
                gaps.append((len(samples), member))
            elif stem and extension:
                # Not only neighbours: GNU tar leaves a folder's files in any order.
                key = folder + slash + stem
                if key not in by_key or extension in by_key[key].components:
                    samples.append(_Sample(key, member.start))
                    by_key[key] = samples[-1]
                by_key[key].components[extension] = member
                if member.damage:
                    gaps.append((len(samples), member))
        for place, gap in reversed(gaps):
            self._blame(samples, place, gap)
        return samples

    def _blame(self, samples: list[_Sample], place: int, gap: tar.Member) -> None:
        """Fail the samples beside a gap that it has hurt. If there are none, the gap itself is a failed sample."""
        beside = samples[max(0, place - 1) : place + 1]
        hurt = [s for s in beside if s.damage or any(m is None or m.damage for m in self._members(s))]
        for sample in hurt:
            sample.damage = sample.damage or gap.damage or "the file is cut short in this sample"
        if gap.damage and not hurt:
            samples.insert(place, _Sample("", gap.start, damage=gap.damage))

    def _table(self, samples: Iterable[_Sample], source: Plain, doubt: int = -1, links: int = 0) -> Index:
        keys: list[bytes] = []
        ranges: list[int] = []
        damage: dict[int, str] = {}
        seen: set[str] = set()
        missed: Counter[str] = Counter()
        spellings: dict[str, int] = {}
        spelt: list[int] = []
        complete = [False] * len(self.extensions)
        for sample in samples:
            names = self._choose(sample)
            chosen = [None if name is None else sample.components[name] for name in names]
            reason = sample.damage or next((member.damage for member in chosen if member and member.damage), None)
            seen.update(sample.components if len(seen) < 20 else ())
            complete = [was or member is not None for was, member in zip(complete, chosen, strict=True)]
            if None in names:
                missed.update(self._near_misses(sample, names))
            if None in chosen and not reason and self.missing != "empty":
                if self.missing == "skip":
                    continue
                reason = f"the sample has no {';'.join(self.extensions[chosen.index(None)])} component"
            if reason:
                damage[len(keys)] = reason
            keys.append(os.fsencode(sample.key))
            for name, member in zip(names, chosen, strict=True):
                ranges += (member.start, member.size) if member else (sample.start, 0)
                spelt.append(spellings.setdefault(name or "", len(spellings)))
        starts, sizes = np.array(ranges, np.int64).reshape(len(keys), len(self.extensions), 2).transpose(2, 0, 1)
        return shard_index(starts, sizes, damage, source.packed) | {
            **_names(keys, list(spellings), np.reshape(spelt, starts.shape)),
            "missed": np.array(list(missed)[:20], np.str_),
            "misses": np.array(missed.total()),
            "links": np.array(links),
            "doubt": np.array(doubt),
            "unclosed": np.array(doubt == source.size),
            "found": np.array(complete),
            "extensions": np.array(sorted(seen), np.str_),
        }


def _names(keys: list[bytes], spellings: list[str], spelt: Array) -> Index:
    """Each sample's key, and which extension each of its outputs has."""
    return {
        "keys": np.frombuffer(b"".join(keys), np.uint8),
        "key_ends": narrowed(np.cumsum(list(map(len, keys)))),
        "spellings": np.array(spellings, np.str_),
        "spelt": spelt.astype(np.min_scalar_type(len(spellings))),
    }


def _fail_zeroed(samples: list[_Sample], zeros: int, file_size: int) -> None:
    """If a listed member's header is among the zeros that end the file, every member that reaches them is lost."""
    if any(zeros <= m.start - tar.BLOCK and m.start <= file_size for s in samples for m in s.components.values()):
        for sample in samples:
            for name, member in sample.components.items():
                if member.start + member.size > zeros and not member.damage:
                    sample.components[name] = member._replace(damage=ZEROED)


def _are_in_place(file: BinaryIO, samples: list[_Sample]) -> bool:
    """Whether an index file fits its archive, by a look at two samples. Members have no checksum that would show it.

    A change anywhere in the archive moves the last sample, and wds2idx misplaces members with GNU's long names.
    """
    if not (whole := [s for s in samples if not any(member.damage for member in s.components.values())]):
        return True
    longest = max(reversed(whole), key=lambda sample: len(os.fsencode(sample.key)))
    return all(tar.is_in_place(file, m) for m in {*whole[-1].components.values(), *longest.components.values()})


def _listed(text: bytes, name: str, file_size: int) -> Iterator[_Sample]:
    """The samples in one of DALI's index files: a title, then each one's extensions, offsets, sizes and names."""
    lines = list(text_lines(text))
    if not lines or not (title := _INDEX_TITLE.fullmatch(lines[0][1])):
        raise DatasetError(f"{name} is not an index from wds2idx: it does not start with v1.1 or v1.2 and a count")
    if int(title[2]) != len(lines) - 1:
        raise DatasetError(f"{name} promises {title[2]} samples but lists {len(lines) - 1}")
    # A name may hold spaces, but it ends with its extension.
    component = re.compile(
        r"(\S+)\s+([0-9]{1,18})\s+([0-9]{1,18})" + (r"\s+(.*?)\.\1" * (title[1] == "2")) + r"(?:\s+|$)"
    )
    for number, line in lines[1:]:
        sample, at = _Sample("", 0), 0
        while match := component.match(line, at):
            start, size, at = int(match[2]), int(match[3]), match.end()
            damage = cut_short(start + size, file_size) if start + size > file_size else None
            sample.components.setdefault(match[1], tar.Member(match[1], start, size, damage))
            sample.key, sample.start = match[4] if title[1] == "2" else "", sample.start or start
        if at < len(line):
            raise DatasetError(
                f"{name}, line {number}: expected an extension, an offset and a size: {line[at:]!r:.200}"
            )
        yield sample
