"""What the sampler promises must hold for every registered reader, each driven by its first docstring example."""

import ast
import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import pipeflow
from pipeflow import ErrorBudgetExceeded, Loader, Pipeline, SampleError, SampleWarning, fn, types
from pipeflow.graph.registry import entries
from pipeflow.graph.trace import emit
from qa.support.conformance import FILES, Given, example_data, make_folder
from qa.support.stored import cache  # noqa: F401

COUNT = len(FILES)
READERS = [n for n, e in entries.items() if "readers." in n and e.function.__module__.startswith("pipeflow")]
pytestmark = pytest.mark.parametrize("name", READERS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = shutil.copytree(example_data(), tmp_path_factory.mktemp("readers") / "data")
    make_folder(folder / "class_folders")
    return folder


def reads_files(name):
    return "{data}" in entries[name].examples[0] or "=root" in entries[name].examples[0]


def load(name, data, batch_size=2, on_error="raise", also=lambda outputs: (), **options):
    call = ast.parse(entries[name].examples[0], mode="eval").body
    options = {"random_shuffle": False} | options
    call.keywords = [word for word in call.keywords if word.arg not in options] + [ast.keyword(None, ast.Name("added"))]
    names = {"fn": fn, "types": types, "np": np, "pipeflow": pipeflow, "added": options, "device": "cpu"}
    with Pipeline(batch_size, 2, seed=5, on_error=on_error) as pipe:
        outputs = eval(ast.unparse(call), names | {"data": data, "root": data / "class_folders"})
        outputs = list(outputs.values()) if isinstance(outputs, dict) else outputs
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        pipe.set_outputs(*outputs, *also(outputs))
    return Loader(pipe), pipe


def rows(loader, batch):
    """The index, the source and the contents of each valid sample of the batch just taken."""
    samples = zip(*(batch if isinstance(batch, tuple) else [batch]), strict=True)
    contents = [[(np.shape(output), np.asarray(output).tobytes()) for output in sample] for sample in samples]
    return list(zip(map(int, loader.info.indices), loader.info.sources, contents, strict=True))[: loader.info.valid]


def epoch(loader):
    return [row for batch in loader for row in rows(loader, batch)]


@pytest.fixture
def in_order(name, data):
    with load(name, data)[0] as loader:
        return epoch(loader)


def test_every_sample_has_its_own_name_that_leads_to_its_file(name, data, in_order):
    indices, sources, _ = zip(*in_order, strict=True)
    assert indices == tuple(range(COUNT)) and len(set(sources)) == COUNT
    assert not reads_files(name) or all(any(str(path) in source for path in data.iterdir()) for source in sources)


def test_a_shuffle_is_a_new_permutation_of_the_whole_data_set(name, data, in_order):
    with load(name, data, batch_size=COUNT, random_shuffle=True)[0] as loader:
        epochs = [epoch(loader) for _ in range(4)]
    assert all(sorted(samples) == in_order for samples in epochs)
    orders = [[index for index, _, _ in samples] for samples in epochs]
    assert len(set(map(tuple, orders))) == 4
    # The very order that the file reader gives, which is tested for uniformity.
    with load("readers.file", data, batch_size=COUNT, random_shuffle=True)[0] as files:
        assert orders == [[index for index, _, _ in epoch(files)] for _ in range(4)]


def test_ranks_share_the_samples_exactly(name, data, in_order):
    shares, steps = [], set()
    for rank in range(3):
        with load(name, data, random_shuffle=True, shard_id=rank, num_shards=3)[0] as loader:
            shares.append(epoch(loader))
            steps.add(len(loader))
    assert sorted(row for share in shares for row in share) == in_order
    assert len(steps) == 1 and sorted(map(len, shares)) == [2, 2, 3]


def test_resuming_on_another_number_of_ranks_and_in_another_folder(name, data, in_order, tmp_path):
    seen = []
    for rank in range(3):
        with load(name, data, batch_size=1, random_shuffle=True, shard_id=rank, num_shards=3)[0] as loader:
            batches = iter(loader)
            seen += rows(loader, next(batches))
            state = json.dumps(loader.state_dict())
    moved = shutil.copytree(data, tmp_path / "moved")
    for rank in range(2):
        with load(name, moved, random_shuffle=True, shard_id=rank, num_shards=2)[0] as loader:
            loader.load_state_dict(json.loads(state))
            seen += epoch(loader)
    assert sorted((index, contents) for index, _, contents in seen) == [(i, contents) for i, _, contents in in_order]


class Spoiler(Given):
    def run_cpu(self, ctx, *inputs):
        ctx.require(ctx.samples.picks != 3, lambda row: "spoilt")
        return super().run_cpu(ctx)


def test_a_later_failure_names_the_source_and_follows_on_error(name, data, in_order):
    def spoil(outputs):
        return [emit(Spoiler("", lambda n: np.zeros(1)), outputs[0])]

    with load(name, data, also=spoil)[0] as loader, pytest.raises(SampleError, match="spoilt") as caught:
        epoch(loader)
    assert caught.value.source == in_order[3][1]
    others = in_order[:3] + in_order[4:]
    with load(name, data, on_error="skip", also=spoil)[0] as loader, pytest.warns(SampleWarning):
        assert [(index, source, contents[:-1]) for index, source, contents in epoch(loader)] == others
    with load(name, data, on_error="replace", also=spoil)[0] as loader, pytest.warns(SampleWarning):
        delivered = [(index, source, contents[:-1]) for index, source, contents in epoch(loader)]
    assert len(delivered) == COUNT and all(row in others for row in delivered)


def test_a_file_that_vanishes_costs_only_its_own_samples(name, data, in_order, tmp_path):
    """A reader may still have the file open or in memory. Otherwise those samples fail, by name."""
    if not reads_files(name):
        pytest.skip("its example reads no file")
    copy = shutil.copytree(data, tmp_path / "copy")
    expected = [(index, source.replace(str(data), str(copy)), contents) for index, source, contents in in_order]
    loader, pipe = load(name, copy, batch_size=COUNT, on_error="skip")
    pipe.build()
    victim = max((path for path in copy.rglob("*") if str(path) in expected[-1][1]), key=lambda path: len(str(path)))
    (shutil.rmtree if victim.is_dir() else Path.unlink)(victim)
    delivered = []
    with loader, warnings.catch_warnings(action="ignore", category=SampleWarning), suppress(ErrorBudgetExceeded):
        delivered = epoch(loader)
    failed = {error.index: error.source for error in pipe.failures}
    assert delivered == [row for row in expected if row[0] not in failed]
    assert all(source == expected[index][1] and str(victim.parent) in source for index, source in failed.items())
