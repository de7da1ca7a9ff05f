import json
import os
import subprocess
import sys

import pytest

import pipeflow
import pipeflow.cli
from pipeflow.cli import main
from qa.support import ROOT


def command(*arguments, path=(), **options):
    paths = [*path, ROOT, ROOT / "operators", ROOT / "plugins"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run([sys.executable, "-m", "pipeflow", *arguments], env=environment, **options)


POLICIES = ("auto_augment", "rand_augment", "trivial_augment_wide")


def exported(namespace):
    for name in namespace.__all__:
        member = getattr(namespace, name)
        yield from [name] if callable(member) else (f"{name}.{inner}" for inner in exported(member))


def test_json_lists_every_exported_operator():
    from pipeflow import fn

    listed = {entry["name"]: entry for entry in json.loads(command("ops", "--json").stdout)}
    assert set(listed) == set(exported(fn)) | {f"auto_aug.{name}" for name in POLICIES}
    assert listed["decoders.image"]["backends"] == ["cpu", "gpu"]
    assert listed["readers.file"]["backends"] == ["cpu"]
    assert listed["flip"]["inputs"] == ["images"]
    assert "vertical" in listed["flip"]["arguments"]


@pytest.mark.parametrize("flags", [[], ["--json"], ["--markdown"]])
def test_every_format_has_the_policies(capsys, flags):
    assert main(["ops", *flags]) == 0
    text = capsys.readouterr().out
    assert all(f"auto_aug.{name}" in text for name in POLICIES) and "fn.auto_aug." not in text


def test_table_has_back_ends_and_summary(capsys):
    assert main(["ops"]) == 0
    assert "flip cpu gpu Mirror images, clips or volumes." in [
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines()
    ]


@pytest.mark.parametrize("name", ["random_resized_crop", "fn.random_resized_crop"])
def test_name_gives_signature_and_docstring(capsys, name):
    assert main(["ops", name]) == 0
    text = capsys.readouterr().out
    assert text.startswith("fn.random_resized_crop(\n    images,\n    /,\n    *,\n    size,\n")
    assert "    random_area=(0.08, 1.0),\n" in text
    assert "    interp_type=None,\n" in text
    assert "num_attempts: Draws to try" in text


def test_a_default_from_types_is_shown_as_it_is_written(capsys):
    assert main(["ops", "crop_mirror_normalize"]) == 0
    assert "    dtype=types.FLOAT,\n" in capsys.readouterr().out


def test_unknown_name_suggests_one(capsys):
    assert main(["ops", "resise"]) == 1
    out, err = capsys.readouterr()
    assert (out, err) == ("", "pipeflow ops: there is no operator 'resise'. Did you mean 'resize'?\n")


def test_plugins_are_listed_and_a_broken_one_is_named(tmp_path):
    (tmp_path / "sound.py").write_text(
        "from pipeflow.graph.registry import operator\n"
        "@operator(name='extra.same')\n"
        "def same(data, /):\n"
        "    'Change nothing.'\n"
        "    return data\n"
    )
    (tmp_path / "unsound.py").write_text("raise RuntimeError('out of order')")
    (metadata := tmp_path / "extra-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[pipeflow.operators]\nbad = unsound\ngood = sound\n")
    result = command("ops", "--json", path=[tmp_path])
    assert result.returncode == 0
    assert {"extra.same", "resize"} <= {entry["name"] for entry in json.loads(result.stdout)}
    assert "'bad' failed to load: RuntimeError: out of order" in result.stderr


def test_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        result = command("ops", stdout=closed)
    assert (result.returncode, result.stderr) == (141, "")


def test_version_and_usage():
    assert command("--version").stdout == f"pipeflow {pipeflow.__version__}\n"
    result = command()
    assert result.returncode == 2
    assert "{demo,ops,doctor," in result.stderr


def test_doctor_decides_the_exit_status(monkeypatch):
    monkeypatch.setattr("pipeflow.cli.doctor.run", lambda options: 3)
    assert main(["doctor"]) == 3
