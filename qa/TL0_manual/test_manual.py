"""The tutorial does what it says, the API's pages follow the docstrings, and the index misses no page."""

import re

import pytest

from pipeflow import Loader, SampleWarning, fn, pipeline_def
from qa import api_pages
from qa.support import ROOT

DOCS = ROOT / "docs"


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL))
    with pytest.warns(SampleWarning, match="circle/0.jpg"):
        exec(code, {})
    accuracy, *_, left, read, bad = capsys.readouterr().out.splitlines()
    assert int(accuracy.removesuffix(" of 90 correct")) >= 80
    assert (left, read, bad) == ("568 of 600 were left", "599 were read", f"{tmp_path}/shapes/train/circle/0.jpg")


def test_the_guides_example_of_a_short_last_step():
    @pipeline_def(batch_size=4)
    def numbers(rank):
        return fn.readers.dataset(list(range(9)), shard_id=rank, num_shards=2)

    assert sorted([len(batch) for batch in Loader(numbers(rank))] for rank in range(2)) == [[3, 1], [3, 2]]


@pytest.mark.parametrize("name", api_pages.PAGES)
def test_an_api_page_is_current(name):
    assert (DOCS / name).read_text() == api_pages.page(name), "run `make generated`"


def test_arguments_become_a_table():
    def documented():
        """Do it.

        Args:
            size: How large,
                in pixels: at least 1.
            seed: A key.

        More.
        """

    table = "| Argument | Meaning |\n|---|---|\n| `size` | How large, in pixels: at least 1. |\n| `seed` | A key. |"
    assert api_pages.prose(documented) == f"Do it.\n\n{table}\n\nMore."


def test_the_index_links_every_page():
    linked = set(re.findall(r"\]\(([\w/-]+\.md)\)", (DOCS / "README.md").read_text()))
    assert {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")} - linked == {"README.md"}
