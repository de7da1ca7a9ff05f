"""A state from when rare whole keys shared a bucket with the common ones."""

import json

import pytest

from pipeflow import Loader, StateError, fn, pipeline_def, samplers

KEYS = [2, 1] + [0] * 16
# Written by the first release after one batch, with the batches that followed. Never edit these.
STORED = """{"version": 1, "epoch": 0, "position": 4, "seed": 3, "length": 18, "step": [4, 1],
    "readers": [{"fingerprint": "af95d5340da84f43d82b4c8f", "shuffle": true, "seed": 3,
    "sampler": "Buckets 7195dcca588b794c"}],
    "stretches": [[0, 4, 1, "partial"]]}"""
FOLLOWING = [[7, 10, 6, 2], [9, 1, 4, 13], [3, 8, 17, 16], [5, 11]]


@pipeline_def(batch_size=4, num_threads=1, seed=3)
def bucketed(keys):
    return fn.readers.dataset(range(len(keys)), sampler=samplers.Buckets(keys), random_shuffle=True)


def test_it_goes_on_in_its_own_buckets_and_can_be_saved_again():
    first, second = Loader(bucketed(KEYS)), Loader(bucketed(KEYS))
    first.load_state_dict(json.loads(STORED))
    batches = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    assert [batch.ravel().tolist() for batch in (*batches, *second)] == FOLLOWING


def test_other_keys_are_still_refused():
    with pytest.raises(StateError, match="different sampler"):
        Loader(bucketed(KEYS[::-1])).load_state_dict(json.loads(STORED))
