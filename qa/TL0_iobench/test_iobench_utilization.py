"""The figures against their definitions, on a clock that only sleeps and scripted delays move."""

import pytest

from pipeflow import Loader
from pipeflow_plugins.iobench import training
from pipeflow_plugins.iobench.ranks import Ranks
from pipeflow_plugins.iobench.reading import Split
from pipeflow_plugins.iobench.report import summarise
from pipeflow_plugins.iobench.settings import Workload
from pipeflow_plugins.iobench.timeline import Timeline
from qa.support.iobench import files_of, generated


class Clock:
    time = 0.0

    def sleep(self, seconds):
        self.time += seconds


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Each rank's batches take the given seconds to arrive. Steps take 2 s, and checkpoints 100 s."""
    folder = generated(tmp_path / "data", format="npy", files=4, valid_files=3, sample_bytes=10_000)
    train, valid, clock, waits = Split.find(folder, "train"), Split.find(folder, "valid"), Clock(), []
    monkeypatch.setattr(Loader, "convert", lambda self, tensor: clock.sleep(waits.pop(0)) or tensor.__array__())
    monkeypatch.setattr(training.os, "fsync", lambda file: clock.sleep(100))

    def run(*ranks, **given):
        workload, records = Workload.of({"batch_size": 1, "compute_time": 2} | given), []
        for waits[:] in ranks:
            timeline = Timeline(now=lambda: clock.time, sleep=clock.sleep)
            records.append(training.Training(workload, train, valid, Ranks(), timeline).run())
            assert not waits
        return summarise(workload, train, 0, records, [])

    return run


def test_the_first_step_counts_for_rates_but_not_for_utilization(measure):
    found = measure([50, 1, 0, 3])
    assert found["accelerator_utilization"] == pytest.approx(6 / (6 + 4))
    assert found["samples_per_second"] == pytest.approx(4 / 62)
    assert found["megabytes_per_second"] == pytest.approx(0.04 / 62)


def test_epochs_and_ranks_are_averaged(measure):
    found = measure([9, 0, 0, 0, 9, 2, 2, 2], [9, 6, 6, 6, 0, 0, 0, 0], epochs=2)
    assert [epoch["accelerator_utilization"] for epoch in found["epochs"]] == [(1 + 0.25) / 2, (0.5 + 1) / 2]
    assert found["accelerator_utilization"] == (1 + 0.5 + 0.25 + 1) / 4
    assert found["samples_per_second"] == pytest.approx(16 / 43)


def test_a_checkpoint_starts_a_new_stretch_and_is_left_out(measure, tmp_path):
    found = measure([9, 0, 9, 6], checkpoint_dir=tmp_path / "saved", checkpoint_every_steps=2, checkpoint_bytes=10**6)
    assert (found["accelerator_utilization"], found["seconds"]) == ((1 + 0.25) / 2, 32)
    assert found["checkpoints"]["megabytes_per_second"] == pytest.approx(0.01)
    assert len(files_of(tmp_path / "saved")) == 2


def test_a_stretch_of_one_step_has_no_utilization(measure, tmp_path):
    found = measure([9, 2, 2, 9], checkpoint_dir=tmp_path / "saved", checkpoint_every_steps=3, checkpoint_bytes=1)
    assert (found["accelerator_utilization"], found["warnings"]) == (0.5, [])
    found = measure([9], batch_size=4)
    assert found["accelerator_utilization"] == 0
    assert "utilization is unknown" in found["warnings"][0]


def test_evaluation_is_measured_apart(measure):
    found = measure([0, 0, 0, 0, 9, 3, 3], eval_time=1)
    assert (found["accelerator_utilization"], found["evaluation"]["accelerator_utilization"]) == (1, 0.25)


def test_no_compute_is_no_utilization(measure):
    assert measure([1, 1, 1, 1], compute_time=0)["accelerator_utilization"] == 0
