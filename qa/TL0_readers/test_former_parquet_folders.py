"""A state from when a Parquet folder meant every file that ends in .parquet, and no other."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeflow import Loader, StateError, fn, pipeline_def

NAMES = ["a.parquet", "_delta_log/c.parquet", "sub/b.parquet", "_x.parquet", "000000_0"]
# Written by the first release after one batch, with the batches that followed. Never edit these.
STORED = """{"version": 1, "epoch": 0, "position": 2, "seed": 3, "length": 12, "step": [2, 1], "stretches": [],
    "readers": [{"fingerprint": "0f99e886f5de2c70111f9a60", "shuffle": true, "seed": 3, "sampler": ""}]}"""
FOLLOWING = [[32, 30], [1, 21], [0, 12], [20, 11], [31, 2]]


@pipeline_def(batch_size=2, num_threads=1, seed=3)
def rows(files):
    return fn.readers.parquet(files=files, random_shuffle=True)["x"]


def test_it_resumes_once_the_files_are_named(tmp_path):
    for n, name in enumerate(NAMES):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"x": range(10 * n, 10 * n + 3)}), tmp_path / name)
    with pytest.raises(StateError, match="12 samples then, 9 now"):
        Loader(rows(tmp_path)).load_state_dict(json.loads(STORED))
    loader = Loader(rows(sorted(map(str, tmp_path.rglob("*.parquet")))))
    loader.load_state_dict(json.loads(STORED))
    assert [batch.tolist() for batch in loader] == FOLLOWING
