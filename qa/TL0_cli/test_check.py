"""`pipeflow check` on a folder with one of everything."""

import json
import sys

import pytest
from PIL import Image

from pipeflow.cli import main
from qa.support.conformance import picture
from qa.support.imaging import exif


@pytest.fixture
def folder(tmp_path):
    image = Image.fromarray(picture(40, 50))
    for name in ("cats", "dogs/deep", "empty", ".hidden"):
        (tmp_path / name).mkdir(parents=True)
    for n in range(70):
        image.save(tmp_path / "cats" / f"{n}.jpg")
    image.save(tmp_path / "dogs/deep/png.JPG", "PNG")
    image.convert("CMYK").save(tmp_path / "dogs/cmyk.jpg")
    image.convert("L").resize((3, 40)).save(tmp_path / "dogs/thin.png")
    image.save(tmp_path / "loose.webp", exif=exif(6))
    (tmp_path / "dogs/half.jpg").write_bytes((tmp_path / "cats/0.jpg").read_bytes()[:900])
    (tmp_path / "empty/page\033[2J.jpg").write_text("<html>")
    for name in ("dogs/notes.txt", ".hidden/x.jpg"):
        (tmp_path / name).touch()
    return tmp_path


def test_everything_is_counted(folder, capsys):
    assert main(["check", str(folder), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["files"] == 76
    assert report["formats"] == {"JPEG": 71, "PNG": 2, "WEBP": 1}
    assert report["classes"] == {"cats": 70, "dogs": 3, "empty": 0, "": 1}
    assert list(report["bad"]) == ["dogs/half.jpg", "empty/page\033[2J.jpg"]
    assert report["ignored"] == ["dogs/notes.txt"]
    assert report["odd"] == {
        "CMYK": ["dogs/cmyk.jpg"],
        "PNG under another format's name": ["dogs/deep/png.JPG"],
        "grey": ["dogs/thin.png"],
        "turned by EXIF, which boxes and masks may not follow": ["loose.webp"],
        "with a side under 16 pixels": ["dogs/thin.png"],
    }


def test_the_text_and_the_progress_bar(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["check", str(folder)])
    out, err = capsys.readouterr()
    assert "2 bad" in out and "dogs/half.jpg: " in out and "\033" not in out
    assert "64 of 76" in err
    assert main(["check", str(folder / "cats")]) == 0
    assert main(["check", str(folder / "cats"), "--max-pixels", "1999"]) == 1
    assert "70 bad" in capsys.readouterr().out


def test_a_folder_of_nothing_but_bad_files(tmp_path, capsys):
    for n in range(130):
        (tmp_path / f"{n}.png").touch()
    assert main(["check", str(tmp_path), "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["bad"]) == 130


def test_no_images(tmp_path, capsys):
    assert main(["check", str(tmp_path)]) == main(["check", str(tmp_path / "missing")]) == 1
    assert "no images" in (err := capsys.readouterr().err) and "not a folder" in err


def test_photos_that_the_reader_leaves_out_are_checked_and_named(tmp_path, capsys):
    (tmp_path / "cats").mkdir()
    for name in ("a.jpg", "b.jfif"):
        Image.fromarray(picture(40, 50)).save(tmp_path / "cats" / name, "JPEG")
    assert main(["check", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["files"] == 2
    assert report["odd"] == {"left out by readers.file unless file_filters names their endings": ["cats/b.jfif"]}
