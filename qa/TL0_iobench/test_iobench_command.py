"""`pipeflow iobench`, as it is typed."""

import gzip
import json
import re
import shlex
import sys

import fsspec
import h5py
import numpy as np
import pytest

from pipeflow.cli import main
from pipeflow_plugins.iobench import generating
from pipeflow_plugins.iobench import report as reporting
from pipeflow_plugins.iobench.settings import FORMATS, IMAGES, Contents, Workload
from qa.support import ROOT
from qa.support.iobench import arguments, files_of, generated, iobench, records_in, report, samples_in, samples_under

QUICK = {"batch_size": 2, "compute_time": 0}


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    """12 training and 5 validation samples of 100 bytes."""
    return generated(tmp_path_factory.mktemp("arrays"), format="npy", files=12, valid_files=5, sample_bytes=100)


@pytest.fixture
def refusal(capsys):
    def refused(*positional, **flags):
        assert main(arguments(*positional, **flags)) == 1
        output, error = capsys.readouterr()
        assert not output
        return error.splitlines()[-1]

    return refused


def test_the_layout_is_dlios(tmp_path):
    generated("set", storage_root=tmp_path, format="npz", files=10, sample_bytes=30, samples_per_file=3, subfolders=4)
    names = {path.relative_to(tmp_path / "set").as_posix() for path in files_of(tmp_path)}
    assert names == {f"train/{n % 4}/img_{n:02}_of_10.npz" for n in range(10)} | {"valid/0/img_0_of_1.npz"}
    with np.load(tmp_path / "set/train/1/img_05_of_10.npz") as stored:
        assert (stored["x"].shape, stored["x"].dtype, stored["y"].tolist()) == ((5, 5, 3), np.uint8, [0, 0, 0])
    assert report("set", storage_root=tmp_path, **QUICK)["samples"] == 30


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "tfrecord"])
def test_a_run_reads_what_was_generated(tmp_path, format):
    per_file = 1 if format in IMAGES else 3
    generated(tmp_path, format=format, files=6, sample_bytes=400, size_deviation=200, samples_per_file=per_file)
    samples = samples_under(tmp_path / "train")
    assert len({sample.tobytes() for sample in samples}) == 6 * per_file
    assert len({sample.size for sample in samples}) > 1
    found = report(tmp_path, epochs=2, **QUICK)
    assert (found["samples"], found["bytes"]) == (2 * len(samples), 2 * sum(sample.size for sample in samples))
    stored = sum(path.stat().st_size for path in files_of(tmp_path / "train"))
    assert found["dataset"] == {"format": format, "files": 6, "stored_bytes": stored}


def test_tfrecords_come_with_indexes_and_do_not_need_them(tmp_path):
    generated(tmp_path, format="tfrecord", files=2, sample_bytes=40_000, samples_per_file=3)
    for index in files_of(tmp_path / "index"):
        records = records_in(tmp_path / index.parent.name / index.stem)
        assert index.read_text().splitlines() == [f"{offset} {len(record) + 16}" for offset, record in records]
    assert report(tmp_path, **QUICK)["bytes"] == 240_000
    (tmp_path / "index/train/img_1_of_2.tfrecord.idx").unlink()
    assert report(tmp_path, **QUICK)["bytes"] == 240_000


def test_sides_deviate_as_dlios_do(tmp_path):
    generated(tmp_path, format="npy", files=300, valid_files=0, sample_bytes=2500, size_deviation=500)
    sides = np.array([sample.shape for sample in samples_under(tmp_path)])
    assert sides.mean() == pytest.approx(49.5, abs=0.7)  # they are rounded down
    assert sides.std() == pytest.approx(500 / (2 * 50), rel=0.1)


def test_other_forms_that_dlio_writes(tmp_path):
    samples = np.arange(96, dtype=np.uint8).reshape(4, 4, 6)
    for form in ("hdf5", "npz", "csv", "gz"):
        (tmp_path / form / "train").mkdir(parents=True)
    with h5py.File(tmp_path / "hdf5/train/a.hdf5", "w") as file:
        for name in ("records_0", "records_1"):
            file.create_dataset(name, data=samples[:, :2], chunks=(1, 2, 2), compression="gzip")
        file["labels"] = [0] * 4
    np.savez_compressed(tmp_path / "npz/train/a.npz", x=samples.T, y=[0] * 4)
    np.savetxt(bare := tmp_path / "csv/train/a.csv", samples[::-1].reshape(4, -1), "%d", ",")
    (tmp_path / "gz/train/a.csv.gz").write_bytes(gzip.compress(bare.read_bytes()))
    for folder in tmp_path.iterdir():
        found = report(folder, **QUICK)
        assert (found["samples"], found["bytes"]) == (4, 96)
        assert any("unpacked once" in warning for warning in found["warnings"]) == (folder.name == "gz")


def test_a_url_is_read_but_not_written(arrays, refusal):
    fsspec.filesystem("memory").put(str(arrays), "/iobench", recursive=True)
    found = report("memory://iobench", **QUICK)
    assert (found["bytes"], found["warnings"]) == (1200, [])
    assert "only local" in refusal("generate", "memory://other", format="npy", files=1, sample_bytes=1)


def test_generating_leaves_other_files_alone(tmp_path, refusal):
    (tmp_path / "notes.txt").write_text("mine")
    generated(tmp_path, format="npy", files=2, sample_bytes=100)
    before = {path: path.read_bytes() for path in files_of(tmp_path)}
    for format in ("npy", "png"):
        assert "already holds data" in refusal("generate", tmp_path, format=format, files=2, sample_bytes=9, seed=1)
    assert {path: path.read_bytes() for path in files_of(tmp_path)} == before
    assert before[tmp_path / "notes.txt"] == b"mine"


def test_a_failed_write_leaves_only_whole_files(tmp_path, refusal, monkeypatch):
    def write(file, samples):
        np.save(file, samples)
        if "img_1" in file.name:
            raise OSError("No space left on device")

    monkeypatch.setitem(generating._WRITERS, "npy", write)
    assert "No space left" in refusal("generate", tmp_path, format="npy", files=3, sample_bytes=4)
    assert [len(samples_in(path)) for path in files_of(tmp_path)] == [2]
    assert "say that there are 3 training files, but there are 1" in report(tmp_path, **QUICK)["warnings"][-2]


@pytest.mark.parametrize(("memory", "warned"), [(2736, True), (2735, False)])
def test_the_page_cache_warning(arrays, monkeypatch, capsys, memory, warned):
    monkeypatch.setattr(reporting, "host", lambda: ("here", memory))  # the files are 12 times 128 + 100 bytes
    assert len(report(arrays, **QUICK)["warnings"]) == warned
    assert ("fits in the page cache" in capsys.readouterr().err) == warned


def test_evaluation_takes_every_sample(arrays):
    assert report(arrays, **QUICK)["evaluation"] is None
    found = report(arrays, epochs=5, eval_every=2, eval_batch_size=3, **QUICK)["evaluation"]
    assert (found["steps"], found["samples"], found["bytes"]) == (4, 10, 1000)
    assert re.search(r"^evaluation +3 ", iobench("run", arrays, eval_time=0, **QUICK), re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "moments"),
    [
        ({}, "1-6 2-6 3-6 4-6"),
        ({"checkpoint_every_epochs": 2}, "2-6 4-6"),
        ({"checkpoint_every_epochs": 2, "checkpoint_first_epoch": 1}, "1-6 3-6"),
        ({"checkpoint_every_steps": 10}, "2-4 4-2"),
    ],
)
def test_checkpoints(arrays, tmp_path, flags, moments):
    found = report(arrays, epochs=4, checkpoint_dir=tmp_path, checkpoint_bytes=1001, **flags, **QUICK)["checkpoints"]
    written = files_of(tmp_path)
    assert [(path.name, path.stat().st_size) for path in written] == [(f"model-{m}.bin", 1001) for m in moments.split()]
    assert (found["files"], found["bytes"]) == (list(map(str, written)), 1001 * len(written))


def test_a_second_run_keeps_the_firsts_checkpoints(arrays, tmp_path):
    for size in (17_000_000, 5):
        report(arrays, checkpoint_dir=tmp_path, checkpoint_bytes=size, **QUICK)
    assert sorted(path.stat().st_size for path in files_of(tmp_path)) == [5, 17_000_000]


def traced(folder, path, **flags):
    report(folder, trace=path, **QUICK | flags)
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    return {name: [event for event in events if event["name"] == name] for name in ("read", "wait", "compute")}


def test_without_threads_each_read_lies_within_its_step(arrays, tmp_path):
    events = traced(arrays, tmp_path / "trace.json", read_threads=0, compute_time=0.01, no_shuffle=True)
    assert len(events["compute"]) == 6
    for read, wait in zip(events["read"], events["wait"], strict=True):
        assert wait["ts"] <= read["ts"] <= read["ts"] + read["dur"] <= wait["ts"] + wait["dur"]
        assert read["args"]["bytes"] == 200
    names = [name for read in events["read"] for name in read["args"]["samples"]]
    assert names == [f"{path}[0]" for path in files_of(arrays / "train")]


def test_each_epoch_has_a_new_order(arrays, tmp_path):
    reads = traced(arrays, tmp_path / "trace.json", read_threads=0, epochs=2, batch_size=12)["read"]
    first, second = (read["args"]["samples"] for read in reads)
    assert first != second
    assert sorted(first) == sorted(second)


def test_presets_and_overrides(tmp_path):
    unet, resnet = Workload.of({}, "unet3d", "a100"), Workload.of({"epochs": 1}, "resnet50")
    assert (unet.batch_size, unet.compute_time, unet.read_threads, unet.framework) == (7, 0.636, 4, "pytorch")
    assert (resnet.batch_size, resnet.compute_time, resnet.epochs, resnet.shuffle) == (400, 0.224, 1, False)
    assert Contents.of({}, "unet3d").size_deviation == 68_341_808
    assert Contents.of({"sample_bytes": 4096}, "unet3d").size_deviation == 1909
    generated(tmp_path, preset="unet3d", files=14, sample_bytes=4096)
    flags = {"compute_time": 0, "framework": "none", "checkpoint_dir": tmp_path / "saved", "checkpoint_bytes": 1}
    assert report(tmp_path, preset="unet3d", **flags)["steps"] == 10
    assert [path.name for path in files_of(tmp_path / "saved")] == ["model-5-2.bin"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"batch_size": 13}, "there are 12 samples, but a step takes 13"),
        ({"batch_size": 0}, "--batch-size must be a number of at least 1, not 0"),
        ({"compute_time": "nan"}, "--compute-time must be a number"),
        ({"read_threads": -1}, "--read-threads must be a number of at least 0"),
        ({"checkpoint_every_steps": 2}, "needs --checkpoint-dir"),
        ({"checkpoint_dir": "x", "checkpoint_every_steps": 2, "checkpoint_every_epochs": 1}, "not both"),
        ({"accelerator": "a100"}, "give a --preset"),
        ({"storage_root": "root"}, "DIR must be relative"),
        ({"trace": "absent/trace.json"}, "No such file"),
    ],
)
def test_bad_flags(arrays, refusal, flags, message):
    assert message in refusal("run", arrays, **QUICK | flags)


def test_bad_data_sets(tmp_path, refusal):
    assert "give --files and --sample-bytes, or a --preset" in refusal("generate", tmp_path, format="npy")
    assert "holds one sample" in refusal("generate", tmp_path, preset="resnet50", format="png")
    assert "GB free" in refusal("generate", tmp_path, format="npy", files=10**6, sample_bytes=10**12)
    assert "train has no png, jpeg" in refusal("run", tmp_path, **QUICK)
    generated(tmp_path, format="npy", files=4, valid_files=0, sample_bytes=100)
    assert "valid has no png, jpeg" in refusal("run", tmp_path, eval_every=1, **QUICK)
    (tmp_path / "train/img_2_of_4.npy").write_bytes(b"damaged")
    assert "img_2_of_4.npy" in refusal("run", tmp_path, **QUICK)
    (tmp_path / "train/other.png").touch()
    assert "several formats" in refusal("run", tmp_path, **QUICK)


def test_ranks_without_mpi4py(arrays, refusal, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    assert re.search("started 2 ranks.*pip install mpi4py", refusal("run", arrays, **QUICK))


def test_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")  # or the help may break a line within a flag
    page = (ROOT / "docs" / "iobench.md").read_text()
    for command in re.findall(r"^    pipeflow (.*)", page.split("\n## ")[0], re.MULTILINE):
        assert main(shlex.split(command)) == 0
    assert "accelerator utilization" in capsys.readouterr().out
    for action in ("generate", "run"):
        with pytest.raises(SystemExit):
            main(["iobench", action, "--help"])
    flags = re.compile(r"--[a-z][a-z-]+")
    documented = set(flags.findall(page.split("\n## Inside DLIO")[0]))
    assert {"--format", "--preset"} <= documented <= set(flags.findall(capsys.readouterr().out))
