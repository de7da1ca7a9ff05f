"""`readers.coco`, `readers.numpy` and `decoders.numpy` beside DALI's."""

import numpy as np
import pytest

import pipeflow
from qa.support.conformance import assert_same

dali = pytest.importorskip("nvidia.dali")


def one_epoch(library, graph):
    """Each output's layout and samples."""

    @library.pipeline_def(batch_size=1, num_threads=1, device_id=None)
    def define():
        outputs = graph(library.fn)
        return tuple(outputs) if isinstance(outputs, list | tuple) else outputs

    pipe = define()
    pipe.build()
    samples = [[(batch.layout(), np.array(batch[0])) for batch in pipe.run()] for _ in range(pipe.epoch_size("reader"))]
    return [(output[0][0], [sample for _, sample in output]) for output in zip(*samples, strict=True)]


def assert_parity(graph, ours=None, tolerance=0):
    found, expected = one_epoch(pipeflow, ours or graph), one_epoch(dali, graph)
    for (our_layout, our_samples), (layout, samples) in zip(found, expected, strict=True):
        assert our_layout == layout
        assert_same(our_samples, samples, tolerance)


def coco(data, folder, **arguments):
    paths = {"file_root": f"{data}/coco/{folder}/images", "annotations_file": f"{data}/coco/{folder}/instances.json"}
    return lambda fn: fn.readers.coco(name="reader", **paths, **arguments)


@pytest.mark.parametrize("folder", ["polygons", "pixelwise"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"ltrb": True, "image_ids": True},
        {"ratio": True, "avoid_class_remapping": True},
        {"ratio": True, "ltrb": True, "polygon_masks": True, "image_ids": True},
        {"polygon_masks": True, "size_threshold": 300, "include_iscrowd": False},
        {"size_threshold": 500, "skip_empty": True},
    ],
    ids=str,
)
def test_coco(data, folder, arguments):
    assert_parity(coco(data, folder, **arguments), coco(data, folder, clip_boxes=False, **arguments))


def test_coco_images_by_name(data):
    names = ["pug-690566_1280.jpg", "apple-256261_1280.jpg", "pug-690566_1280.jpg"]
    assert_parity(coco(data, "polygons", images=names), coco(data, "polygons", images=names, clip_boxes=False))


def test_coco_pixel_masks(data):
    assert_parity(*(coco(data, "pixelwise", pixelwise_masks=True, **extra) for extra in ({}, {"clip_boxes": False})))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("arrays"), np.random.default_rng(0)
    for n, name in enumerate(["z", "m", "a/x", "a/b", "n/c", *(f"o/{n}" for n in range(20))]):
        (root / name).parent.mkdir(exist_ok=True)
        np.save(root / name, np.array(rng.normal(0, 99, (10 + n, 30 - n, 4)), np.float32, order="CF"[n % 2]))
    return str(root)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"file_filter": "?.npy"},
        {"files": ["n/c.npy", "m.npy"]},
        {"roi_start": [1, 2, 0], "roi_end": [5, 6, 3]},
        {"roi_start": [2]},
        {"rel_roi_start": [0.15, 0.25], "rel_roi_end": [0.85, 0.35], "roi_axes": [1, 0]},
        {"rel_roi_start": [0.15, 0.25], "rel_roi_shape": [0.35, 0.45], "roi_axes": [0, 1]},
        {"rel_roi_start": [0.35, 0.45], "rel_roi_shape": [0.1, 0.2], "roi_axes": [1, 0]},
        {"rel_roi_start": [0.35], "roi_shape": [2], "roi_axes": [1]},
        {"rel_roi_start": [0.25], "roi_shape": [3], "roi_axes": [-2]},
        {"roi_start": [1], "rel_roi_shape": [0.55], "roi_axes": [0]},
        {"roi_start": [-2, 5, 1], "roi_shape": [15, 15, 2], "out_of_bounds_policy": "pad", "fill_value": 7.5},
        {"roi_start": [-2, 5, 1], "roi_shape": [15, 15, 9], "out_of_bounds_policy": "trim_to_shape"},
    ],
    ids=str,
)
def test_numpy_reader(root, arguments):
    assert_parity(lambda fn: fn.readers.numpy(file_root=root, name="reader", **arguments))


@pytest.mark.parametrize("dtype", [None, "INT8", "FLOAT16"])
def test_numpy_decoder(root, dtype):
    def graph(fn):
        types = pipeflow.types if fn is pipeflow.fn else dali.types
        files, _ = fn.readers.file(file_root=root, files=["z.npy", "a/x.npy"], name="reader")  # C order
        return fn.decoders.numpy(files, dtype=dtype and getattr(types, dtype))

    assert_parity(graph)
