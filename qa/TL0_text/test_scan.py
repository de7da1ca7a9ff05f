import functools
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import pipeflow
from pipeflow import (
    DatasetError,
    ErrorBudgetExceeded,
    GraphError,
    Loader,
    SampleError,
    SampleWarning,
    fn,
    pipeline_def,
    samplers,
    types,
)
from pipeflow.custom import Operator, Ragged, emit
from pipeflow.graph.registry import entries
from pipeflow.scanning import code, parts
from pipeflow.scanning import scan as scanning
from qa.support import ROOT
from qa.support.conformance import data_for, example_data, example_pipeline, make_folder, one_epoch
from qa.support.server import Server
from qa.support.stored import cache  # noqa: F401

COUNT = 150  # three parts
SCALE = 2


@pipeline_def(batch_size=10, num_threads=2)
def of(graph):
    return graph()


def scores(files, **options):
    return fn.decoders.json(fn.readers.file(files=files, **options)[0], "score")


@pytest.fixture
def files(tmp_path):
    for n in range(COUNT):
        (tmp_path / f"{n}.json").write_text(json.dumps({"score": 100 + n, "text": "x" * (n % 4)}))
    return [str(tmp_path / f"{n}.json") for n in range(COUNT)]


@pytest.fixture
def made(monkeypatch):
    """The numbers of the parts that are computed."""
    numbers, make = [], scanning._Run._make
    monkeypatch.setattr(scanning._Run, "_make", lambda self, number: numbers.append(number) or make(self, number))
    scanning._say_once.cache_clear()
    return numbers


def expected(**changed):
    return [changed.get(f"at{n}", 100 + n) for n in range(COUNT)]


def applied(function, **options):
    each = lambda: fn.python_function(fn.readers.dataset([1, 2, 3]), function=function)  # noqa: E731
    return pipeflow.scan(of(each), **options).tolist()


# What it gives


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"random_shuffle": True, "seed": 4},
        {"shard_id": 2, "num_shards": 3, "shuffle_after_epoch": True, "pad_last_batch": True},
        {"sampler": samplers.Indices([5, 5, 1])},
        {"sampler": samplers.Buckets(np.arange(COUNT) % 3), "random_shuffle": True},
    ],
)
def test_it_gives_all_samples_in_index_order_and_order_is_no_part_of_the_cache(files, options, made):
    assert pipeflow.scan(of(lambda: scores(files, **options), batch_size=7)).tolist() == expected()
    assert pipeflow.scan(of(lambda: scores(files), batch_size=1000, num_threads=1)).tolist() == expected()
    assert sorted(made) == [0, 1, 2]


def test_outputs_keep_their_nesting_and_forms(files):
    def graph():
        data, labels = fn.readers.file(files=files)
        meta = fn.decoders.json(data, {"score": types.BFLOAT16, "text": str})
        return {
            "a": (labels, meta["score"]),
            "bytes": meta["text"],
            "text": fn.as_text(meta["text"]),
            "l": fn.ragged(labels),
        }

    for _ in ("made", "loaded"):
        result = pipeflow.scan(of(graph))
        assert result["a"][0].tolist() == [[n] for n in range(COUNT)] and result["a"][0].dtype == np.int32
        assert result["a"][1].astype(int).tolist() == expected() and result["a"][1].dtype.name == "bfloat16"
        assert (
            result["text"] == [s.tobytes().decode() for s in result["bytes"]] == ["x" * (n % 4) for n in range(COUNT)]
        )
        assert isinstance(result["l"], list)


def test_the_result_feeds_samplers_and_a_loader_stays_where_it_is(files):
    with Loader(pipe := of(lambda: scores(files))) as loader:
        next(batches := iter(loader))
        found = pipeflow.scan(pipe)
        assert next(batches).tolist() == expected()[10:20]
    with Loader(of(lambda: scores(files, sampler=samplers.Indices(np.flatnonzero(found > 246))))) as loader:
        assert next(iter(loader)).tolist() == [247, 248, 249]
    with Loader(of(lambda: scores(files, sampler=samplers.Buckets(found, boundaries=[103])))) as loader:
        assert [100, 101, 102] in [batch.tolist() for batch in loader]


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (lambda: fn.external_source(source=[np.zeros((10, 1))]), "fn.readers.dataset"),
        (lambda: fn.external_source(name="fed"), "fn.readers.dataset"),
        (lambda: fn.random.uniform(), "needs a data set"),
    ],
)
def test_what_has_no_index_order_is_refused(graph, complaint):
    with pytest.raises(GraphError, match=complaint):
        pipeflow.scan(of(graph))
    with pytest.raises(TypeError, match="Call the @pipeline_def"):
        pipeflow.scan(of)


# Bad samples


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_samples_keep_their_places_and_are_reported_every_time(files, on_error, made):
    bad = [3, *range(64, 128), 149]  # with whole batches, and a whole part
    for n in bad:
        Path(files[n]).write_text("{") if n % 2 else os.unlink(files[n])

    def graph():
        data, labels = fn.readers.file(files=files)
        meta = fn.decoders.json(data, {"score": float, "text": str})
        return meta["score"], labels[0], fn.as_text(meta["text"])

    for _ in ("made", "loaded"):
        with pytest.warns(SampleWarning) as caught:
            score, label, text = pipeflow.scan(pipe := of(graph, on_error=on_error))
        np.testing.assert_array_equal(score, expected(**{f"at{n}": np.nan for n in bad}))
        assert label.tolist() == [0 if n in bad else n for n in range(COUNT)]
        assert text == ["" if n in bad else "x" * (n % 4) for n in range(COUNT)]
        assert sorted((e.index, e.source) for e in pipe.failures) == [(n, files[n]) for n in bad]
        assert [warning.filename for warning in caught if warning.category is SampleWarning] == [__file__] * len(bad)
    assert sorted(made) == [0, 1, 2]
    with pytest.raises(SampleError, match=r"/3\.json") as raised:
        pipeflow.scan(of(graph))
    assert isinstance(raised.value.__cause__, ValueError)
    with pytest.raises(ErrorBudgetExceeded), pytest.warns(SampleWarning):
        pipeflow.scan(of(graph, on_error=on_error, error_budget=5))


def test_a_scan_without_one_good_sample_raises():
    with pytest.raises(ErrorBudgetExceeded, match="not JSON"), pytest.warns(SampleWarning):
        pipeflow.scan(of(lambda: fn.decoders.json(fn.readers.dataset(["{", "["]), "a"), on_error="skip"))


def test_a_failure_of_the_network_is_not_kept_and_does_not_divide_ranks(files, tmp_path, made):
    down = {"/1.json"}
    with Server(tmp_path, fault=lambda path: 503 if path in down and server.log[-1][0] != "HEAD" else None) as server:
        pipe = lambda **shard: of(  # noqa: E731
            lambda: scores([f"{server.url}/{n}.json" for n in range(3)], retries=0, max_requests=1, **shard),
            on_error="skip",
            prefetch_queue_depth=0,
        )
        with pytest.warns(SampleWarning):
            np.testing.assert_array_equal(pipeflow.scan(pipe()), [100, np.nan, 102])
        with pytest.raises(SampleError, match="Other ranks"):
            pipeflow.scan(pipe(num_shards=2))
        down.clear()
        assert pipeflow.scan(pipe()).tolist() == pipeflow.scan(pipe()).tolist() == [100, 101, 102]
    assert made == [0, 0, 0]


# Never stale


def test_a_file_rewritten_with_its_old_size_and_time(files):
    pipe = of(lambda: scores(files))
    for score in (777, 778, 779):
        before = os.stat(files[70])
        Path(files[70]).write_text(json.dumps({"score": score, "text": "xx"}))
        os.utime(files[70], ns=(before.st_atime_ns, before.st_mtime_ns))
        assert os.stat(files[70]).st_size == before.st_size
        assert pipeflow.scan(pipe).tolist() == expected(at70=score)


def test_a_list_of_files_that_changes_after_the_pipeline_is_built(files, tmp_path):
    (listing := tmp_path / "list.txt").write_text("1.json 0\n2.json 0\n")
    pipe = of(lambda: scores(None, file_list=listing))
    pipe.build()
    assert pipeflow.scan(pipe).tolist() == [101, 102]
    listing.write_text("2.json 0\n1.json 0\n")
    assert pipeflow.scan(pipe).tolist() == [102, 101]


def test_a_file_that_changes_during_the_scan(files, cache, monkeypatch):  # noqa: F811
    make = scanning._Run._make
    monkeypatch.setattr(scanning._Run, "_make", lambda *a: (make(*a), Path(files[0]).write_text('{"score": 1}'))[0])
    with pytest.raises(DatasetError, match="changed while"):
        pipeflow.scan(of(lambda: scores(files)))
    assert not list(cache.glob("scans/*"))


def test_remote_files(files, tmp_path, made, caplog):
    with Server(tmp_path) as server:
        pipe = lambda: of(lambda: scores([f"{server.url}/{n}.json" for n in range(2)]))  # noqa: E731
        assert pipeflow.scan(pipe()).tolist() == pipeflow.scan(same := pipe()).tolist() == [100, 101] and made == [0]
        Path(files[1]).write_text(json.dumps({"score": 555, "text": "x"}))
        assert pipeflow.scan(same).tolist() == [100, 555] and "not kept" not in caplog.text
        server.headers = lambda file: ""
        pipeflow.scan(pipe()), pipeflow.scan(pipe())
    assert len(made) == 4 and caplog.text.count("does not say when") == 1


def test_arguments_constants_and_data_in_memory(made):
    items = [np.array([1, 2]), np.array([3, 4])]
    total = lambda factor, axes: pipeflow.scan(  # noqa: E731
        of(lambda: fn.reductions.sum(fn.readers.dataset(items) * factor, axes=axes))
    ).tolist()
    assert total(2, [0]) == total(2, [0]) == [6, 14] and made == [0]
    assert total(3, [0]) == [9, 21] and total(3, []) == [[3, 6], [9, 12]]
    items[1][0] = 5
    assert total(2, [0]) == [6, 18]


def test_draws_follow_seeds_and_are_the_same_on_all_ranks():
    def draws(seed=None, own=None, **shard):
        graph = lambda: (fn.readers.dataset([1, 2, 3], **shard), fn.random.uniform(seed=own))  # noqa: E731
        return tuple(pipeflow.scan(of(graph, seed=seed))[1].ravel()), graph

    assert draws()[0] == draws()[0] == draws(5, shard_id=0, num_shards=2)[0] == draws(6, shard_id=1, num_shards=2)[0]
    assert len({draws(1)[0], draws(2)[0], draws(1, own=7)[0], draws(1, own=8)[0]}) == 4
    found, graph = draws(1)
    assert found == tuple(np.ravel(one_epoch(of(graph, seed=1))[1]))


def test_the_batch_size_counts_where_samples_see_their_batch():
    graph = lambda: fn.pad(fn.readers.dataset([[1], [1, 2]])).shape()[0]  # noqa: E731
    assert [pipeflow.scan(of(graph, batch_size=size)).tolist() for size in (1, 2)] == [[1, 2], [2, 2]]


def scaled(value):
    return value * SCALE


def test_a_functions_code_closure_defaults_and_globals(made, monkeypatch):
    table, pattern = {"add": [10]}, re.compile("a+")

    def function(value, offset=0):
        length = len(pattern.findall(json.dumps("a"))) * math.floor(np.sum([np.sqrt(1.0)]))
        return sum(scaled(value) for _ in range(length)) + table["add"][0] + offset

    assert applied(function) == applied(function) == [12, 14, 16] and made == [0]
    table["add"][0] = 20
    assert applied(function) == [22, 24, 26]
    function.__defaults__ = (100,)
    assert applied(function) == [122, 124, 126]
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert applied(function) == [123, 126, 129]
    monkeypatch.setattr(scaled, "__code__", (lambda value: value - SCALE).__code__)
    assert applied(function) == [118, 119, 120]


def test_the_users_modules_objects_and_operators(made, tmp_path, monkeypatch):
    (tmp_path / "scan_helpers.py").write_text("OFFSET = 1\ndef add(value):\n    return value + OFFSET\n")
    monkeypatch.syspath_prepend(tmp_path)
    helpers = __import__("scan_helpers")

    @dataclass(frozen=True)
    class Times(Operator):
        factors: list
        more = 0

        def run_cpu(self, ctx, batch):
            return Ragged.dense(helpers.add(batch.as_dense()) * self.factors[0] + self.more)

    times = Times([2])
    scanned = lambda: pipeflow.scan(of(lambda: emit(times, fn.readers.dataset([1, 2])))).tolist()  # noqa: E731
    assert scanned() == scanned() == [4, 6] and made == [0]
    times.factors[0] = 3
    assert scanned() == [6, 9]
    Times.more = 1
    assert scanned() == [7, 10]
    helpers.OFFSET = 2
    assert scanned() == [10, 13]


def imports(path):
    import io

    return int(io.FileIO(path).readall())


def passes_a_module(path, load=lambda module, path: module.loadtxt(path)):
    return int(load(np, path))


@pytest.mark.parametrize(
    "read",
    [
        lambda path: int(open(path).read()),  # noqa: SIM115
        lambda path: int(Path(path).read_text()),
        lambda path: int(np.loadtxt(path)),
        lambda path: int(os.environ["SCANNED_NUMBER"]),
        imports,
        passes_a_module,
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_what_cannot_be_checked_is_not_kept_and_that_is_said_once(read, tmp_path, monkeypatch, made, caplog):
    path = str(tmp_path / "number")
    function = lambda value: value + read(path)  # noqa: E731
    for number in (10, 20):
        Path(path).write_text(str(number))
        monkeypatch.setenv("SCANNED_NUMBER", str(number))
        assert applied(function) == [number + 1, number + 2, number + 3]
    assert caplog.text.count("not kept") == 1 and "python_function" in caplog.text and "version=" in caplog.text


GENERATOR, PLACE = np.random.default_rng(0), Path(".")


@pytest.mark.parametrize(
    "function",
    [
        lambda v: np.random.rand(),
        lambda v: GENERATOR.random(),
        lambda v: time.time(),
        lambda v: PLACE.exists(),
        functools.partial(lambda place, v: place.exists(), PLACE),
        lambda v: hash("salted"),
        lambda v: bool(fn.io.file.read),
    ],
)
def test_chance_time_and_paths_are_not_kept(function, cache):  # noqa: F811
    applied(function)
    assert not list(cache.glob("scans/*"))


def test_files_that_the_graph_names_are_not_kept(files):
    pipe = of(lambda: fn.decoders.json(fn.io.file.read(fn.readers.dataset(files[:1])), "score"))
    assert pipeflow.scan(pipe).tolist() == [100]
    Path(files[0]).write_text('{"score": 1}')
    assert pipeflow.scan(pipe).tolist() == [1]


def test_a_version_vouches_only_for_what_cannot_be_checked(tmp_path, made):
    (path := tmp_path / "number").write_text("10")
    added, subtracted = (lambda v: v + int(path.read_text())), (lambda v: v - int(path.read_text()))
    assert applied(added, version="1") == applied(added, version="1") == [11, 12, 13] and made == [0]
    assert applied(subtracted, version="1") == [-9, -8, -7]
    path.write_text("20")
    assert applied(added, version="2") == applied(added, version="1", cache=False) == [21, 22, 23]


def test_another_version_of_pipeflow_or_of_a_library(made, tmp_path, monkeypatch):
    applied(scaled)
    monkeypatch.setattr(pipeflow, "__version__", "99")
    applied(scaled)
    monkeypatch.setattr(code, "_own_source", lambda: b"edited")
    applied(scaled)
    (tmp_path / "pillow-99.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    applied(scaled), applied(scaled)
    assert len(made) == 4


def test_a_new_scan_deletes_those_unused_for_a_month(files, made, cache):  # noqa: F811
    def scanned(version, days_ago=0):
        before = set(cache.glob("scans/*"))
        pipeflow.scan(of(lambda: scores(files[:2])), version=version)
        for folder in (new := set(cache.glob("scans/*")) - before):
            os.utime(folder, (time.time() - days_ago * 86400,) * 2)
        return new

    recent, used_again = scanned("recent", 29), scanned("used again", 31)
    assert not scanned("used again") and len(made) == 2
    (superseded,) = scanned("superseded", 31)
    assert scanned("new") | recent | used_again == set(cache.glob("scans/*"))
    assert not superseded.exists()


def test_a_damaged_part_is_made_again(files, made, cache):  # noqa: F811
    pipeflow.scan(of(lambda: scores(files)))
    (part,) = cache.glob("scans/*/1.npz")
    part.write_bytes(part.read_bytes().replace(np.float32(170).tobytes(), np.float32(171).tobytes()))
    assert pipeflow.scan(of(lambda: scores(files))).tolist() == expected() and made[3:] == [1]


READERS = [n for n, e in entries.items() if n.startswith("readers.") and e.function.__module__.startswith("pipeflow")]


@pytest.mark.parametrize("name", READERS)
def test_every_reader_is_kept_until_one_of_its_files_is_touched(name, tmp_path, made, caplog):
    example, root = entries[name].examples[0], make_folder(tmp_path)
    pipe = lambda: example_pipeline(example, root, "cpu", data_for(example))  # noqa: E731
    with warnings.catch_warnings(action="ignore"):
        first, again = pipeflow.scan(pipe()), pipeflow.scan(pipe())
        assert [np.ravel(a).tolist() for a in first[1]] == [np.ravel(a).tolist() for a in again[1]]
        if "h5py" in caplog.text:  # an HDF5 file may keep its data in others
            assert "hdf5" in name and len(made) == 2
            return
        assert made == [0], caplog.text
        for path in example_data().rglob("*") if "{data}" in example else ():
            os.utime(path, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
        pipeflow.scan(pipe())
    assert len(made) == 1 + ("{data}" in example)


# Ranks


def test_ranks_share_the_work(files, made, monkeypatch):
    together, make = threading.Barrier(3), scanning._Run._make
    monkeypatch.setattr(scanning._Run, "_make", lambda *arguments: (together.wait(60), make(*arguments))[1])

    def rank(n):
        pipe = of(lambda: scores(files, shard_id=n, num_shards=3, random_shuffle=True), seed=n, batch_size=8 << n)
        return pipeflow.scan(pipe).tolist()

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(rank, range(3))) == [expected()] * 3
    assert sorted(made) == [0, 1, 2]


RANK = """
import sys, time
import pipeflow
from pipeflow import fn, pipeline_def
from pipeflow.scanning import parts, scan

def make(self, number, make=scan._Run._make):
    print(number, flush=True)
    if sys.argv[1] == "stalls" and number == 1:
        time.sleep(600)
    return make(self, number)

scan._Run._make = make
scan.cache_folder = lambda name: __import__("pathlib").Path(sys.argv[2])
words = {"one", "two", "three"}

@pipeline_def(batch_size=16, num_threads=1)
def lengths():
    return fn.python_function(fn.readers.dataset(list(range(150))), function=lambda n: n + len(words))

print(pipeflow.scan(lengths()).tolist() == list(range(3, 153)))
"""


@pytest.mark.slow
def test_a_rank_that_is_killed_costs_only_the_part_that_it_held(tmp_path):
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "operators"]))

    def start(role, seed):
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", RANK, role, tmp_path]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    with start("stalls", "1") as first:
        try:
            assert [first.stdout.readline(), first.stdout.readline()] == ["0\n", "1\n"]
            with start("works", "2") as second:
                assert second.stdout.readline() == "2\n"
                first.send_signal(signal.SIGKILL)
                assert second.stdout.read().split() == ["1", "True"]
        finally:
            first.kill()


def test_a_rank_that_hangs_is_not_awaited_for_ever(files, cache, made, monkeypatch):  # noqa: F811
    pipeflow.scan(of(lambda: scores(files)))
    (part,) = cache.glob("scans/*/1.npz")
    part.unlink()
    monkeypatch.setattr(parts, "PATIENCE_SECONDS", 0.2)
    with parts.making(part):
        assert pipeflow.scan(of(lambda: scores(files))).tolist() == expected() and made[3:] == [1]
