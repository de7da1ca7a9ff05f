"""The code on the pages about arrays, tables and COCO runs, and prints what they say."""

import re

from qa.support import ROOT
from qa.support.datasets.arrays import write_examples
from qa.support.stored import cache  # noqa: F401


def printed(page, folder, monkeypatch, capsys):
    write_examples(folder)
    monkeypatch.chdir(folder)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    exec(code, {})
    return capsys.readouterr().out.splitlines(), re.findall(r"print\(.*\)  # (.*)", code)


def test_arrays_page(tmp_path, monkeypatch, capsys):
    lines, promised = printed("arrays.md", tmp_path, monkeypatch, capsys)
    assert len(lines) == 4 and lines == promised


def test_files_page(tmp_path, monkeypatch, capsys):
    lines, promised = printed("files.md", tmp_path, monkeypatch, capsys)
    assert len(lines) == 4 and lines == promised


def test_coco_page(tmp_path, monkeypatch, capsys):
    assert printed("coco.md", tmp_path, monkeypatch, capsys)[0] == ["4 4 (4, 1)", "3 4 (3, 1)"]
