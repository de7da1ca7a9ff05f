"""Reading over HTTP, from a server on loopback, and through a file system that is not asynchronous."""

import gzip
import shutil
import ssl
import subprocess
import time
import traceback
import zipfile
import zlib
from collections import Counter

import fsspec
import numpy as np
import pytest

from pipeflow import DatasetError, GraphError, Loader, SampleError, fn
from pipeflow_operators.storage import Storage, remote
from qa.support.conformance import run_on
from qa.support.files import run_python, write_tree
from qa.support.records import datum, write_formats, write_lmdb
from qa.support.server import Server
from qa.support.stored import FORMATS, blobs, pipeline, read, read_bytes, salvage, samples_of

IMAGES = blobs(24)
NAMES = [f"class {n // 12}/{n:02}.jpg" for n in range(24)]
ALONE = {"depth": 0}  # no later epoch is begun, whose requests and cache entries would come at any time


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)
    write_tree(tmp_path, dict(zip(NAMES, IMAGES, strict=True)))
    write_formats(tmp_path, IMAGES, range(24), shards=2)
    with Server(tmp_path) as serving:
        yield serving


def files(server, names=NAMES, **options):
    return fn.readers.file(file_root=server.url, files=names, **options)


def first(samples):
    return [sample[0] for sample in samples]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("suffix", FORMATS)
def test_records(server, tmp_path, suffix):
    local = read_bytes(FORMATS[suffix], tmp_path / f"train-*.{suffix}", random_shuffle=True)
    assert read_bytes(FORMATS[suffix], f"{server.url}/train-{{0..1}}.{suffix}", random_shuffle=True) == local
    assert read_bytes(FORMATS[suffix], f"{server.url}/train-*.{suffix}", random_shuffle=True, batch_size=5) == local
    write_tree(tmp_path, {"packed.gz": gzip.compress((tmp_path / f"train-1.{suffix}").read_bytes())})
    mixed = [f"{server.url}/train-0.{suffix}", f"{server.url}/packed.gz"]
    assert first(read_bytes(FORMATS[suffix], mixed)) == IMAGES


def test_class_folders_file_lists_and_databases(server, tmp_path):
    local = read_bytes(fn.readers.file, file_root=tmp_path)
    assert first(local) == IMAGES and read_bytes(fn.readers.file, file_root=server.url) == local
    write_tree(tmp_path, {"list.txt": "".join(f"{name} {n // 12}\n" for n, name in enumerate(NAMES))})
    assert read_bytes(fn.readers.file, file_list=f"{server.url}/list.txt") == local
    write_lmdb(tmp_path / "db", [datum(image, n // 12) for n, image in enumerate(IMAGES)])
    assert read_bytes(fn.readers.caffe, path=f"{server.url}/db") == local


def test_other_file_systems(tmp_path):
    memory, expected = fsspec.filesystem("memory"), [(b"1", bytes(4)), (b"2", b"\1\0\0\0")]
    contents = {"a/1.jpg": b"1", "b/deep/2.jpg": b"2", "b/.hidden.jpg": b"?", "__MACOSX/3.jpg": b"?"}
    memory.pipe({f"{tmp_path}/{name}": content for name, content in contents.items()})
    assert read_bytes(fn.readers.file, file_root=f"memory://{tmp_path}") == expected
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/1.jpg", b"1")
        archive.writestr("b/2.jpg", b"2")
    assert (
        read_bytes(fn.readers.file, files=[f"zip://{n}::file://{tmp_path}/a.zip" for n in ("a/1.jpg", "b/2.jpg")])
        == expected
    )
    assert read_bytes(fn.readers.file, file_root=f"zip://::file://{tmp_path}/a.zip") == expected
    with pytest.raises(DatasetError, match="Protocol not known"):
        read(fn.readers.file, files="nosuch://a/b")


def test_requests_run_together_within_their_limit(server):
    server.latency, server.quorum = 0.2, 10
    with Loader(pipeline(files, server, max_requests=10)) as loader:
        assert [image.tobytes() for image, _ in samples_of(loader)] == IMAGES
        assert server.most_waiting == 10  # before closing, since the server goes on counting abandoned requests


def test_more_requests_than_aiohttp_allows_by_default(server):
    server.fault = lambda path: "stall"
    reading = Storage().remote
    reads = [reading.submit(reading.read(f"{server.url}/{n}", 0, None)) for n in range(120)]
    eventually(lambda: len(server.gets()) == 120)
    assert all(read.cancel() for read in reads)


def test_options_reach_ranged_requests(server, tmp_path):
    options = {"headers": {"X-Token": "a"}, "params": {"b": "c"}, "client_kwargs": {"headers": {"User-Agent": "mine"}}}
    with Storage(storage_options=options).open(f"{server.url}/{NAMES[0]}") as file:
        assert file.seek(5) == 5 and file.read() == IMAGES[0][5:]
    for part in (b"X-Token: a", b"?b=c ", b"User-Agent: mine", b"Range: bytes=5-"):
        assert part in server.last_request


@pytest.mark.parametrize(("budget", "expected"), [(1 << 20, 24), (0, 8)])
def test_samples_are_read_ahead_within_a_budget(server, budget, expected):
    with Loader(pipeline(files, server, batch_size=2, max_requests=12, prefetch_bytes=budget)) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        eventually(lambda: len({target for _, target, _ in server.gets()}) >= expected)
        time.sleep(0.1)
        assert len({target for _, target, _ in server.gets()}) == expected
        assert [bytes(image) for batch in batches for image in batch[0]] == IMAGES[4:]


@pytest.mark.parametrize(("batch_size", "requests"), [(4, 8), (2, 140)])
def test_what_was_read_ahead_is_not_read_again_even_beside_a_bad_sample(server, tmp_path, batch_size, requests):
    names = [f"many/{n}" for n in range(2 * requests + 60)]
    write_tree(tmp_path, {name: name for name in names if name != "many/9"})
    pipe = pipeline(files, server, names, batch_size=batch_size, max_requests=requests, on_error="skip")
    with pytest.warns(match="No such file.*many/9"), Loader(pipe) as loader:
        assert len([batch for _, batch in zip(range(10), loader, strict=False)]) == 10
    assert set(Counter(target for _, target, _ in server.gets()).values()) == {1}


@pytest.mark.parametrize("fault", [500, 429, "drop", "stall", b"HTTP/1.1 200"])
def test_passing_failures_are_retried(server, fault):
    attempts = Counter()
    server.fault = lambda path: attempts.update([path]) or (fault if attempts[path] <= 2 and "03" in path else None)
    limits = {"request_timeout": 0.5, "retries": 20} if fault == "stall" else {}  # a busy machine uses up attempts too
    assert first(read_bytes(files, server, NAMES[2:4], **limits)) == IMAGES[2:4]


OK, GZIPPED = b"HTTP/1.1 200 OK\r\n", gzip.compress(b"body")
ANSWERS = {
    "closing": OK + b"CONTENT-LENGTH:4\r\nConnection: close\r\n\r\nbody",
    "closing without notice": OK + b"Content-Length: 4\r\n\r\nbody",
    "old": b"HTTP/1.0 200 OK\r\n\r\nbody",
    "chunked": OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nb\r\n3\r\nody\r\n0\r\n\r\n",
    "gzipped": OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(GZIPPED) + GZIPPED,
    "x-gzip": OK + b"Content-Encoding: x-gzip\r\n\r\n" + GZIPPED,
    "gzipped twice": OK + b"Content-Encoding: gzip, GZIP\r\n\r\n" + gzip.compress(GZIPPED),
    "deflated": OK + b"Content-Encoding: deflate\r\n\r\n" + zlib.compress(b"body"),
    "all as a range": b"HTTP/1.1 206 -\r\nContent-Range: bytes 0-3/4\r\n\r\nbody",
    "redirect": b"HTTP/1.1 302 Found\r\nLocation: /moved\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
    "long head": OK + b"X: %s\r\n" % (b"x" * 5000) * 4 + b"Content-Length: 4\r\n\r\nbody",
    "early hints": b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"Content-Length: 4\r\n\r\nbody",
}


@pytest.mark.parametrize("kind", ANSWERS)
def test_answers_of_every_kind(server, tmp_path, kind):
    write_tree(tmp_path, {"moved": "body"})
    server.fault = lambda path: None if path == "/moved" else ANSWERS[kind]
    assert first(read_bytes(files, server, NAMES[:4], max_requests=1)) == [b"body"] * 4


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (OK + b"Content-Encoding: gzip\r\n\r\n" + GZIPPED[:-11], "ended before"),
        (b"HTTP/1.1 206 -\r\nContent-Range: bytes 0-1/4\r\n\r\nbo", "2 of the file's 4 bytes"),
    ],
    ids=["gzip", "range"],
)
def test_a_part_of_a_file_is_not_taken_for_all(server, answer, words):
    server.fault = lambda path: answer
    with pytest.raises(SampleError, match=words):
        read(files, server, NAMES[:1], **ALONE)


def test_names_headers_and_sizes(server, tmp_path):
    contents = {"é #1?.x": b"", "50% + a&b": b"x", "large": np.random.default_rng(0).bytes(3 << 20)}
    write_tree(tmp_path, contents)
    options = {"storage_options": {"headers": {"authorization": "Bearer abc"}}}
    assert first(read_bytes(files, server, list(contents), **options)) == list(contents.values())
    assert b"uthorization: Bearer abc\r\n" in server.last_request and b"pipeflow" in server.last_request


def test_a_file_that_is_too_large_is_hung_up_on(server):
    def promise(path):
        (connection,) = server.connections
        connection.write(OK + b"Content-Length: %d\r\n\r\n" % 2**50)
        return "stall"

    server.fault = promise
    with pytest.raises(SampleError, match="max_file_bytes"):
        read(files, server, NAMES[:1], **ALONE)
    eventually(lambda: not server.connections)


@pytest.mark.parametrize("status", [202, 302, 304])
def test_an_answer_that_is_no_file_is_not_taken_for_an_empty_one(server, status):
    server.fault = lambda path: status if "05" in path or path.endswith("class 0/") else None
    good, (failure,) = salvage(files, server, retries=1)
    assert good == IMAGES[:5] + IMAGES[6:] and f"status {status}" in failure
    with pytest.raises(DatasetError, match=f"status {status}"):  # or the other class would get its label
        read(fn.readers.file, file_root=server.url + "/", retries=1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_https_checks_the_certificate(server, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-addext"]
    subprocess.run([*command, "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    write_tree(tmp_path, {"large": (large := np.random.default_rng(0).bytes(1 << 20))})
    with Server(tmp_path, tls=tls) as secure:
        with pytest.raises(SampleError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            read(files, secure, NAMES[:1])
        assert "attempts" not in str(caught.value)
        trusting = {"storage_options": {"ssl": ssl.create_default_context(cafile=certificate)}}
        assert first(read_bytes(files, secure, ["large", *NAMES], max_requests=2, **trusting)) == [large, *IMAGES]


def test_indexing_survives_failures(server):
    attempts = Counter()
    server.fault = lambda path: attempts.update([path]) or (503 if attempts[path] in (1, 2, 4, 6) else None)
    assert first(read_bytes(FORMATS["tar"], f"{server.url}/train-0.tar")) == IMAGES[:12]


@pytest.mark.parametrize(("status", "attempts", "words"), [(503, 3, "in 3 attempts: HTTP status 503"), (403, 1, "403")])
def test_retries_are_bounded_and_the_sample_follows_on_error(server, status, attempts, words):
    server.fault = lambda path: status if "05" in path else None
    good, (failure,) = salvage(files, server, retries=2)
    assert good == IMAGES[:5] + IMAGES[6:] and words in failure and "05.jpg" in failure
    server.log.clear()
    with pytest.raises(OSError, match=words):
        Storage(retries=2).read_bytes(f"{server.url}/{NAMES[5]}?again")
    assert len(server.gets("?again")) == attempts


def test_a_server_that_ignores_ranges_is_named(server):
    server.fault = lambda path: "whole"
    with pytest.raises(DatasetError, match="ignores range requests"):
        read(FORMATS["tar"], f"{server.url}/train-0.tar")


def test_an_answer_from_another_place_in_the_file_is_refused(server):
    server.fault = lambda path: b"HTTP/1.1 206 -\r\nContent-Range: bytes 0-3/99\r\nContent-Length: 4\r\n\r\nbody"
    reading = Storage().remote
    with pytest.raises(OSError, match="answered from byte 0 when asked for byte 8"):
        reading.wait_for(f"{server.url}/a", lambda url: reading.read(url, 8, 4))
    assert len(server.log) == 1


def test_fsspecs_own_configuration_is_followed(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"X-Site": "ours"}}})
    assert first(read_bytes(files, server, NAMES[:1])) == IMAGES[:1] and b"X-Site: ours" in server.last_request


def test_closing_does_not_wait_for_a_stalled_server(server):
    server.fault = lambda path: "stall" if "class 1" in path else None
    with Loader(pipeline(files, server, batch_size=12)) as loader:
        next(iter(loader))
        eventually(lambda: len(server.gets("class%201")) >= 12)
        stalled = len(server.connections)
    eventually(lambda: len(server.connections) <= stalled - 12)


def test_credentials_are_never_shown(server, cache, capfd, tmp_path):
    signed = server.url.replace("//", "//user:hunter2@") + "/{}?signature=hunter2"
    shown = []
    with Loader(pipe := pipeline(FORMATS["tar"], signed.format("train-0.tar"), cache_bytes=1 << 20, **ALONE)) as loader:
        assert len(samples_of(loader)) == 12
        shown += [*loader.info.sources, pipe.explain(), str(loader.state_dict())]
    assert all("hunter2" in target for _, target, _ in server.log)
    secret = {"storage_options": {"headers": {"X-Token": "hunter2"}}, "retries": 0}
    for fault in (404, 403, 500, "drop"):
        server.fault = lambda path, fault=fault: fault
        for reader, argument in (
            (fn.readers.file, "files"),
            (fn.readers.file, "file_list"),
            (fn.readers.mxnet, "path"),
        ):
            with pytest.raises((SampleError, DatasetError)) as caught:
                read(reader, **{argument: signed.format("train-0.rec")}, **secret)
            shown += traceback.format_exception(caught.value, limit=0)
    shown += [*capfd.readouterr(), *(f"{path} {path.is_file() and path.read_bytes()}" for path in cache.rglob("*"))]
    assert f"{server.url}/train-0.tar:1536:00000.jpg" in shown[0] and "hunter2" not in "".join(shown)


def test_the_local_cache_serves_later_runs_and_notices_changes(server, tmp_path, cache):
    def run():
        server.log.clear()
        return first(read_bytes(FORMATS["rec"], f"{server.url}/train-0.rec", cache_bytes=1 << 20, **ALONE))

    assert run() == IMAGES[:12] and server.gets()
    assert run() == IMAGES[:12] and not server.gets()
    next((cache / "samples").glob("??/*")).write_bytes(b"damaged")
    assert run() == IMAGES[:12] and len({span for _, _, span in server.gets()}) == 1
    write_formats(tmp_path, [image[::-1] for image in IMAGES], range(24), shards=2)
    assert run() == [image[::-1] for image in IMAGES[:12]]


def test_a_cached_whole_file_is_asked_after_once_a_run(server, tmp_path):
    def run():
        time.sleep(0.1)
        server.log.clear()
        with Loader(pipeline(files, server, NAMES[:3], cache_bytes=1 << 20)) as loader:
            epochs = [[image.tobytes() for image, _ in samples_of(loader)] for _ in range(6)]
            asked = len(server.log)
            for _ in range(6):
                samples_of(loader)
        assert 0 < asked == len(server.log) and epochs == epochs[:1] * 6
        return epochs[0]

    assert run() == run() == IMAGES[:3] and not server.gets()
    write_tree(tmp_path, {NAMES[1]: IMAGES[1][::-1]})
    assert run() == [IMAGES[0], IMAGES[1][::-1], IMAGES[2]]


def test_a_full_cache_keeps_what_this_run_uses_and_drops_the_rest(server, cache):
    def run(names):
        time.sleep(0.1)
        server.log.clear()
        assert len(read(files, server, names, cache_bytes=5 * 4096, **ALONE)) == len(names)
        assert len(list((cache / "samples").glob("??/[!.]*"))) == 5
        return len({target for _, target, _ in server.gets()})

    assert [run(NAMES[:12]), run(NAMES[:12]), run(NAMES[12:]), run(NAMES[12:])] == [12, 7, 12, 7]


def test_a_remote_file_seeks(server, tmp_path):
    url, content = f"{server.url}/train-0.tar", (tmp_path / "train-0.tar").read_bytes()
    with Storage().open(url, 100) as file:
        assert (file.seek(-700, 2), file.read(300), file.read()) == (
            len(content) - 700,
            content[-700:-400],
            content[-400:],
        )
        assert (file.seek(1500), file.read(500), file.seek(10**9), file.read(1)) == (
            1500,
            content[1500:2000],
            10**9,
            b"",
        )


def test_a_forked_child_makes_its_own_connection(server):
    code = f"""
        import os, sys
        from pipeflow import fn
        from qa.support.stored import read_bytes
        from pipeflow_operators.storage import Storage
        storage, url = Storage(), "{server.url}/{NAMES[0]}"
        content = storage.read_bytes(url)
        if (child := os.fork()) == 0:
            sys.exit(storage.read_bytes(url) != content or read_bytes(fn.readers.file, files=url)[0][0] != content)
        print(os.waitpid(child, 0)[1], storage.read_bytes(url) == content)
    """
    assert run_python(code)[0].split() == ["0", "True"]


def test_reading_paths_from_the_graph(server, tmp_path):
    def paths(*names):
        return [np.frombuffer(str(name).encode(), np.uint8) for name in names]

    local, url = tmp_path / NAMES[0], f"{server.url}/{NAMES[1]}"
    assert list(map(bytes, run_on(fn.io.file.read, paths(local, f"{local}\0\0")))) == [IMAGES[0]] * 2
    assert list(map(bytes, run_on(fn.io.file.read, paths(local, url)))) == IMAGES[:2]
    for bad, message in (
        ("absent", "No such file.*absent"),
        ("", "empty"),
        ("a\0b", "NUL"),
        ("nosuch://a", "Protocol"),
    ):
        with pytest.raises(SampleError, match=message):
            run_on(fn.io.file.read, paths(local, bad))


@pytest.mark.parametrize(
    "option",
    [{"retries": -1}, {"max_requests": 0}, {"cache_bytes": "1G"}, {"copy_bytes": -1}, {"storage_options": "x"}],
)
def test_bad_settings_fail_while_tracing(option):
    with pytest.raises(GraphError, match=next(iter(option))):
        pipeline(fn.readers.file, files="a", **option)
