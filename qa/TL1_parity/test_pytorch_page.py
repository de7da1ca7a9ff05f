import re

from pipeflow.cli.demo import generate
from qa.support import ROOT


def test_the_page_runs(tmp_path, monkeypatch, capsys):
    generate(tmp_path / "imagenet" / "train", per_class=5)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pytorch.md").read_text(), re.DOTALL)), {})
    assert "decoders.image + RandomResizedCrop" in capsys.readouterr().out
