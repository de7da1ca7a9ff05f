"""A long run of the decoders' fuzzer. PIPEFLOW_FUZZ_SEED gives other inputs, and `-s` shows what became of them."""

import os

import pytest

from qa.support.fuzz import fuzz

COUNTS = {"jpegs": 30_000, "pngs": 40_000, "other_images": 10_000, "exifs": 20_000, "npys": 50_000, "raws": 20_000}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("target", COUNTS)
def test_damaged_files(target):
    fates = fuzz(int(os.environ.get("PIPEFLOW_FUZZ_SEED", 1000)), **{target: COUNTS[target]})[target]
    print(target, fates)
    assert sum(fates.values()) - fates.get("fenced", 0) == COUNTS[target]
