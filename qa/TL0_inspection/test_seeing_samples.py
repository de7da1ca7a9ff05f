"""`sample`, `preview`, the drawn graph, and the commands around them."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from pipeflow import GraphError, Loader, Pipeline, SampleError, fn, pipeline_def, samplers
from pipeflow.cli import main
from pipeflow.inspection import panels, preview
from qa.support.conformance import assert_same, make_folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("seeing"))


@pipeline_def(batch_size=2, num_threads=2, seed=5)
def training(root, mix=False, **reader):
    encoded, labels = fn.readers.file(file_root=root, random_shuffle=True, **reader)
    images = fn.flip(fn.resize(fn.decoders.image_random_crop(encoded), size=8), horizontal=fn.random.coin_flip())
    images, labels = fn.mixup(images, fn.one_hot(labels, num_classes=3)) if mix else (images, labels)
    return {"image": images, "label": labels}


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("sampler", [None, samplers.ContiguousShards()])
def test_sample_is_what_any_rank_got(root, mix, sampler):
    loaders = [Loader(training(root, mix, shard_id=rank, num_shards=2, sampler=sampler)) for rank in range(2)]
    seen = {}
    for loader in loaders * 2:
        for batch in loader:
            seen |= {(i, loader.info.epoch): batch["image"][row] for row, i in enumerate(loader.info.indices.tolist())}
    assert len(seen) == 14
    assert_same([loaders[0].pipe.sample(*key)["image"] for key in seen], list(seen.values()))


def test_sample_follows_a_loaded_states_seed(root):
    first, resumed = Loader(training(root, seed=None)), Loader(training(root, seed=None))
    resumed.load_state_dict(first.state_dict())
    next(iter(resumed))
    batch = next(iter(first))
    assert_same([resumed.pipe.sample(first.info.indices[0])["image"]], [batch["image"][0]])


def test_what_cannot_be_sampled(root, tmp_path):
    with pytest.raises(IndexError, match="no sample 7"):
        training(root).sample(7)
    with pytest.raises(IndexError, match="does not draw"):
        training(root, sampler=samplers.Indices([1, 2])).sample(0)
    (make_folder(tmp_path) / "class0/0.jpg").write_text("<html>")
    with pytest.raises(SampleError, match=r"0\.jpg"):
        training(tmp_path).sample(0)
    with Pipeline(1) as pipe:
        pipe.set_outputs(fn.external_source([[1]]))
    with pytest.raises(GraphError, match="external"):
        pipe.sample(0)


@pytest.fixture
def cells(monkeypatch):
    """What a preview shows, by operator: a list with the cell of each output and sample."""
    shown, original = {}, preview._cell

    def noting(graph, recorder, value, *rest):
        shown.setdefault(value.node.origin.operator, []).append(cell := original(graph, recorder, value, *rest))
        return cell

    monkeypatch.setattr(preview, "_cell", noting)
    return shown


def test_preview_shows_each_call_with_its_draws(root, cells):
    pipe = training(root, batch_size=7)
    sheet = pipe.preview(3)
    assert sheet._repr_png_().startswith(b"\x89PNG")
    assert list(cells) == ["readers.file", "decoders.image_random_crop", "resize", "random.coin_flip", "flip"]
    images = pipe.run()["image"].as_array()
    for cell, coin, image in zip(cells["flip"], cells["random.coin_flip"], images, strict=False):
        assert cell.lines == ["8 x 8 x 3", f"horizontal = {coin.lines[0]}"]
        assert_same([np.array(cell.picture)[::21, ::21]], [image], tolerance=1)


def test_boxes_follow_their_image(cells):
    image = np.zeros((panels.SIZE, panels.SIZE, 3), np.uint8)

    @pipeline_def(batch_size=8, seed=1)
    def flipped():
        images = fn.external_source(lambda: [image] * 8, layout="HWC")
        boxes, coin = fn.external_source(lambda: np.float32([[[0.125, 0.25, 0.25, 0.75]]] * 8)), fn.random.coin_flip()
        return fn.flip(images, horizontal=coin), fn.bb_flip(boxes, horizontal=coin, ltrb=True)

    flipped().preview(8)
    lefts = [np.array(cell.picture).any(axis=(0, 2)).argmax() for cell in cells["flip"]]
    assert lefts == [126 if coin.lines == ["1"] else 21 for coin in cells["random.coin_flip"]] and len(set(lefts)) == 2


def previewed_boxes(boxes, graph):
    @pipeline_def(batch_size=len(boxes))
    def annotated():
        black = [np.zeros((panels.SIZE, panels.SIZE, 3), np.uint8)] * len(boxes)
        images, corners = fn.external_source(lambda: (black, np.float32(boxes)), num_outputs=2, layout=["HWC", ""])
        return graph(images, corners)

    annotated().preview()


def outline(cell):
    return cell.picture.getbbox(), cell.lines[1]


def test_boxes_follow_a_step_that_is_not_random(cells):
    previewed_boxes([[[0.125, 0.25, 0.25, 0.75]]], lambda x, boxes: (fn.flip(x), fn.bb_flip(boxes, ltrb=True)))
    assert outline(cells["external_source"][0]) == ((21, 42, 43, 127), "boxes as ltrb in fractions")
    assert outline(cells["flip"][0]) == ((126, 42, 148, 127), "boxes as ltrb in fractions")


def test_a_box_that_could_be_corners_has_the_format_of_the_other_samples(cells):
    previewed_boxes([[[10, 20, 30, 40]], [[100, 100, 5, 5]]], lambda *both: both)
    assert outline(cells["external_source"][0]) == ((10, 20, 41, 61), "boxes as xywh in pixels")


def test_preview_with_branches_a_bad_file_and_a_source_that_it_must_not_use_up(tmp_path, cells):
    (make_folder(tmp_path) / "class0/1.png").write_text("<html>")

    @pipeline_def(batch_size=4, on_error="skip")
    def branching():
        images, odd = fn.decoders.image(fn.readers.file(file_root=tmp_path)[0]), fn.external_source(source)
        return fn.cond(odd & 1, fn.flip, lambda images: images, images), odd

    source = iter(np.arange(40).reshape(10, 4))
    (pipe := branching()).preview()
    assert [cell.picture is not None for cell in cells["flip"]] == [False, False, False, True]
    with pytest.warns(UserWarning, match="skipped"):
        assert pipe.run()[1].as_array().tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("sample", "layout", "size"),
    [
        (np.zeros((3, 20, 40), np.float16), "CHW", (168, 84)),
        (np.zeros((5, 20, 10, 3), np.uint8), "FHWC", (84, 168)),
        (np.full((5, 20, 10), np.nan), "DHW", (84, 168)),
        (np.eye(12, dtype=np.int64), "HW", (168, 168)),
        (np.ones((300, 80), np.float32), "tf", (168, 105)),
        (np.zeros(1000, np.int16), "", (168, 61)),
        (np.zeros((16000, 1), np.float32), "", (168, 61)),
        (np.zeros((16000, 2), np.int16), "", (168, 61)),
        (np.zeros((300, 2), np.float32), "", None),
        (np.zeros((0, 4), np.float32), "", None),
        (np.zeros((0, 9, 3), np.uint8), "HWC", None),
    ],
)
def test_panels(sample, layout, size):
    assert getattr(panels.picture(sample, layout), "size", None) == size


def test_numbers():
    assert panels.as_text(np.float32([0.12345, 12.34, 1280, 3e9, np.nan])) == "0.123, 12.3, 1280, 3e+09, nan"


def test_a_masks_classes_get_colours_of_their_own():
    colours = np.array(panels.picture(np.uint8([[0, 1, 2, 3, 4, 5]] * 6), "HW"))[0]
    assert len(np.unique(colours, axis=0)) == 6 and np.ptp(colours, axis=1).max() > 150


def test_the_graph_is_drawn(root):
    dot, mermaid = (training(root).explain(kind) for kind in ("dot", "mermaid"))
    assert re.findall(r"n(\d) -> n(\d)", dot) == re.findall(r"n(\d) -\S+.*\| n(\d)", mermaid)
    assert re.findall(r"n(\d) -> n(\d)", dot) == [("1", "2"), ("1", "4"), ("2", "4"), ("3", "4")]
    assert "decoders.image_random_crop + resize + flip" in dot
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg"], input=dot, text=True, capture_output=True, check=True)


SCRIPT = """
import argparse
from pipeflow import fn, pipeline_def

argparse.ArgumentParser().parse_args()

@pipeline_def(batch_size=2)
def images(root, side=5):
    return fn.resize(fn.decoders.image(fn.readers.file(file_root=root)[0]), size=side)

if __name__ == "__main__":
    raise SystemExit("training must not start")
"""


def test_commands(root, tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    target = f"{script}:images", str(root)
    assert main(["explain", *target, "batch_size=3", "side=(4, 6)"]) == 0
    assert "batch size 3" in capsys.readouterr().out
    assert main(["profile", *target, "--seconds", "0.01", "--trace", str(tmp_path / "trace.json")]) == 0
    assert "bottleneck" in capsys.readouterr().out and (tmp_path / "trace.json").exists()
    assert main(["preview", *target, "--output", str(tmp_path / "sheet.png")]) == 0
    assert Image.open(tmp_path / "sheet.png").height > 2 * panels.SIZE
    for arguments, complaint in ((target[:1], "'root'"), ([f"{script}:nothing"], "'nothing'"), (["a.py:b"], "a.py")):
        assert main(["profile", *arguments]) == 1
        assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    ["preview --samples 0", "preview --output a.txt", "profile --seconds inf", "profile --trace nowhere/trace.json"],
)
def test_a_bad_option_is_refused_before_the_script_runs(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*words.split(), "train.py:images"])
    assert f"argument {words.split()[1]}" in capsys.readouterr().err
