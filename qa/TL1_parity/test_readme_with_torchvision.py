import re
import subprocess
import sys

from qa.support import ROOT


def test_the_readme_runs_on_the_data_that_it_makes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "README.md").read_text()
    script, *arguments = re.search(r"^python (docs/[^#]*)", page, re.MULTILINE)[1].split()
    subprocess.run([sys.executable, ROOT / script, *arguments], check=True)
    with_torchvision, as_a_pipeline = re.findall(r"```py\w*\n(.*?)```", page, re.DOTALL)
    for block in (with_torchvision, as_a_pipeline):
        exec(block, {})
        assert capsys.readouterr().out.startswith("torch.Size([64, 3, 224, 224]) torch.Size([64])")
