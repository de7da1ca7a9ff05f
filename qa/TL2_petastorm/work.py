"""What both sides of the benchmark share. It must import in either environment."""

import time

BATCH_SIZE = 32
SLICE_SECONDS = 0.1


def standardise(row):
    """The per-row transform."""
    vector = row["vector"]
    return {"label": row["label"], "vector": (vector - vector.mean()) / vector.std()}


def rows_in_a_slice(batches):
    rows, end = 0, time.perf_counter() + SLICE_SECONDS
    while time.perf_counter() < end:
        rows += next(batches)["label"].shape[0]
    return rows
