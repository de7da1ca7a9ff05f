"""Speech and its transcripts, listed in NeMo's manifests."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, Ragged, Spec, operator
from pipeflow.errors import DatasetError
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators import storage
from pipeflow_operators.arguments import number
from pipeflow_operators.audio.common import GivesRate
from pipeflow_operators.codecs.audio.sound import MAX_SAMPLES, SoundDecoding
from pipeflow_operators.readers import encodings, listing
from pipeflow_operators.storage import FileSet, Index, Paths, StoredDataset, StoredSource, display

_TRANSCRIPT = re.compile(rb'"text"\s*:\s*"((?:[^"\\]|\\.)*)"')


class Utterances(StoredDataset):
    def __init__(self, reader: "NemoReader", paths: list[str], seconds: Array, texts: Ragged) -> None:
        super().__init__(FileSet(reader.storage, paths))
        self._reader, self._seconds, self._texts = reader, seconds, texts
        self._local = not any(map(storage.is_url, paths))
        reader.decoding.prepare()

    def __len__(self) -> int:
        return len(self._seconds)

    def name(self, index: int) -> str:
        offset = self._seconds[index, 0]
        return self.files.name(index) + (f", from {offset:g} s" if offset else "")

    @property
    def bucket_keys(self) -> Array | None:
        return self._seconds[:, 1] if np.isfinite(self._seconds).all() else None

    def identity(self) -> bytes:
        return self.files.identity() + hashlib.blake2b(self._seconds.tobytes()).digest()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        if self._local:  # the decoder seeks in the file, so a short part of a long recording costs only that part
            paths = (os.fsencode(self.files.path(index)) + b"\0" for index in indices.tolist())
            sources = ctx.stack([np.frombuffer(path, np.uint8) for path in paths], output=2)
        else:
            sources = self.files.read(ctx, indices)
        rates, seconds = np.full(ctx.size, self._reader.sample_rate), self._seconds[indices]
        sounds = self._reader.decoding.run(ctx, sources, rates, are_paths=self._local, seconds=seconds)
        texts = ctx.stack([self._texts[index] for index in indices.tolist()], output=2)
        return *sounds, texts, Ragged.dense(indices.astype(np.int64)[:, None])


@dataclass(frozen=True, eq=False)
class NemoReader(StoredSource, GivesRate):
    manifests: tuple[str, ...]
    decoding: SoundDecoding
    sample_rate: float
    shortest: float
    longest: float
    encoding: str | None

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return *self.decoding.specs, Spec(np.dtype(np.uint8), 1), Spec(np.dtype(np.int64), 1)

    def open(self) -> Utterances:
        manifests = self.storage.expand(self.manifests, ("*.json", "*.jsonl"))
        indexes = storage.file_indexes(self.storage, ("nemo", 3, self.encoding), manifests, self._index)
        for manifest, index in zip(manifests, indexes, strict=True):
            if index["guessed"]:
                encodings.warn(manifest)
        paths = [path for pair in zip(manifests, indexes, strict=True) for path in self._paths(*pair)]
        seconds, texts, sizes = (np.concatenate([i[key] for i in indexes]) for key in ("seconds", "texts", "sizes"))
        durations = seconds[:, 1]
        kept = np.flatnonzero(np.isinf(durations) | (durations >= self.shortest) & (durations <= self.longest))
        if not len(kept):
            which = f" from {self.shortest:g} to {self.longest:g} s long" if paths else ""
            raise DatasetError(f"{', '.join(map(display, manifests)):.500} lists no utterance{which}")
        transcripts = Ragged.packed(texts, sizes[:, None]).take(kept)
        return Utterances(self, [paths[n] for n in kept.tolist()], seconds[kept], transcripts)

    def _index(self, manifest: str) -> Index:
        names, seconds, texts = [], [], []
        content, guessed = listing.read_text(self.storage, manifest, self.encoding)
        if guessed:  # the transcripts decide, since a file's name may be any bytes
            transcripts = b"".join(_TRANSCRIPT.findall(self.storage.read_bytes(manifest)))
            if not transcripts.isascii() and encodings.detected(transcripts) == "utf_8":
                content, guessed = listing.read_text(self.storage, manifest, "utf_8")
        for place, entry in _entries(content, display(manifest)):
            try:
                name, text = _string(entry, "audio_filepath", None), _string(entry, "text", "")
                names.append(os.fsencode(name) + b"\0")
                texts.append(text.encode())
                seconds.append((_seconds(entry, "offset", 0), _seconds(entry, "duration", math.inf)))
            except UnicodeError:
                raise DatasetError(
                    f"{place}: the text is not valid {self.encoding or 'Unicode'}; is encoding= right?"
                ) from None
            except ValueError as error:
                raise DatasetError(f"{place}: {error}") from None
        blocks = {key: np.frombuffer(b"".join(parts), np.uint8) for key, parts in (("names", names), ("texts", texts))}
        sizes = np.array(list(map(len, texts)), np.int64)
        return blocks | {"guessed": np.array(guessed), "seconds": np.reshape(seconds, (-1, 2)), "sizes": sizes}

    def _paths(self, manifest: str, index: Index) -> list[str]:
        """NeMo takes relative names from the manifest's folder, and DALI from the working directory."""
        names = os.fsdecode(index["names"].tobytes()).split("\0")[:-1]
        relative = [name for name in names if not name.startswith("/") and not storage.is_url(name)]
        folder = storage.parent(manifest)
        if relative and not storage.is_url(folder):
            places = (
                place for name in relative for place in (folder, os.getcwd()) if os.path.lexists(f"{place}/{name}")
            )
            folder = next(places, folder)
        return [storage.join(folder, listing.as_on_disk(name, folder)) for name in names]


def _entries(text: str, manifest: str) -> Iterator[tuple[str, Any]]:
    """The objects of JSON lines, or of one indented document or list, and where each stands."""
    lines = list(listing.numbered_lines(text))
    if lines and (lines[0][1] == "{" or lines[0][1].startswith("[")):
        try:
            document = json.loads("\n".join(line for _, line in lines))
        except (ValueError, RecursionError):
            pass  # the error below names a line
        else:
            entries = document if isinstance(document, list) else [document]
            yield from ((f"{manifest}, entry {n}", entry) for n, entry in enumerate(entries, 1))
            return
    for n, line in lines:
        try:
            entry = json.loads(line.removeprefix("\ufeff"))  # manifests get joined with cat
        except (ValueError, RecursionError) as error:
            complaint = f"expected one JSON object on each line ({getattr(error, 'msg', error)})"
            raise DatasetError(f"{manifest}, line {n}: {complaint}: {display(line)!r:.200}") from None
        yield f"{manifest}, line {n}", entry


def _string(entry: Any, key: str, default: str | None) -> str:
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object with audio_filepath, not {display(repr(entry)):.200}")
    value = default if entry.get(key) is None else entry[key]
    if not isinstance(value, str) or (default is None and (not value or "\0" in value)):
        raise ValueError(f"{key} must be a string, not {value!r:.200}. The keys are {list(entry)!r:.200}")
    return value


def _seconds(entry: dict[str, Any], key: str, default: float) -> float:
    if entry.get(key) is None:
        return default
    try:
        seconds = float(str(entry[key]))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{key} must be a number of seconds, at least 0, not {entry[key]!r:.200}")
    return seconds


@operator(name="readers.nemo_asr", forwards=storage.STORED_READER)
def nemo_asr(
    *,
    manifest_filepaths: Paths,
    sample_rate: float = -1.0,
    downmix: bool = True,
    dtype: DataType = types.FLOAT,
    quality: float = 50.0,
    antialias: bool = True,
    min_duration: float = 0.0,
    max_duration: float = 0.0,
    read_sample_rate: bool = True,
    read_text: bool = True,
    read_idxs: bool = False,
    max_samples: int = MAX_SAMPLES,
    encoding: str | None = None,
    **options: Any,
) -> Any:
    """Read and decode utterances. Gives the audio, then whichever of the rate, the text and the index are asked for.

    A segment equals that span of the whole file, except that in Opus's speech mode a sound without pauses can differ
    by about 0.002. Of a local file that libsndfile reads, little else is decoded, but a remote file is fetched whole.
    Damage fails no segment before it, and in FLAC, or M4A that holds AAC or ALAC, none after it either.

    >>> fn.readers.nemo_asr(manifest_filepaths=f"{data}/sounds/manifest.json", sample_rate=11025, read_idxs=True)

    Args:
        manifest_filepaths: Files with one JSON object on each line: `audio_filepath`, and optionally `text`, and
            `offset` and `duration` in seconds.
        sample_rate: Resample to this rate, if it is positive.
        downmix: Average the channels, which gives the shape (time,) instead of (time, channels).
        dtype: As for `decoders.audio`, like `quality`, `antialias` and `max_samples`.
        min_duration: Leave out the utterances whose stated duration is shorter.
        max_duration: Unless it is 0, leave out those whose stated duration is longer.
        read_sample_rate: Give the audio's rate, as a float32 scalar.
        read_text: Give the transcript, as UTF-8 bytes.
        read_idxs: Give the utterance's place among those that are kept, as int64 of shape (1,).
        encoding: That of the manifests, such as "cp1251". By default UTF-8, UTF-16, or cp1252 with a warning.
    """
    rate = max(number("sample_rate", sample_rate), 0)
    reader = NemoReader(
        storage.path_list("manifest_filepaths", manifest_filepaths),
        SoundDecoding(as_dtype(dtype), bool(downmix), rate > 0, quality, bool(antialias), max_samples),
        rate,
        number("min_duration", min_duration),
        number("max_duration", max_duration, lambda seconds: seconds >= 0, "at least 0") or math.inf,
        encodings.checked(encoding),
    )
    wanted = True, read_sample_rate, read_text, read_idxs
    outputs = tuple(node for node, given in zip(storage.emit_stored(reader, **options), wanted, strict=True) if given)
    return outputs if len(outputs) > 1 else outputs[0]
