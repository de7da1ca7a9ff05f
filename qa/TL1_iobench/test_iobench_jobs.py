"""`pipeflow iobench` over all frameworks, and on two MPI ranks."""

import json

from qa.support.iobench import arguments, files_of, generated, mpirun, run_matrix, samples_under


def on_two_ranks(*positional, **flags):
    return mpirun("-m", "pipeflow", *arguments(*positional, **flags), timeout=200)


def test_each_format_with_each_framework():
    """TL3 has the whole matrix."""
    rows = ("none and ragged and threads0", "pytorch and ragged and threads1", "tensorflow and dense and threads2")
    assert "22 passed" in run_matrix("-k", " or ".join([*rows, "resnet50"]))


def test_two_ranks_share_the_work(tmp_path):
    contents = {"format": "npz", "files": 13, "valid_files": 3, "sample_bytes": 4096, "size_deviation": 1000}
    job = on_two_ranks("generate", folder := tmp_path / "two", **contents)
    assert (job.returncode, job.stdout.count("wrote")) == (0, 1), job.stderr
    alone = generated(tmp_path / "one", **contents)
    assert [s.tobytes() for s in samples_under(folder)] == [s.tobytes() for s in samples_under(alone)]

    flags = {"batch_size": 2, "compute_time": 0.01, "epochs": 2, "eval_batch_size": 1, "read_threads": 0}
    outputs = {"checkpoint_dir": tmp_path / "saved", "checkpoint_bytes": 99, "trace": tmp_path / "trace", "json": True}
    job = on_two_ranks("run", folder, no_shuffle=True, **flags, **outputs)
    assert (job.returncode, job.stderr.count("page cache")) == (0, 1), job.stderr
    found = json.loads(job.stdout)
    assert (found["ranks"], found["steps"], found["samples"]) == (2, 6, 24)
    assert found["bytes"] == 2 * sum(sample.size for sample in samples_under(folder / "train")[:12])
    assert found["evaluation"]["bytes"] == 2 * sum(sample.size for sample in samples_under(folder / "valid"))
    assert 0 < found["accelerator_utilization"] <= 1
    assert [path.name for path in files_of(tmp_path / "saved")] == ["model-1-3.bin", "model-2-3.bin"]

    events = json.loads(outputs["trace"].read_text())["traceEvents"]
    for rank in (0, 1):
        own = [event for event in events if event["pid"] == rank]
        reads = [event["args"] for event in own if event["name"] == "read" and event["args"]["split"] == "train"]
        expected = [f"{path}[0]" for path in files_of(folder / "train")[rank:12:2]]
        assert [name for read in reads for name in read["samples"]] == expected * 2
        assert sum(event["name"] == "barrier" for event in own) == 6


def test_one_ranks_failure_ends_the_job(tmp_path):
    generated(tmp_path, format="npy", files=8, sample_bytes=100)
    (tmp_path / "train/img_5_of_8.npy").write_bytes(b"damaged")
    (errors := tmp_path / "errors").touch()  # after an abort, mpirun may drop what it has yet to pass on
    redirect = f"os.dup2(os.open('{errors}', os.O_WRONLY | os.O_APPEND), 2)"
    code = f"import os, runpy; {redirect}; runpy.run_module('pipeflow', run_name='__main__')"
    flags = arguments("run", tmp_path, batch_size=1, compute_time=0, json=True)
    job = mpirun("-c", code, *flags, timeout=200)
    assert job.returncode != 0
    assert "img_5_of_8.npy" in errors.read_text()
    assert "TIMED OUT" not in job.stdout
