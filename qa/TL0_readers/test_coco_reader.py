"""The COCO reader against pycocotools, and on the files that people have."""

import copy
import json

import fsspec
import numpy as np
import pytest
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO

from pipeflow import fn
from pipeflow.errors import DatasetError, GraphError
from pipeflow_operators.readers.coco import annotations
from qa.support.conformance import assert_same
from qa.support.reading import as_lists, as_texts, pipeline, read, read_skipping
from qa.support.stored import cache  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # pycocotools'

REAL = ["polygons/instances.json", "pixelwise/instances.json", "datumaro/person_keypoints_val.json"]
DOCUMENT = {
    "images": [
        {"id": 9, "file_name": "b.jpg", "width": 10, "height": 5},
        {"id": 3, "file_name": "c.jpg", "width": 10, "height": 20},
        {"id": 5, "file_name": "a.jpg", "width": 10, "height": 10},
    ],
    "categories": [{"id": 7}, {"id": 2}],
    "annotations": [
        {"id": 1, "image_id": 9, "category_id": 2, "bbox": [1, 1, 4, 3], "keypoints": [5, 1, 2, 0, 0, 0]},
        {"id": 2, "image_id": 5, "category_id": 7, "bbox": [2, 2, 5, 5], "iscrowd": 1},
        {"id": 3, "image_id": 9, "category_id": 7, "bbox": [0, 0, 0.05, 3]},
        {"id": 4, "image_id": 9, "category_id": 7, "bbox": [-0.5, 1, 2, 4.5], "keypoints": [1, 2, 1]},
    ],
}


@pytest.fixture
def coco(tmp_path):
    """Makes the graph that reads `DOCUMENT`, after `change`. Each image's content is its name."""

    def graph(change=lambda document: None, **arguments):
        change(document := copy.deepcopy(DOCUMENT))
        (tmp_path / "coco.json").write_text(json.dumps(document))
        for name in "abc":
            (tmp_path / f"{name}.jpg").write_text(name)
        return lambda: fn.readers.coco(annotations_file=tmp_path / "coco.json", **arguments)

    return graph


def real(data, name, **arguments):
    """What pipeflow reads, pycocotools' index, and each image with its annotations."""
    path = data / "coco" / name
    root = path.parent / "images" if (path.parent / "images").is_dir() else path.parent
    arguments |= {"file_root": root, "annotations_file": path, "clip_boxes": False, "size_threshold": 0}
    index = COCO(path)
    images = [(index.imgs[key], index.imgToAnns[key]) for key in sorted(index.imgs)]
    outputs = read(lambda: fn.readers.coco(**arguments))
    assert [sample.tobytes() for sample in outputs[0]] == [(root / i["file_name"]).read_bytes() for i, _ in images]
    return outputs[1:], index, images


@pytest.mark.parametrize("name", REAL)
def test_boxes_labels_and_polygons_are_those_of_pycocotools(data, name):
    switches = {"polygon_masks": True, "image_ids": True, "keypoints": True, "crowd_flags": True}
    outputs, _, images = real(data, name, avoid_class_remapping=True, **switches)
    for (image, objects), *sample in zip(images, *outputs, strict=True):
        boxes, labels, polygons, vertices, image_id, points, crowds = sample
        assert_same([boxes], [np.array([o["bbox"] for o in objects], np.float32).reshape(-1, 4)])
        assert (labels.tolist(), image_id.tolist()) == ([o["category_id"] for o in objects], [image["id"]])
        assert crowds.tolist() == [bool(o.get("iscrowd")) for o in objects]
        assert [each.ravel().tolist() for each in points] == [o.get("keypoints", []) for o in objects]
        outlines = [(n, o["segmentation"]) for n, o in enumerate(objects) if isinstance(o["segmentation"], list)]
        expected = [(n, np.float32(outline).tolist()) for n, several in outlines for outline in several]
        assert [(n, vertices[first:end].ravel().tolist()) for n, first, end in polygons] == expected


@pytest.mark.parametrize("name", REAL)
def test_pixel_masks_are_those_of_pycocotools(data, name):
    (_, labels, masks), index, images = real(data, name, pixelwise_masks=True)
    for (image, objects), sample_labels, mask in zip(images, labels, masks, strict=True):
        expected = np.zeros((image["height"], image["width"]), np.int32)
        for entry, label in zip(objects, sample_labels, strict=True):
            if isinstance(outlines := entry["segmentation"], list):  # pycocotools takes two vertices for a box
                entry["segmentation"] = [outline for outline in outlines if len(outline) > 4]
            if entry["segmentation"]:
                expected = np.maximum(expected, index.annToMask(entry) * label)
        assert_same([mask], [expected[..., None]])
    assert any(mask.any() for mask in masks)


def test_run_lengths_of_noise_and_damaged_ones(coco):
    noise = np.asfortranarray(np.random.default_rng(0).random((300, 200)) < np.linspace(-1, 2, 200), np.uint8)
    counts = mask_tools.encode(noise)["counts"].decode()

    def graph(text):
        def change(document):
            document["images"][2] |= {"height": 300, "width": 200}
            document["annotations"][1]["segmentation"] = {"size": [300, 200], "counts": text}

        return coco(change, pixelwise_masks=True)

    assert_same([read(graph(counts))[3][1]], [noise[..., None].astype(np.int32)])
    for damaged in (counts[:-5], counts + "55", "o" * 20, "é" + counts, "@" + counts):
        outputs, reasons = read_skipping(graph(damaged))
        assert as_texts(outputs[0]) == ["c", "b"] and "damaged" in reasons["a.jpg"]


def test_defaults(coco):
    names, boxes, labels = read(coco())
    assert as_texts(names) == ["c", "a", "b"]
    assert boxes[0].shape == (0, 4)
    assert as_lists(boxes) == [[], [[2, 2, 5, 5]], [[1, 1, 4, 3], [0, 1, 1.5, 4]]]
    assert as_lists(labels) == [[], [1], [2, 1]]
    with pipeline(coco()) as pipe:
        assert next(iter(pipe.program.datasets.values())).bucket_keys.tolist() == [0.5, 1, 2]
    pipe.close()


def test_options(coco):
    arguments = {"ltrb": True, "ratio": True, "clip_boxes": False, "skip_empty": True, "include_iscrowd": False}
    names, boxes, labels, points = read(coco(**arguments, avoid_class_remapping=True, keypoints=True))
    assert (as_texts(names), as_lists(labels)) == (["b"], [[2, 7]])
    assert_same(boxes, [np.float32([[0.1, 0.2, 0.5, 0.8], [-0.05, 0.2, 0.15, 1.1]])], 1e-7)
    assert_same(points, [np.float32([[[0.5, 0.2, 2], [0, 0, 0]], [[0.1, 0.4, 1], [0, 0, 0]]])], 1e-7)
    names, _, labels = read(coco(images=["b.jpg", "a.jpg", "b.jpg"], size_threshold=3))
    assert (as_texts(names), as_lists(labels)) == (["b", "a", "b"], [[2], [1], [2]])


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        (str, np.int32([[3], [5], [9]])),
        (float, np.int32([[3], [5], [9]])),
        (lambda key: key + 2**40, np.int64([[3], [5], [9]]) + 2**40),
        (lambda key: "é" * key, [np.frombuffer("é".encode() * key, np.uint8) for key in (3, 5, 9)]),
    ],
)
def test_ids_of_any_kind(coco, rename, expected):
    def change(document):
        for entry in (*document["images"], *document["categories"], *document["annotations"]):
            entry |= {key: rename(value) for key, value in entry.items() if key.endswith("id")}

    _, _, labels, ids = read(coco(change, image_ids=True))
    assert as_lists(labels) == [[], [1], [2, 1]]
    assert_same(ids, list(expected))


def test_no_annotations_and_images_that_share_a_file(coco):
    _, boxes, _, masks = read(coco(lambda document: document.pop("annotations"), pixelwise_masks=True))
    assert [sample.shape for sample in boxes] == [(0, 4)] * 3 and not any(mask.any() for mask in masks)
    assert read(coco(lambda document: document.pop("annotations"), polygon_masks=True))[3][0].shape == (0, 3)
    names, _, labels = read(coco(lambda document: document["images"][0].update(file_name="a.jpg")))
    assert (as_texts(names), as_lists(labels)) == (["c", "a", "a"], [[], [1], [2, 1]])
    with pytest.warns(UserWarning, match="3 annotations belong to no listed image"):
        assert as_lists(read(coco(lambda document: document["images"].pop(0)))[2]) == [[], [1]]


def annotation(**entries):
    return lambda document: document["annotations"][1].update(entries)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (annotation(category_id=4), {}, "annotation 2: its category, 4, is not among"),
        (annotation(bbox=[1, 2, 3]), {}, "annotation 2: bbox must be four"),
        (annotation(bbox=[1, 2, 3, float("nan")]), {}, "annotation 2: bbox must be four finite"),
        (lambda document: document["annotations"][1].pop("bbox"), {}, 'annotation 2: it has no "bbox"'),
        (annotation(segmentation=[[1, 2, 3]]), {"polygon_masks": True}, "annotation 2: a polygon must be pairs"),
        (annotation(segmentation=[[0, 0, 1e9, 0, 1, 1]]), {"pixelwise_masks": True}, "annotation 2: a polygon"),
        (annotation(segmentation={"size": [4, 4], "counts": [16]}), {"pixelwise_masks": True}, "has the size"),
        (annotation(segmentation={"size": [10, 10], "counts": [16]}), {"pixelwise_masks": True}, "do not add up"),
        (annotation(keypoints=[1, 2]), {"keypoints": True}, "annotation 2: keypoints must be triples"),
        (lambda document: document["images"][0].update(id=3), {}, "image 3: another image has the same id"),
        (lambda document: document["images"][0].pop("width"), {"ratio": True}, "has none for b.jpg"),
        (lambda document: document.pop("images"), {}, "lists no images"),
        (annotation(), {"images": ["z.jpg"]}, "has no image 'z.jpg'"),
        (annotation(), {"skip_empty": True, "size_threshold": 99}, "leaves no image"),
    ],
)
def test_mistakes_are_named(coco, change, arguments, message):
    with pytest.raises(DatasetError, match=message):
        read(coco(change, **arguments))


def test_json_as_it_is_saved(coco, tmp_path):
    graph, text = coco(), json.dumps(DOCUMENT | {"info": "é"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "coco.json").write_bytes(text.encode(encoding))
        assert as_lists(read(graph)[2]) == [[], [1], [2, 1]]
    (tmp_path / "coco.json").write_text(text[:99])
    with pytest.raises(DatasetError, match=r"coco\.json is not valid JSON: .* line \d"):
        read(graph)
    with pytest.raises(GraphError, match="not both"):
        read(coco(polygon_masks=True, pixelwise_masks=True))


def test_the_json_is_parsed_once_and_a_missing_image_costs_one_sample(coco, tmp_path, monkeypatch):
    read(coco())
    monkeypatch.setattr(annotations, "parse", None)
    (tmp_path / "a.jpg").unlink()
    outputs, reasons = read_skipping(lambda: fn.readers.coco(annotations_file=tmp_path / "coco.json", ltrb=True))
    assert as_lists(outputs[2]) == [[], [2, 1]] and list(reasons) == ["a.jpg"]


def test_names_written_on_other_systems(coco, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "\u00e9.jpg").write_text("found")
    graph = coco(lambda document: document["images"][0].update(file_name="in\\e\u0301.jpg"))
    assert as_texts(read(graph)[0]) == ["c", "a", "found"]


def test_urls(coco, tmp_path):
    coco()
    fsspec.filesystem("memory").pipe({f"/coco{path}": path.read_bytes() for path in tmp_path.iterdir()})
    names, _, labels = read(lambda: fn.readers.coco(annotations_file=f"memory://coco{tmp_path}/coco.json"))
    assert (as_texts(names), as_lists(labels)) == (["c", "a", "b"], [[], [1], [2, 1]])
