"""Accelerate and `Trainer` on two real ranks, on loopback."""

import json

import pytest

from qa.support.files import run_python
from qa.TL1_frameworks.test_frameworks import run_checks
from qa.TL1_frameworks.test_torchrun import HERE, torchrun

kinds = pytest.mark.parametrize("kind", ["DataLoader", "sampler", "Loader"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    assert "has no num_shards" not in torchrun(2, HERE / "accelerate_job.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_the_data_loader():
    run_checks("dataloader")


def test_accelerate_may_be_imported_afterwards():
    run_python(
        "import sys; from pipeflow.plugin.pytorch import DataLoader; assert 'accelerate' not in sys.modules\n"
        "from accelerate import Accelerator, skip_first_batches\n"
        "loader = Accelerator(cpu=True).prepare(DataLoader(range(5), 2))\n"
        "assert [batch.tolist() for batch in skip_first_batches(loader, 1)] == [[2, 3], [4]] and loader.epoch == 1"
    )


@pytest.mark.slow
@kinds
def test_prepare_shards(ranks, kind):
    reports = [rank[kind] for rank in ranks]
    for epoch in range(2):
        seen = [n for report in reports for batch in report["epochs"][epoch] for n in batch]
        assert set(seen) == set(range(21)) and len(seen) == (21 if kind == "Loader" else 24)
    for rank, report in zip(ranks, reports, strict=True):
        assert report["epochs"][0] != report["epochs"][1] and report["length"] == len(report["epochs"][0]) == 3
        assert report["gathered"] == list(range(21)) and report["ends"] == [False, False, True]
        assert rank["ours"] == rank["torch"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["budget", "prepared budget"])
def test_pipeflows_samplers_are_sharded_once(ranks, kind):
    first, second = (rank[kind] for rank in ranks)
    assert len(first) == len(second) and {n for batch in first + second for n in batch} == set(range(21))
    assert not {n for batch in first[:-1] for n in batch} & {n for batch in second[:-1] for n in batch}


@pytest.mark.slow
@kinds
def test_skipping_loads_nothing(ranks, kind):
    for report in (rank[kind] for rank in ranks):
        assert report["rest"] == report["epochs"][1][2:]
        assert kind == "Loader" or [report["loaded"]] == report["rest"]


@pytest.mark.slow
@kinds
def test_a_trainer_resumes_in_mid_epoch_and_predicts_in_order(ranks, kind):
    for whole, resumed in ((rank[kind]["whole"], rank[kind]["resumed"]) for rank in ranks):
        assert len(whole["seen"]) == 9 and resumed["seen"] == whole["seen"][4:]
        assert resumed["bias"] == whole["bias"] and whole["predicted"] == list(range(21))
