"""The code in docs/storage.md and docs/records.md runs."""

import re

from pipeflow import Loader
from pipeflow.cli import main
from qa.support import ROOT
from qa.support.files import jpeg
from qa.support.records import write_formats
from qa.support.server import Server
from qa.support.stored import samples_of


def defined_in(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)), names)
    return names


def shapes(pipe):
    with Loader(pipe) as loader:
        return [[output.shape for output in sample] for sample in samples_of(loader)]


def test_storage_page(tmp_path):
    page = defined_in("storage.md")
    write_formats(tmp_path, [jpeg()] * 3, range(3), shards=2)
    with Server(tmp_path) as server:
        assert shapes(page["train"](server.url)) == [[(48, 64, 3), (1,)]] * 3


def test_records_page(tmp_path):
    page = defined_in("records.md")
    write_formats(tmp_path, [jpeg()] * 3, range(3), shards=2)
    assert shapes(page["train"](tmp_path)) == [[(48, 64, 3), (1,), (0, 4)]] * 3
    assert shapes(page["pairs"](tmp_path)) == [[(len(jpeg()),), (1,)]] * 3
    assert main(["index", str(tmp_path / "*.tar")]) == 0
    with Server(tmp_path) as server:
        assert shapes(page["streamed"](server.url)) == [[(len(jpeg()),), (1,)]] * 3
