import re
import subprocess
import sys

from qa.support import ROOT


def test_the_readme_runs_on_the_data_that_it_makes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "README.md").read_text()
    script, *arguments = re.search(r"^python (docs/[^#]*)", page, re.MULTILINE)[1].split()
    subprocess.run([sys.executable, ROOT / script, *arguments], check=True)
    for block, labels in zip(re.findall(r"```py\w*\n(.*?)```", page, re.DOTALL), ["[64]", "[64, 1]"], strict=True):
        exec(block, {})
        assert capsys.readouterr().out.startswith(f"torch.Size([64, 3, 224, 224]) torch.Size({labels})")
