"""A few epochs of what qa/TL3_soak runs hundreds of."""

from contextlib import closing

import pytest

from qa.support.soak import RAISING, Files, Remote, Soak, Workers


@pytest.mark.parametrize(("kind", "on_error"), [(Files, "replace"), (Remote, "skip"), (Workers, "raise")])
def test_every_sample_is_delivered_or_reported_once(tmp_path, kind, on_error):
    with closing(Soak(kind, tmp_path, on_error)) as soak:
        for leave in ("resumed", "abandoned", None):
            soak.epoch(leave)
    assert soak.source.injected and soak.totals["reported"] >= 2 * len(RAISING)
