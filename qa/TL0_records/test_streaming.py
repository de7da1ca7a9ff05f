"""Shards under `ShardShuffle`: each is fetched once, whole and ahead of need, and then deleted."""

import glob
import gzip
import json
import time
import warnings
from collections import Counter

import fsspec
import numpy as np
import pytest

from pipeflow import Loader, SampleError, SampleWarning, fn, scan
from pipeflow.errors import DataWarning
from pipeflow.samplers import ShardShuffle
from qa.support.files import write_tree
from qa.support.records import tar, write_formats
from qa.support.server import Server
from qa.support.stored import FORMATS, blobs, pipeline, read_bytes, samples_of

SHARDS, SIZE, WINDOW = 24, 20, 2
ALL = sorted(f"{shard} {n}" for shard in range(SHARDS) for n in range(SIZE))


def archive(shard, size=SIZE):
    return tar({f"{n}.txt": f"{shard} {n}".encode() for n in range(size)})


def write_shards(folder):
    write_tree(folder, {f"{shard}.tar": archive(shard) for shard in range(SHARDS)})


def whole(path):
    return "whole"


@pytest.fixture
def server(tmp_path):
    """It ignores ranges."""
    write_shards(tmp_path)
    with Server(tmp_path, fault=whole) as serving:
        yield serving


def loader(root, shards=SHARDS, **options):
    defaults = {"shard_sizes": [SIZE] * shards, "batch_size": 5, "sampler": ShardShuffle(WINDOW)}
    paths = f"{root}/{{0..{shards - 1}}}.tar"
    return Loader(pipeline(fn.readers.webdataset, paths=paths, ext="txt", **defaults | options))


def texts(batch):
    return [sample.tobytes().decode() for sample in batch]


def epoch(batches):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SampleWarning)
        return [text for batch in batches for text in texts(batch)[: batches.info.valid]]


def shards_of(samples):
    return {int(text.split()[0]) for text in samples}


def requested(server):
    return Counter(int(target[1:-4]) for _, target, _ in server.gets(".tar"))


def spooled(cache):
    return glob.glob("streams/*/[0-9]*", root_dir=cache)  # pathlib's raises if a folder goes meanwhile


def soon(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_a_rank_fetches_its_own_shards_once_and_keeps_few(tmp_path, cache):
    write_shards(tmp_path)
    everything = []
    for rank in range(2):  # a server each, since what a rank asked for ahead may arrive after it has closed
        with Server(tmp_path, fault=whole) as server, loader(server.url, shard_id=rank, num_shards=2) as batches:
            mine, most = [], 0
            for batch in batches:
                mine += texts(batch)
                most = max(most, len(spooled(cache)))
                assert soon(lambda: len(spooled(cache)) <= 4 * WINDOW)  # each is deleted by a thread of its own
                if len(mine) == SIZE * (SHARDS // 2 - 2 * WINDOW):  # later on, it looks ahead into the next epoch
                    early = requested(server)
        assert set(early) <= shards_of(mine) and set(early.values()) == {1}
        assert len(server.log) <= SHARDS // 2 + 2 * WINDOW and {(m, span) for m, _, span in server.log} == {
            ("GET", None)
        }
        assert most >= WINDOW and not list(cache.glob("streams/[!.]*"))
        everything += mine
    assert sorted(everything) == ALL


def test_the_next_shards_arrive_before_they_are_needed(server):
    with loader(server.url, batch_size=2) as batches:
        steps = iter(batches)
        seen = [text for _ in range(SIZE // 2) for text in texts(next(steps))]  # half of the first group
        assert len(shards_of(seen)) == WINDOW and soon(lambda: len(requested(server)) == 2 * WINDOW)


def test_a_resume_fetches_only_what_is_left(server):
    with loader(server.url) as first:
        steps = iter(first)
        before = [text for _ in range(44) for text in texts(next(steps))]
        state = first.state_dict()
    server.log.clear()
    with loader(server.url) as second:
        second.load_state_dict(state)
        steps = iter(second)
        after = [text for _ in range(20) for text in texts(next(steps))]
        fetched = set(requested(server))
        after += [text for batch in steps for text in texts(batch)]
    assert sorted(before + after) == ALL and fetched <= shards_of(after)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("sizes", [[3, 3, 3], None])
def test_formats_compression_and_stores(tmp_path, cache, suffix, sizes):
    write_formats(tmp_path, blobs(9), range(9), shards=3)
    (packed := tmp_path / f"train-1.{suffix}").write_bytes(gzip.compress(packed.read_bytes()))
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    options, found = {"shard_sizes": sizes, "sampler": ShardShuffle(2), "batch_size": 2}, []
    with Server(tmp_path, fault=whole) as server:
        for root in (tmp_path, server.url, f"memory://{tmp_path.name}"):
            found.append(read_bytes(FORMATS[suffix], f"{root}/train-{{0..2}}.{suffix}", **options))
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)
    assert not list(cache.glob("copies/[!.]*")) and not spooled(cache)
    assert found[0] == found[1] == found[2]
    assert sorted(found[0]) == sorted(read_bytes(FORMATS[suffix], tmp_path / f"*.{suffix}"))


def test_streaming_keeps_names_and_without_sizes_the_fingerprint(server, tmp_path):
    with loader(tmp_path, 3, shard_sizes=None, sampler=None) as usual:
        names = [name.rpartition("/")[2] for _ in usual for name in usual.info.sources]
        fingerprints = usual.pipe.program.fingerprints
    for sizes in ([SIZE] * 3, None):
        with loader(server.url, 3, shard_sizes=sizes) as batches:
            infos = [batches.info for _ in batches]
            assert sizes or batches.pipe.program.fingerprints == fingerprints
        for info in infos:
            assert info.sources == [f"{server.url}/{names[index]}" for index in info.indices]


def test_the_hub_is_asked_once_for_each_shard(server, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # or it may call the real one
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # as other tests leave it; this hub is ours

    def serve(path):
        if "/resolve/" in path:
            assert b"Bearer hf_dummy" in api.last_request
            location = f"{server.url}/{path.rpartition('/')[2]}"
            return f"HTTP/1.1 302 -\r\nLocation: {location}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n".encode()
        files = [{"type": "file", "oid": str(n), "size": 1, "path": f"{n}.tar"} for n in range(SHARDS)]
        body = json.dumps(files if "/tree/" in path or "paths-info" in path else {"id": "me/data"})
        return f"HTTP/1.1 200 -\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    with Server(tmp_path, fault=serve) as api:
        with loader("hf://datasets/me/data", storage_options={"endpoint": api.url, "token": "hf_dummy"}) as batches:
            assert sorted(epoch(batches)) == ALL
        resolved = len(api.gets("/resolve/"))
        assert resolved <= SHARDS + 2 * WINDOW and len(api.log) - resolved < SHARDS / 2
    assert b"hf_dummy" not in server.last_request


@pytest.mark.parametrize(
    ("content", "kept", "reason"),
    [
        (archive(1, 15), 15, "has 15 samples, but shard_sizes says 20"),
        (archive(1)[: 10 * 1024 + 514], 10, "cut short"),
        (bytes(30720), 0, "only zeros"),
        (b"", 0, "has 0 samples"),
        (b"<html>Please log in</html>" * 99, 0, "1.tar is not a tar file"),
        (None, 0, "No such file"),
    ],
    ids=["fewer", "cut", "zeros", "empty", "foreign", "missing"],
)
def test_missing_samples_follow_on_error_and_ranks_stay_in_step(server, tmp_path, content, kept, reason):
    (tmp_path / "1.tar").unlink() if content is None else (tmp_path / "1.tar").write_bytes(content)
    found, failures, steps = [], [], set()
    for rank in range(2):
        with loader(server.url, 6, shard_id=rank, num_shards=2, on_error="skip") as batches:
            with warnings.catch_warnings(action="ignore"):
                taken = [texts(batch)[: batches.info.valid] for batch in batches]
            found += [text for batch in taken for text in batch]
            failures += batches.pipe.failures
            steps.add(len(taken))
    assert sorted(found) == sorted(f"{s} {n}" for s in range(6) for n in range(kept if s == 1 else SIZE))
    assert steps == {12} and len(failures) == SIZE - kept
    assert not [str(error) for error in failures if "/1.tar" not in error.source or reason not in error.reason]
    with loader(server.url, 2) as batches, pytest.raises(SampleError, match=reason):
        epoch(batches)


def test_a_surplus_is_reported(server, tmp_path):
    write_tree(tmp_path, {"1.tar": archive(1, 23)})
    with loader(server.url, 2) as batches, pytest.warns(DataWarning, match=r"1\.tar has 23 .* last 3 are left out"):
        assert len(set(epoch(batches))) == 2 * SIZE


@pytest.mark.parametrize("fault", [503, "drop", "stall"])
def test_a_failed_download_is_tried_again(server, fault):
    faults = [fault]
    server.fault = lambda path: faults.pop() if path == "/1.tar" and faults else None
    limits = {"request_timeout": 0.5, "retries": 20} if fault == "stall" else {}  # a busy machine uses up attempts too
    with loader(server.url, 2, **limits) as batches:
        assert len(set(epoch(batches))) == 2 * SIZE and not faults


@pytest.mark.parametrize("fault", [503, "drop", 403, 404])
def test_an_outage_is_not_remembered(server, fault):
    server.fault = lambda path: fault if path == "/1.tar" else None
    # With two batches in flight, an epoch's first could overtake the last one before it, and so still find the failure.
    with loader(server.url, 2, retries=0, on_error="skip", depth=1) as batches:
        assert shards_of(epoch(batches)) == {0}
        server.fault = lambda path: None
        epoch(batches)  # its first batch may have been made during the outage
        assert len(set(epoch(batches))) == 2 * SIZE


def test_closing_gives_up_a_download(server, cache):
    server.fault = lambda path: "stall"
    with loader(server.url) as batches:
        batches.pipe.schedule_run()
        assert soon(lambda: server.log)
    assert soon(lambda: not server.connections and not list(cache.glob("streams/[!.]*")))


def test_what_a_killed_run_left_is_removed_but_not_a_running_one(server, cache):
    write_tree(cache, {"streams/dead/0": b"shard", "streams/dead/.held": b""})
    with loader(server.url, 4) as first, loader(server.url, 4) as second:
        steps = iter(first)
        begun = texts(next(steps))
        assert not (cache / "streams/dead").exists()
        assert epoch(second) == begun + [text for batch in steps for text in texts(batch)]


def test_limits(server):
    with loader(server.url, max_file_bytes=5000) as batches, pytest.raises(SampleError, match="max_file_bytes"):
        samples_of(batches)
    with loader(server.url, copy_bytes=0) as batches:  # nothing is fetched ahead, but what is needed is
        assert sorted(epoch(batches)) == ALL


def test_a_scan_sees_a_rewritten_shard(server, tmp_path):
    def lengths():
        def reader():
            options = {"ext": "txt", "shard_sizes": [SIZE] * 2, "sampler": ShardShuffle(1)}
            return fn.shapes(fn.readers.webdataset(paths=f"{server.url}/{{0..1}}.tar", **options))

        return np.ravel(scan(pipeline(reader))).tolist()

    assert lengths() == [len(f"{shard} {n}") for shard in (0, 1) for n in range(SIZE)]
    write_tree(tmp_path, {"1.tar": archive(100)})
    assert lengths() == [len(f"{shard} {n}") for shard in (0, 100) for n in range(SIZE)]
