"""Seeded fuzzing of the record readers: `NUMBA_BOUNDSCHECK=1 python -m qa.support.fuzz_records SEED COUNT [TARGET...]`.

Whatever a file holds, a reader gives samples, failed samples or a `DatasetError`, within caps on memory and time.
"""

import contextlib
import faulthandler
import gzip
import io
import random
import re
import resource
import sys
import tarfile
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from pipeflow import DatasetError, ErrorBudgetExceeded, Loader, fn
from pipeflow.tfrecord import FixedLenFeature, VarLenFeature, float32, int64, string
from pipeflow_operators.storage import disk
from qa.support import records
from qa.support.stored import FORMATS, blobs, pipeline, samples_of

MAX_BYTES, MAX_SECONDS = 3 << 30, 300  # for the process, and for one case, which may have to compile
IMAGES = [*blobs(5, 20), b"1234" + records.RECORDIO_MAGIC + b"5678" + records.RECORDIO_MAGIC, *blobs(2, 5000)]
EDGES = (0, 1, 127, 128, 255, 2**15, 2**29 - 1, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1)


def overwritten(rng, data, places=()):
    """With one byte changed, perhaps near one of `places`."""
    at = min(rng.choice(places) + rng.randrange(16), len(data) - 1) if places else rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])]) + data[at + 1 :]


def mutated(rng, data, places=()):
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.choice(places) + rng.randrange(12) if places and rng.random() < 0.7 else rng.randrange(len(data) + 1)
        edge, width, source = rng.choice(EDGES), rng.choice([1, 2, 4, 8]), rng.randrange(len(data) + 1)
        size, new = rng.choice(
            [
                (width, edge.to_bytes(8, "little")[:width]),
                (width, rng.randbytes(width)),
                (1, rng.randbytes(1)),
                (1, records.varint(edge)),
                (1, b"%d" % edge),
                (width, b""),
                (0, data[source : source + rng.choice([4, 40, 512])]),
                rng.choice([(len(data), b""), (512, bytes(512))]),
            ]
        )
        data = data[:at] + new + data[at + size :]
    return data


def outcome(reader, **options):
    """The first output of the good samples and the number of bad ones, or None if the data set is refused."""
    good = []
    try:
        pipe = pipeline(reader, on_error="skip", **options)
        with Loader(pipe) as loader, contextlib.suppress(ErrorBudgetExceeded):  # if every sample is bad
            good = [sample[0].tobytes() for sample in samples_of(loader)]
    except DatasetError:
        return None
    for error in pipe.failures:
        assert isinstance(error.__cause__, ValueError | OSError), repr(error.__cause__)
    return good, len(pipe.failures)


def shard(suffix):
    """A shard's bytes, and where its headers are."""
    if suffix == "tar":
        members = {
            f"{'long' * 20 * (n % 3)}{n}.{e}": v for n, i in enumerate(IMAGES) for e, v in (("jpg", i), ("cls", b"1"))
        }
        content = records.tar(members, tarfile.PAX_FORMAT)
        return content, [found.start() - 257 for found in re.finditer(b"ustar", content)]
    if suffix == "rec":
        pieces = [records.recordio(image, [1.0, 2.0] if n % 2 else 3.0) for n, image in enumerate(IMAGES)]
    else:
        pieces = [records.tfrecord(records.example({"image/encoded": image})) for image in IMAGES]
    return b"".join(pieces), np.cumsum([0, *map(len, pieces[:-1])]).tolist()


def read_damaged(rng, reader, path, content, places, count=None):
    """One changed byte never loses a sample in silence. Anything worse need only be survived."""
    slight = rng.random() < 0.4
    path.write_bytes((overwritten if slight else mutated)(rng, content, places))
    result = outcome(reader, path=path)
    assert not (slight and result) or result[1] or len(result[0]) >= (count or len(IMAGES)), len(result[0])
    return result


def framing(suffix, rng, folder):
    result = read_damaged(rng, FORMATS[suffix], folder / "shard", *shard(suffix))
    assert suffix != "tfrecord" or not result or set(result[0]) <= set(IMAGES)
    return result


def compressed(rng, folder):
    suffix = rng.choice(list(FORMATS))
    return read_damaged(rng, FORMATS[suffix], folder / "shard", gzip.compress(shard(suffix)[0], mtime=0), ())


def tar_headers(rng, folder):
    """With right checksums, so that the fields are believed."""
    content, places = shard("tar")
    content = bytearray(content)
    for at in rng.sample(places, rng.randint(1, 3)):
        edge = rng.choice(EDGES)
        start, new = rng.choice(
            [
                (124, b"%011o\0" % (edge % 8**11)),
                (124, b"\x80" + (edge << rng.choice([0, 24])).to_bytes(11)),
                (124, rng.choice([b"-1\0", b"1_0\0", b"\xff" * 12])),
                (156, bytes([rng.choice(b"\x000125LKSxXg")])),
                (rng.choice([0, 1, 157, 345]), rng.choice([b"\0", b"/", b".", b"\xff", b"0.jpg\0"])),
                (
                    512,
                    rng.choice(
                        [b"30 size=%021d\n" % edge, b"26 size=%017d\n" % (edge % 10**17), b"1 a=", b"9 path=\0\n"]
                    ),
                ),
            ]
        )
        content[at + start : at + start + len(new)] = new
        content[at + 148 : at + 156] = b" " * 8
        content[at + 148 : at + 155] = b"%06o\0" % sum(content[at : at + 512])
    (folder / "shard").write_bytes(content)
    return outcome(FORMATS["tar"], path=folder / "shard", missing_component_behavior=rng.choice(["", "skip", "error"]))


def examples(rng, folder):
    """Well framed, so that the parser sees them."""
    texts = records.field(1, b"".join(records.field(1, text) for text in (b"a", b"", b"long" * 40)))
    message = records.example({"s": b"text", "f": np.ones(4), "i": [1, -1, 2**40, 0]})
    message += records.field(1, records.field(1, records.field(1, b"t") + records.field(2, texts)))
    (folder / "shard").write_bytes(b"".join(records.tfrecord(mutated(rng, message)) for _ in range(100)))
    features = {
        "s": rng.choice([FixedLenFeature((), string, "none"), VarLenFeature(string)]),
        "t": rng.choice([FixedLenFeature([3], string), VarLenFeature(string)]),
        "f": rng.choice([FixedLenFeature([2, 2], float32, 0.0), VarLenFeature([2], float32)]),
        "i": rng.choice([FixedLenFeature([4], int64, -1), VarLenFeature(int64)]),
    }
    chosen = dict(rng.sample(list(features.items()), rng.randint(1, 4)))
    return outcome(fn.readers.tfrecord, path=folder / "shard", features=chosen)


def lmdb(rng, folder):
    caffe2 = rng.random() < 0.5
    values = [records.tensor_protos(i, np.int32([1])) if caffe2 else records.datum(i, 1) for i in IMAGES]
    values *= rng.choice([1, 40])  # one leaf, or several under a branch
    content = (records.write_lmdb(folder / "db", values) / "data.mdb").read_bytes()
    places = [page + at for page in range(0, min(len(content), 16 * 4096), 4096) for at in (0, 8, 16, 36, 120, 4060)]
    reader = fn.readers.caffe2 if caffe2 else fn.readers.caffe
    return read_damaged(rng, reader, folder / "data.mdb", content, places, len(values))


def index_files(rng, folder):
    content, places = shard(suffix := rng.choice(list(FORMATS)))
    if suffix == "tar":
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            named = rng.random() < 0.5
            cells = [f"{m.name[-3:]} {m.offset_data} {m.size} {m.name * named}" for m in archive]
        lines = [f"v1.{1 + named} {len(IMAGES)}", *map(" ".join, zip(cells[::2], cells[1::2], strict=True))]
    else:
        pairs = enumerate(places) if suffix == "rec" else zip(places, np.diff(places, append=len(content)), strict=True)
        lines = [f"{first} {second}" for first, second in pairs]
    text = "\n".join(lines).encode()
    number = rng.choice(list(re.finditer(rb"\d+", text)))
    other = b"%d" % rng.choice([*EDGES, 10**18 - 1, len(content) - rng.randrange(20), rng.randrange(len(content))])
    (folder / "index").write_bytes(
        rng.choice([mutated(rng, text), text[: number.start()] + other + text[number.end() :]])
    )
    (folder / "shard").write_bytes(content)
    return outcome(FORMATS[suffix], path=folder / "shard", **{"index_path" + "s" * (suffix == "tar"): folder / "index"})


def cached_indexes(rng, folder):
    (folder / "shard").write_bytes(shard(suffix := rng.choice(list(FORMATS)))[0])
    assert outcome(FORMATS[suffix], path=folder / "shard") == (IMAGES, 0)
    (cached,) = folder.glob("indexes/*.npz")
    content = cached.read_bytes()
    cached.write_bytes(mutated(rng, content, [m.end() for m in re.finditer(rb"PK|NUMPY|'shape': |'descr': ", content)]))
    result = outcome(FORMATS[suffix], path=folder / "shard")
    assert result == (IMAGES, 0)
    return result


TARGETS = {suffix: partial(framing, suffix) for suffix in FORMATS} | {
    target.__name__: target for target in (compressed, tar_headers, examples, lmdb, index_files, cached_indexes)
}


def fuzz(target, seed, count):
    seen = Counter()
    for case in range(count):
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        with tempfile.TemporaryDirectory() as folder:
            disk.cache_root = partial(Path, folder)
            try:
                result = TARGETS[target](random.Random(f"{seed} {case}"), Path(folder))
            except BaseException as error:
                error.add_note(f"in case {case} of {target}, with the seed {seed}")
                raise
        seen["refused" if result is None else "with bad samples" if result[1] else "read"] += 1
    print(target, dict(seen), flush=True)


def main(seed, count, *targets):
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    warnings.simplefilter("ignore", UserWarning)
    for target in targets or TARGETS:
        fuzz(target, int(seed), int(count))


if __name__ == "__main__":
    main(*sys.argv[1:])
