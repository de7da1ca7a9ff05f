"""What web servers, proxies and stores really do. All of them are mocks on loopback."""

import contextlib
import gzip
import json
import socket
import time
from collections import Counter
from types import SimpleNamespace
from urllib.parse import quote

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pipeflow import Loader, SampleError, fn
from pipeflow_operators.storage import Storage, cached_index, disk, file_indexes, join, refusals, remote
from pipeflow_operators.storage.sample_cache import KeptSamples
from qa.support.files import run_python, write_tree
from qa.support.records import tar
from qa.support.server import Server
from qa.support.stored import blobs, pipeline, read_bytes, samples_of

IMAGES = blobs(6)
SHARD = tar({f"{n}.jpg": image for n, image in enumerate(IMAGES)})


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)
    with Server(tmp_path) as serving:
        yield serving


def answer(status=200, body=b"", **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\nConnection: close\r\n{lines}\r\n".encode() + body


def shard(path, **options):
    return [image for (image,) in read_bytes(fn.readers.webdataset, paths=path, ext="jpg", **options)]


@pytest.mark.parametrize("style", ["{name}", "./{name}", "{folder}{name}", "{url}{folder}{name}"])
def test_a_web_folder_gives_the_samples_and_labels_on_disk(server, tmp_path, style):
    names = ["cat/0.jpg", "cat/a%20b.jpg", "cat/a b.jpg", "dog/x#?&.jpg", "éclair/deep/0.jpg", "a b/0.jpg", "a!/0.jpg"]
    write_tree(tmp_path / "train", {name: name for name in names})

    def page(path):
        if path.startswith("/moved"):
            return answer(302, Location=quote(path.replace("moved", "train")))
        if (folder := tmp_path / path[1:]).is_dir():
            spelt = (quote(entry.name) + "/" * entry.is_dir() for entry in folder.iterdir())
            links = [style.format(name=name, folder=quote(path), url=server.url) for name in spelt]
            body = "".join(
                f'<A class="x" HREF="{link}">x</A>' for link in [*links, *links, "../", "?C=N;O=D", "/", "#"]
            )
            return answer(200, body.encode(), Content_Type="text/html")

    server.fault = page
    local = read_bytes(fn.readers.file, file_root=tmp_path / "train")
    for root in ("train/", "moved"):
        assert read_bytes(fn.readers.file, file_root=f"{server.url}/{root}") == local
    listed = read_bytes(fn.readers.file, file_root=f"{server.url}/train", files=[*names, "dog/../cat/./0.jpg"])
    assert [content.decode() for content, _ in listed] == [*names, names[0]]
    (tmp_path / "train/empty").mkdir()
    assert Storage().subfolders(f"{server.url}/train") == ["a b", "a!", "cat", "dog", "empty", "éclair"]
    root = f"{server.url}/train"
    assert join(root, Storage().walk(root)[0]) == f"{root}/a%20b/0.jpg"  # as saved states know it


@pytest.mark.parametrize("pattern", ["*/*.x", "**/*.x", "**", "b/**", "[ab]/d*/*", "*/d/1.x", "*.x"])
def test_remote_globs_match_as_local_ones(server, tmp_path, pattern):
    contents = dict.fromkeys(["0.x", "a/0.x", "a/.h.x", "b/0.x", "b/0.y", "b/d/1.x", "c/d/1.x"], b"x")
    write_tree(tmp_path, contents)
    fsspec.filesystem("memory").pipe({f"{tmp_path}/{name}": content for name, content in contents.items()})
    local, *others = (
        [path.removeprefix(root) for path in Storage().expand([f"{root}/{pattern}"])]
        for root in (str(tmp_path), server.url, f"memory://{tmp_path}")
    )
    assert others == [local, local]


@pytest.mark.parametrize("fault", [503, 403, 404, "drop"])
def test_a_failed_listing_is_retried_or_raised(server, tmp_path, fault):
    write_tree(tmp_path, dict.fromkeys(["a/0", "b/0", "c/0"], ""))
    server.fault = lambda path: (b"HTTP/1.1 2" if fault == "drop" else fault) if path == "/b/" else None
    for pattern in ("", "*/*"):
        with pytest.raises(OSError, match="/b/"):
            Storage(retries=1).expand([f"{server.url}/{pattern}"])
    seen = Counter()
    server.fault = lambda path: seen.update([path]) or (503 if seen[path] < 3 else None)
    assert Storage().walk(server.url) == ["a/0", "b/0", "c/0"]


class HttpError(Exception):
    code = 401


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (OSError("Forbidden: b/o\nno access"), 1),
        (HttpError("Anonymous caller"), 1),
        (ValueError("Bad Request: b/o\nRequest had invalid authentication credentials"), 1),
        (type("RefreshError", (Exception,), {})("invalid_grant"), 1),
        (ConnectionError("reset"), 3),
    ],
)
def test_a_refused_login_is_not_retried(error, attempts, monkeypatch):
    """The errors have the forms that gcsfs gives them."""
    calls = []

    class Store(MemoryFileSystem):
        cachable = False

        def ls(self, path, **options):
            calls.append(self.storage_options["session_kwargs"]["connector"].limit)
            raise error

    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url, **options: (Store(**options), url))
    with pytest.raises(OSError) as caught:
        Storage(retries=2, max_requests=200).subfolders("gs://bucket/folder")
    assert calls == [0] * attempts and isinstance(caught.value, PermissionError) == (attempts == 1)


def test_an_outage_is_never_remembered(server, tmp_path):
    write_tree(tmp_path, {"a": "content"})
    url = f"{server.url}/a"

    def indexes(storage):
        def build(path=url):
            with contextlib.suppress(OSError), storage.open(path) as file:  # as a library that sees only a short read
                return {"size": np.array(len(file.read()))}
            return {"size": np.array(-1)}

        return lambda: file_indexes(storage, "a", [url], build)[0], lambda: cached_index(storage, "b", [url], build)

    (storage := Storage(retries=0)).stamp(url)
    for index in indexes(storage):
        server.fault = lambda path: 503
        with pytest.raises(OSError, match="503"):
            index()
        server.fault = lambda path: None
        assert index()["size"] == 7


def test_a_store_without_times_or_checksums_is_not_trusted(server, tmp_path):
    server.headers = lambda path: ""
    for contents in ([b"old", b"old"], [b"n" * 600, b"e", b"w"]):
        write_tree(tmp_path, {"a.tar": tar({f"{n}.jpg": content for n, content in enumerate(contents)})})
        assert shard(f"{server.url}/a.tar") == contents


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", "Ignored"])
def test_a_shard_that_is_replaced_during_a_run(server, tmp_path, header):
    write_tree(tmp_path, {"a.tar": SHARD})
    server.headers = lambda path: f"{header}: old\r\n"
    (pipe := pipeline(fn.readers.webdataset, paths=f"{server.url}/a.tar", ext="jpg")).build()
    write_tree(tmp_path, {"a.tar": SHARD[::-1] + bytes(512 * (header == "Ignored"))})
    server.headers = lambda path: f"{header}: new\r\n"
    with Loader(pipe) as loader, pytest.raises(SampleError, match="has changed since the pipeline was made"):
        samples_of(loader)


@pytest.mark.parametrize("tags", ["of each method", "of three mirrors", "of each answer"])
def test_tags_that_vary_are_not_taken_for_a_change(server, tmp_path, tags):
    write_tree(tmp_path, {"a.tar": SHARD})

    def headers(path):
        tag = {"of each method": server.log[-1][0], "of three mirrors": len(server.log) % 3}.get(tags, len(server.log))
        return f'ETag: "{tag}"\r\n'

    server.headers = headers
    with Storage().open(f"{server.url}/a.tar", 1) as file:
        assert b"".join(iter(lambda: file.read(1000), b"")) == SHARD


def test_a_server_that_dates_every_file_now_is_not_taken_for_a_change(server, tmp_path):
    write_tree(tmp_path, {"a.tar": SHARD})
    server.headers = lambda path: "Last-Modified: a while ago\r\n"
    with Storage().open(f"{server.url}/a.tar", 1) as file:
        server.headers = lambda path: f"Last-Modified: {time.ctime()}\r\n"
        assert file.read() == SHARD


def test_signed_urls_arrive_as_signed(server, tmp_path):
    signed = "/year%3D1/a%26b%2C%281%29%7e.jpg?Credential=a%40b%2F1&Signature=%2B0"
    write_tree(tmp_path, {"year=1/a&b,(1)~.jpg": "x", "a b": "y"})
    server.fault = {"/go": answer(302, Location=signed), "/careless": answer(302, Location="/a b")}.get
    for target in (signed, "/go"):
        assert Storage().read_bytes(server.url + target) == b"x" and server.log[-1][1] == signed
        assert Storage().stamp(server.url + target).size == 1 and server.log[-1][1] == signed
    assert Storage().read_bytes(f"{server.url}/careless") == b"y"


def test_a_url_that_is_signed_only_for_get(server, tmp_path):
    write_tree(tmp_path, {"a.tar": SHARD})
    server.fault = lambda path: 403 if server.last_request.startswith(b"HEAD") else None
    assert shard(f"{server.url}/a.tar?signature=0") == IMAGES


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar"])
def test_shards_with_a_content_encoding(server, tmp_path, name):
    write_tree(tmp_path, {name: (packed := gzip.compress(SHARD))})
    server.headers = lambda path: "Content-Encoding: gzip\r\n"
    url, content = f"{server.url}/{name}", packed if name.endswith(".gz") else SHARD
    assert shard(url) == IMAGES and read_bytes(fn.readers.file, files=url)[0][0] == content
    with Storage().open(url) as file:
        assert file.seek(700) and file.read() == content[700:]


def test_a_shard_that_comes_without_a_size_or_ranges(server):
    server.fault = lambda path: b"HTTP/1.0 200 OK\r\n\r\n" + SHARD * server.last_request.startswith(b"GET")
    assert shard(f"{server.url}/a.tar") == IMAGES


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "3"}, 3),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:09 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 9),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:09 GMT"}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"Retry-After": "86400"}, 600),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
    ],
)
def test_a_server_is_left_alone_for_as_long_as_it_asks(server, monkeypatch, headers, seconds):
    waits, asked = [], refusals.wait_asked
    monkeypatch.setattr(refusals, "wait_asked", lambda error: waits.append(asked(error)) or 0)
    server.fault = lambda path: answer(200, b"x") if waits else answer(429, **headers)
    assert Storage().read_bytes(f"{server.url}/a") == b"x" and waits == [seconds]


def test_proxy_variables_are_followed_at_each_redirect(server, tmp_path, monkeypatch):
    with socket.socket() as closed, Server(tmp_path, fault=lambda path: answer(200, b"proxied")) as proxy:
        closed.bind(("127.0.0.1", 0))
        far = f"http://127.0.0.1:{closed.getsockname()[1]}/a%2Cb"
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:secret@"))
        monkeypatch.setenv("no_proxy", server.url.removeprefix("http://"))
        server.fault = lambda path: answer(302, Location=far)
        assert Storage().read_bytes(f"{server.url}/go") == b"proxied"
        assert [target for _, target, _ in proxy.log] == [far]
        assert b"Proxy-Authorization: Basic bWU6c2VjcmV0" in proxy.last_request
        with pytest.raises(OSError, match="Cannot connect"):
            Storage(storage_options={"client_kwargs": {"trust_env": False}}, retries=0).read_bytes(far)


def test_no_limit_of_a_library_undercuts_the_timeout(server, tmp_path):
    write_tree(tmp_path, {"a": ""})
    (storage := Storage(request_timeout=1000)).read_bytes(server.url + "/a")
    limits = storage.remote.locate(server.url)[0]._session.timeout
    assert (limits.total, limits.connect, limits.sock_connect, limits.sock_read) == (None,) * 4


def test_the_hub(server, tmp_path, monkeypatch):
    """It redirects to a signed address on another host, which expires."""
    hub = SimpleNamespace(signature=0, resolved=0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # or it may call the real one
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # as other tests leave it; this hub is ours

    def serve(path):
        if "/resolve/" in path:
            assert b"Bearer hf_dummy" in api.last_request
            hub.resolved += 1
            return answer(302, Location=f"{server.url}/a.tar?signature={hub.signature}")
        content = (tmp_path / "a.tar").read_bytes()
        entry = {"type": "file", "oid": disk.digest(content), "size": len(content), "path": "a.tar"}
        return answer(200, json.dumps([entry] if "/tree/" in path else {"id": "me/data"}).encode())

    server.fault = lambda path: None if f"signature={hub.signature} ".encode() in server.last_request else 403
    with Server(tmp_path, fault=serve) as api:
        options = {"storage_options": {"endpoint": api.url, "token": "hf_dummy"}}
        for contents in ([b"old"] * 6, [b"n" * 600, b"e", b"w"]):  # of one size
            write_tree(tmp_path, {"a.tar": tar({f"{n}.jpg": content for n, content in enumerate(contents)})})
            hub.resolved = 0
            assert shard("hf://datasets/me/data/*.tar", **options) == contents and hub.resolved == 1
        with Storage(**options).open("hf://datasets/me/data/a.tar", 1) as file:
            for hub.signature in range(3):
                assert file.seek(512 + hub.signature) and file.read(10) == b"n" * 10
        assert b"hf_dummy" not in server.last_request


@pytest.mark.parametrize("content", [b"", bytes(4), bytes(36), bytes(42)])
def test_a_zeroed_cached_sample_is_not_believed(tmp_path, content):
    (samples := KeptSamples(tmp_path, 1 << 20)).put("abc", disk.digest(1), b"sample")
    (tmp_path / "ab/c").write_bytes(content)
    assert samples.get("abc") is None


def test_a_system_without_posix_calls_gets_a_sentence():
    code = """
        import os, numba, pytest
        del os.O_CLOEXEC, os.O_NONBLOCK, os.pread, os.pwrite
        from pipeflow_operators.storage import FileSet, Storage
        with pytest.raises(OSError, match="on Windows, run it in WSL"):
            FileSet(Storage(), ["/a"])
        print("told")
    """
    assert run_python(code)[0] == "told\n"
