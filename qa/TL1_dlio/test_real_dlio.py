"""The real DLIO on two ranks: with our loader on its files, and with its loaders on ours."""

import json
import re
import sys
import zlib
from pathlib import Path

import pytest

from pipeflow_plugins.iobench.settings import FORMATS, IMAGES
from qa.support import ROOT
from qa.support.dlio import GENERATE, PLUGIN, loader_for, provide_tfrecord2idx
from qa.support.iobench import generated, mpirun, report, samples_under


def per_file(format):
    return 1 if format in IMAGES else 3


def workload(folder, format):
    return loader_for(format) | {
        "dataset.data_folder": str(folder),
        "dataset.num_files_train": 8,
        "dataset.num_files_eval": 4,
        "dataset.num_samples_per_file": per_file(format),
        "dataset.record_length": 400,
        "dataset.record_length_stdev": 100,
        "dataset.num_subfolders_train": 0,
        "dataset.num_subfolders_eval": 0,
        "reader.batch_size": 2,
        "reader.batch_size_eval": 1,
        "reader.read_threads": 1,
        "train.epochs": 2,
        "train.computation_time": 0.01,
        "evaluation.eval_time": 0.01,
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has DLIO's files in theirs/FORMAT, and each run's output in a folder of its own."""
    root, runs = tmp_path_factory.mktemp("dlio"), {}
    provide_tfrecord2idx(root)
    for n, format in enumerate(FORMATS):
        theirs = workload(root / "theirs" / format, format)
        if format == "npy":
            theirs |= {"dataset.num_subfolders_train": 2, "dataset.num_subfolders_eval": 2}
        reading = {"reader.read_threads": n % 3, "reader.sample_shuffle": "seed", "workflow.evaluation": True}
        runs |= {f"generate-{format}": theirs | GENERATE, f"plugin-{format}": theirs | PLUGIN | reading}
        sizes = {"sample_bytes": 400, "samples_per_file": per_file(format)}
        ours = generated(root / "ours" / format, format=format, files=8, valid_files=4, **sizes)
        runs[f"own-{format}"] = workload(ours, format) | {"train.epochs": 1}
    runs["twice"] = runs["plugin-png"] | {"dataset.num_samples_per_file": 2, "reader.batch_size_eval": 5}
    runs["same-order"] = runs["plugin-jpeg"] | {"train.seed_change_epoch": False}
    runs["cut-short"] = runs["plugin-png"] | {"train.total_training_steps": 1}
    runs["too-few"] = runs["plugin-npz"] | {"dataset.num_samples_per_file": 4}
    runs["preprocess"] = runs["plugin-npz"] | {"reader.preprocess_time": 0.1}
    (root / "runs.json").write_text(json.dumps(runs))
    job = mpirun("-m", "mpi4py", Path(__file__).with_name("dlio_job.py"), "runs.json", cwd=root)
    assert job.returncode == 0, job.stderr
    return root


def checksums(folder):
    return sorted(zlib.crc32(sample.tobytes()) for sample in samples_under(folder))


def delivered(output):
    return [json.loads((output / f"delivered-{rank}.json").read_text()) for rank in (0, 1)]


def metric(output):
    return json.loads((output / "summary.json").read_text())["metric"]


@pytest.mark.parametrize("format", FORMATS)
def test_the_plugin_delivers_every_sample_once_an_epoch(root, format):
    first, second = delivered(root / f"plugin-{format}")
    for split in ("train", "valid"):
        epochs = [sorted(ours + others) for ours, others in zip(first[split], second[split], strict=True)]
        assert epochs == [checksums(root / "theirs" / format / split)] * 2
    assert first["train"][0] != first["train"][1]
    assert first["module"] == ("tensorflow" if format == "tfrecord" else "torch")
    assert 0 < metric(root / f"plugin-{format}")["train_au_mean_percentage"] <= 100


def test_an_image_is_read_once_for_each_of_its_samples(root):
    first, second = delivered(root / "twice")
    assert sorted(first["train"][0] + second["train"][0]) == sorted(checksums(root / "theirs/png/train") * 2)
    assert [len(epoch) for epoch in first["valid"]] == [4, 4]  # fewer than a batch


def test_the_order_changes_only_if_the_seed_does(root):
    first, second = delivered(root / "same-order")[0]["train"]
    assert first == second == delivered(root / "plugin-jpeg")[0]["train"][0]


def test_an_epoch_that_is_cut_short_is_not_continued(root):
    whole = delivered(root / "plugin-png")[0]["train"]
    assert delivered(root / "cut-short")[0]["train"] == [epoch[:2] for epoch in whole]


def test_what_the_plugin_cannot_do_is_refused(root):
    assert "expects 32 samples, but the files hold 24" in (root / "too-few/error").read_text()
    assert "preprocess_time" in (root / "preprocess/error").read_text()


@pytest.mark.parametrize("format", FORMATS)
def test_dlios_own_loaders_read_our_files(root, format):
    steps = json.loads((root / f"own-{format}/0_output.json").read_text())["1"]["load"]["block1"]
    assert len(steps) == 2 * per_file(format)


@pytest.mark.parametrize("format", FORMATS)
def test_iobench_reads_dlios_files(root, format):
    found, samples = (
        report(root / "theirs" / format, batch_size=2, compute_time=0),
        samples_under(root / "theirs" / format / "train"),
    )
    assert (found["samples"], found["bytes"]) == (len(samples), sum(sample.size for sample in samples))


def test_the_command_on_the_page(tmp_path):
    generated(tmp_path / "data/unet3d", preset="unet3d", files=8, sample_bytes=4096)
    (command,) = re.findall(r"mpirun -np 2 dlio_benchmark (.*?)\n\n", (ROOT / "docs/iobench.md").read_text(), re.DOTALL)
    small = "dataset.num_files_train=8 reader.batch_size=2 train.computation_time=0.01 train.epochs=1 output.folder=out"
    overrides = [*command.replace("\\", "").split(), *(f"++workload.{setting}" for setting in small.split())]
    job = mpirun(Path(sys.executable).with_name("dlio_benchmark"), *overrides, cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    assert "custom data loader class DataLoader" in job.stderr
    assert metric(tmp_path / "out")["train_throughput_mean_samples_per_second"] > 0
