import re
import shutil

import numpy as np
import pytest

from pipeflow.cli import demo, main


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """Stop after a number of steps, however fast the machine is."""
    monkeypatch.setattr(demo, "_SECONDS", 0)
    monkeypatch.setattr(demo, "_MOST_SECONDS", 120)


def held_out(output):
    accuracy, count = re.search(r"Held-out accuracy: ([\d.]+)% on (\d+) images", output).groups()
    return float(accuracy), int(count)


def test_learns_generated_images(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    accuracy, count = held_out(output)
    assert accuracy > 85
    assert count == 120
    assert re.search(r"Speed: [1-9][\d,]* images/s", output)
    assert output.count(" loss ") >= 2


def test_shuffled_labels_score_no_better_than_guessing(tmp_path, capsys):
    demo.generate(tmp_path, per_class=100)
    rng = np.random.default_rng(0)
    for n, path in enumerate(sorted(tmp_path.glob("*/*.jpg"))):
        path.rename(tmp_path / rng.choice(demo.PATTERNS) / f"{rng.integers(1 << 60)}-{n}.jpg")
    assert main(["demo", str(tmp_path)]) == 0
    assert held_out(capsys.readouterr().out)[0] < 45


def test_each_bad_file_is_skipped_with_one_warning(tmp_path, capsys):
    demo.generate(tmp_path, per_class=20)
    (tmp_path / "empty class").mkdir()
    trained_on, evaluated = tmp_path / "grid" / "0000.jpg", tmp_path / "rows" / "0001.jpg"
    trained_on.write_bytes(trained_on.read_bytes()[:900])
    evaluated.write_text("<html>")
    assert main(["demo", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert re.findall(r"warning: skipped (.*?): ", err) == [str(trained_on), str(evaluated)]
    assert "80 files in 4 classes, 16 of them held out" in out
    assert held_out(out)[1] == 15


def test_one_image_per_class_is_not_called_held_out(tmp_path, capsys):
    demo.generate(tmp_path, per_class=1)
    assert main(["demo", str(tmp_path)]) == 0
    assert re.match(r"Training accuracy .* on 4 images", capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "No such file or directory"),
        ([], "one sub-folder per class"),
        (["a.jpg", "b.jpg"], "one sub-folder per class"),
        (["a/1.wav", "b/1.txt"], "no images"),
        (["a/1.jpg", "a/2.jpg"], "at least two classes"),
        (["a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"], "the file is empty"),
    ],
)
def test_wrong_folder_is_explained(tmp_path, capsys, files, message):
    for name in files or ():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    if files is None:
        shutil.rmtree(tmp_path)
    assert main(["demo", str(tmp_path)]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("pipeflow demo: ")
    assert message in last_line
    assert str(tmp_path) in last_line


def test_file_instead_of_folder(capsys):
    assert main(["demo", __file__]) == 1
    assert "Not a directory" in capsys.readouterr().err
