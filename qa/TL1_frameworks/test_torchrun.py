"""Real ranks under torchrun, on loopback."""

import json
import re
import socket
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from pipeflow.cli.demo import generate
from qa.support import ROOT
from qa.support.files import jpeg, write_tree
from qa.support.handover import WEIGHTS, point
from qa.TL1_frameworks.isolation import can_isolate, start_module

pytest.importorskip("torch")

HERE = Path(__file__).parent


def torchrun(ranks, script, *arguments, succeeds=True):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command = ["torch.distributed.run", f"--nproc-per-node={ranks}", *addresses, script, *arguments]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    process = start_module(*command, isolated=can_isolate(), **variables)
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.terminate()  # torchrun then ends its ranks
    assert (process.returncode == 0) == succeeds, errors
    return output + errors


def test_exact_epochs_through_a_bad_file_a_kill_and_a_resume_on_more_ranks(tmp_path):
    # 25 samples leave 2 ranks a tail of one sample, and 3 ranks too.
    write_tree(tmp_path / "data", {f"a/{n:02}.jpg": b"<html>" if n == 7 else jpeg(n, (8, 8)) for n in range(25)})
    first = torchrun(2, HERE / "ddp_job.py", tmp_path, 6, succeeds=False)
    assert "SIGKILL" in first and re.search(r"skipped .*07\.jpg", first)
    torchrun(3, HERE / "ddp_job.py", tmp_path)

    steps, epochs = defaultdict(list), defaultdict(list)
    for log in tmp_path.glob("rank*.jsonl"):
        for record in map(json.loads, log.read_text().splitlines()):
            steps[record["step"]].append(record["bias"])
            epochs[record["epoch"]] += record["indices"]
    assert [sorted(seen) for seen in epochs.values()] == [[*range(7), *range(8, 25)]] * 3
    # Epoch 0 and half of epoch 1 on two ranks; the other 9 samples in one step of three ranks; then epoch 2.
    assert [len(steps[step]) for step in sorted(steps)] == [2] * (4 + 2) + [3] * (1 + 3)
    assert all(len(set(biases)) == 1 for biases in steps.values())
    assert len({biases[0] for biases in steps.values()}) == len(steps)


@pytest.mark.slow
def test_lightning_learns_on_two_ranks(tmp_path):
    pytest.importorskip("lightning")
    torchrun(2, HERE / "lightning_job.py", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first["seen"]) == len(second["seen"]) == 25 and first["validated"] + second["validated"] == 5 * 9
    last_epoch = [x for report in (first, second) for batch in report["seen"][-5:] for x in batch]
    assert sorted(last_epoch) == sorted(float(point(label)[0]) for label in range(65))
    assert first["weights"] == second["weights"]
    np.testing.assert_allclose(first["weights"], WEIGHTS, atol=0.05)


@pytest.mark.slow
def test_the_parquet_data_module_learns_on_two_ranks_and_leaves_nothing(tmp_path):
    pytest.importorskip("lightning")
    from qa.TL1_frameworks.parquet_job import write_points

    write_points(tmp_path / "train", 67)  # one row group
    write_points(tmp_path / "val", 5)
    torchrun(2, HERE / "parquet_job.py", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    stream = np.array([first["ids"], second["ids"]]).reshape(2, 5 * 6 * 8).T.ravel()
    assert (np.sort(stream[: 7 * 67].reshape(7, 67)) == np.arange(67)).all()
    assert first["validated"] == second["validated"] == 5 * 2 * 3
    assert first["weights"] == second["weights"] and first["left"] == second["left"] == []
    np.testing.assert_allclose(first["weights"], 2 * np.array(WEIGHTS), atol=0.05)


def test_the_manual(tmp_path, monkeypatch):
    generate(tmp_path / "imagenet" / "train", per_class=6)
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)[0])
    assert sorted(re.findall(r"rank (\d) of 2 has 12 samples", torchrun(2, "train.py"))) == ["0", "1"]
