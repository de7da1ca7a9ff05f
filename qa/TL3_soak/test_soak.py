"""Over a million samples with injected faults. `-s` shows the figures."""

import itertools
import time
from contextlib import closing

import pytest

from pipeflow.runtime import counters
from qa.support.soak import Files, Remote, Soak, Usage, Workers

SAMPLES = {Files: 220_000, Remote: 40_000, Workers: 80_000}  # for each policy
READINGS, WARM_UP = 16, 4  # in the first few, the pools and the list of failures are still filling


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_every_sample_is_accounted_for_and_nothing_grows(tmp_path, monkeypatch, kind, on_error):
    monkeypatch.setattr(counters, "_RECENT_SPANS", 500)  # so that this ring, too, is full after the warm-up
    usage, ways, start = [], itertools.cycle([None, "resumed", None, "abandoned"]), time.monotonic()
    with closing(Soak(kind, tmp_path, on_error)) as soak:
        for reading in range(1, READINGS + 1):
            while soak.totals["delivered"] < SAMPLES[kind] * reading / READINGS:
                soak.epoch(next(ways))
            usage.append(Usage.now())
    usage = usage[WARM_UP:]
    # A leak raises the floor. Peaks are only batches and requests in flight.
    third = len(usage) // 3
    early, late = (Usage(*map(min, zip(*part, strict=True))) for part in (usage[:third], usage[-third:]))
    print(
        f"\n{kind.__name__}, {on_error}, {time.monotonic() - start:.0f} s: {dict(soak.totals | soak.source.injected)}"
    )
    print(*(f"{name} {a:.0f} -> {b:.0f}" for name, a, b in zip(Usage._fields, early, late, strict=True)), sep=", ")
    assert soak.source.injected and soak.totals["loops resumed"] and soak.totals["loops abandoned"]
    assert late.resident_mb - early.resident_mb < 5
    assert late.objects - early.objects < 3000
    assert late.threads <= early.threads
    assert late.descriptors - early.descriptors <= (8 if kind is Remote else 0)  # connections come and go
