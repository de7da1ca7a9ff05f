"""The code on the pages about arrays, tables and COCO runs, and prints what they say."""

import re

from qa.support import ROOT
from qa.support.datasets.arrays import write_examples
from qa.support.files import write_tree
from qa.support.stored import cache  # noqa: F401


def printed(page, folder, monkeypatch, capsys, then=""):
    write_examples(folder)
    monkeypatch.chdir(folder)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    exec(f"{code}\n{then}", {})
    return capsys.readouterr().out.splitlines(), re.findall(r"print\(.*\)  # (.*)", code)


def test_arrays_page(tmp_path, monkeypatch, capsys):
    lines, promised = printed("arrays.md", tmp_path, monkeypatch, capsys)
    assert len(lines) == 4 and lines == promised


def test_files_page(tmp_path, monkeypatch, capsys):
    write_tree(tmp_path, {"pairs/images/a.jpg": "image", "pairs/masks/a.png": "mask"})
    then = "print([bytes(batch[0]) for batch in next(iter(Loader(segmentation('pairs'))))])"
    (*lines, pair), promised = printed("files.md", tmp_path, monkeypatch, capsys, then)
    assert len(lines) == 4 and lines == promised and pair == "[b'image', b'mask']"


def test_coco_page(tmp_path, monkeypatch, capsys):
    assert printed("coco.md", tmp_path, monkeypatch, capsys)[0] == ["4 4 (4, 1)", "3 4 (3, 1)"]
