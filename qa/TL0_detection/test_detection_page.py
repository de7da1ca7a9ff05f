"""The code of docs/detection.md runs, and prints what its comments say."""

import json
import re

from PIL import Image

from qa.support import ROOT
from qa.support.conformance import picture


def write_coco(folder):
    """Six images, of which two have no object."""
    (folder / "images").mkdir(parents=True)
    images, annotations = [], []
    for n in range(6):
        Image.fromarray(picture(60 + n, 90 - n)).save(folder / "images" / f"{n}.jpg")
        images.append({"id": n, "file_name": f"{n}.jpg", "height": 60 + n, "width": 90 - n})
        for x in (5, 40)[: n % 3]:
            marks = {"bbox": [x, 10, 30, 40], "segmentation": [[x, 10, 70, 10, x, 50]], "keypoints": [x, 20, 2] * 17}
            annotations.append({"id": len(annotations), "image_id": n, "category_id": 1, "iscrowd": 0, **marks})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "person"}]}
    (folder / "annotations.json").write_text(json.dumps(content))


def test_the_page(tmp_path, monkeypatch, capsys):
    write_coco(tmp_path / "coco")
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "detection.md").read_text(), re.DOTALL))
    exec(code, {})
    promised = re.findall(r"^print.*  # (.*[)\]])", code, re.MULTILINE)
    assert len(promised) == 3 and capsys.readouterr().out.splitlines() == promised
