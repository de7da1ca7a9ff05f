"""Petastorm's side, which runs in an environment of its own. Spark is never started."""

import contextlib
import itertools
import json
import os
import pickle
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from petastorm import TransformSpec, codecs, make_batch_reader, make_reader
from petastorm.etl.dataset_metadata import ROW_GROUPS_PER_FILE_KEY, UNISCHEMA_KEY
from petastorm.pytorch import BatchedDataLoader, DataLoader
from petastorm.unischema import Unischema, UnischemaField
from petastorm.workers_pool import process_pool
from pyspark.sql import types as spark

from qa.TL2_petastorm import work

FILES, GROUPS = 4, 5  # row groups in a file


def scalar(name, dtype, kind):
    return UnischemaField(name, dtype, (), codecs.ScalarCodec(kind()), False)


def array(name, dtype, shape, codec):
    return UnischemaField(name, dtype, shape, codec, False)


LABEL = scalar("label", np.int64, spark.LongType)
TABLES = {  # the rows in a row group, and the fields beside the label
    "scalars": (10_000, [scalar(f"f{n}", np.float32, spark.FloatType) for n in range(8)]),
    "arrays": (1000, [array("vector", np.float32, (256,), codecs.NdarrayCodec())]),
    "images": (200, [array("image", np.uint8, (96, 96, 3), codecs.CompressedImageCodec("jpeg"))]),
    "codecs": (
        4,
        [
            scalar("double", np.float64, spark.DoubleType),
            scalar("short", np.int16, spark.ShortType),
            array("matrix", np.float32, (3, 5), codecs.NdarrayCodec()),
            array("mask", np.bool_, (4,), codecs.NdarrayCodec()),
            array("wide", np.uint32, (2,), codecs.NdarrayCodec()),
            array("zipped", np.uint16, (2, 3, 4), codecs.CompressedNdarrayCodec()),
            array("png", np.uint8, (9, 12, 3), codecs.CompressedImageCodec("png")),
            array("grey", np.uint8, (9, 12), codecs.CompressedImageCodec("png")),
            array("deep", np.uint16, (9, 12), codecs.CompressedImageCodec("png")),
            array("jpeg", np.uint8, (24, 40, 3), codecs.CompressedImageCodec("jpeg")),
        ],
    ),
}


def cells(field, count, rng):
    values = rng.random((count, *field.shape), np.float32)
    if isinstance(field.codec, codecs.CompressedImageCodec):  # ramps with some noise, to compress as photographs do
        ramps = np.indices(field.shape).sum(axis=0) / sum(field.shape)
        values = (0.8 * ramps + 0.2 * values) * rng.random((count, *[1] * len(field.shape)))
    dtype = np.dtype(field.numpy_dtype)
    values = values * np.iinfo(dtype).max if dtype.kind in "iu" else values > 0.5 if dtype.kind == "b" else values
    return [bytes(field.codec.encode(field, v)) for v in values.astype(dtype)] if field.shape else values.astype(dtype)


def write(folder, scale):
    """Each table as `materialize_dataset` leaves it, and the codecs' table as Petastorm gives it to torch."""
    rng = np.random.default_rng(0)
    for name, (group, fields) in TABLES.items():
        (root := Path(folder, name)).mkdir()
        group = max(4, int(group * float(scale)))
        count, names = group * GROUPS, [f"part-{n}.parquet" for n in range(FILES)]
        for n, file in enumerate(names):
            table = pa.table({"label": n * count + np.arange(count)} | {f.name: cells(f, count, rng) for f in fields})
            pq.write_table(table, root / file, row_group_size=group)
        metadata = {
            UNISCHEMA_KEY: pickle.dumps(Unischema(name, [LABEL, *fields])),
            ROW_GROUPS_PER_FILE_KEY: json.dumps(dict.fromkeys(names, GROUPS)),
        }
        pq.write_metadata(table.schema.with_metadata(metadata), root / "_common_metadata")
    reader = make_reader(f"file://{folder}/codecs", reader_pool_type="dummy", shuffle_row_groups=False)
    with BatchedDataLoader(reader, batch_size=10**6) as loader:
        np.savez(f"{folder}/codecs.npz", **{name: tensor.numpy() for name, tensor in next(iter(loader)).items()})


def decoding(fields, function):
    """A columnar reader's transform that does the row reader's work, which is usually the faster way."""

    def decode(frame):  # a process gets it without this module's globals
        for field in fields:
            decoded = (field.codec.decode(field, cell) for cell in frame[field.name])
            frame[field.name] = [cell.astype(cell.dtype, order="C", copy=False) for cell in decoded]
        if function:
            rows = [function({"label": a, "vector": b}) for a, b in zip(frame["label"], frame["vector"], strict=True)]
            frame["vector"] = [row["vector"] for row in rows]
        return frame

    return TransformSpec(decode, edit_fields=[(f.name, f.numpy_dtype, f.shape, False) for f in fields])


@contextlib.contextmanager
def batches(folder, table, function, workers, reader, pool):
    options = {"reader_pool_type": pool, "workers_count": workers, "results_queue_size": 2}
    options |= {"num_epochs": None, "shuffle_rows": True}  # faster than the loaders' shuffling queue
    if reader == "make_reader":
        rows = make_reader(f"file://{folder}/{table}", transform_spec=function and TransformSpec(function), **options)
        loader = DataLoader(rows, work.BATCH_SIZE)  # for single rows, faster than BatchedDataLoader
    else:
        spec = decoding(coded, function) if (coded := [f for f in TABLES[table][1] if f.shape]) else None
        options["convert_early_to_numpy"] = pool == "thread"  # on the workers; the process pool cannot
        rows = make_batch_reader(f"file://{folder}/{table}", transform_spec=spec, **options)
        loader = BatchedDataLoader(rows, work.BATCH_SIZE)
    with loader:
        yield iter(loader)


def rate(job, reader, pool):
    with batches(*job, reader, pool) as stream:
        next(stream)
        work.rows_in_a_slice(stream)
        start = time.perf_counter()
        return sum(work.rows_in_a_slice(stream) for _ in range(6)) / (time.perf_counter() - start)


def serve(folder, table, transform, workers):
    """Names the fastest configuration. Then it answers each line with the rows that it loads in a slice of time."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)  # Petastorm prints too, and its workers can outlive a failure
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    job = folder, table, getattr(work, transform, None), int(workers)
    readers = ["make_batch_reader", "make_reader"][: 1 if table == "scalars" else 2]
    best = max(itertools.product(readers, ["thread", "process"]), key=lambda choice: rate(job, *choice))
    with batches(*job, *best) as stream:
        next(stream)
        print(f"{best[0]}, {best[1]} pool", file=answers)
        for _ in sys.stdin:
            print(work.rows_in_a_slice(stream), file=answers)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    process_pool._KEEP_TRYING_WHILE_ZMQ_AGAIN_IS_RAIZED_TIMEOUT_S = 300  # 20 is too short on a busy machine
    {"write": write, "serve": serve}[sys.argv[1]](*sys.argv[2:])
