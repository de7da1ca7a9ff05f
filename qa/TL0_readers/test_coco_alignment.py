"""What the COCO reader says when annotations and photos disagree, or objects are lost."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image

from pipeflow import DataWarning, fn, pipeline_def
from qa.support.conformance import one_epoch
from qa.support.imaging import exif


@pytest.fixture
def read(tmp_path):
    def read(size, boxes=((0, 0, 16, 10),), orientation=1, kind="jpg", upright=True, then=None, more=(), **options):
        """A photo that is stored 64 wide and 40 high. Gives the outputs, and all that was said."""
        Image.new("RGB", (64, 40)).save(tmp_path / f"a.{kind}", exif=exif(orientation))
        objects = [
            {
                "id": n,
                "image_id": 1,
                "category_id": 9,
                "bbox": [x, y, w, h],
                "segmentation": [[x, y, x + w, y, x, y + h]],
            }
            for n, (x, y, w, h) in enumerate(boxes)
        ]
        images = [{"id": 1, "file_name": f"a.{kind}", "width": size[0], "height": size[1]}]
        objects += [objects[0] | changes for changes in more]
        text = json.dumps({"images": images, "annotations": objects, "categories": [{"id": 9}]})
        if not (path := tmp_path / f"{hash(text)}.json").exists():
            path.write_text(text)

        @pipeline_def(batch_size=1, num_threads=1)
        def graph():
            encoded, *rest = fn.readers.coco(annotations_file=path, **options)
            return fn.decoders.image(encoded, adjust_orientation=upright), *rest, *([then(rest[-1])] if then else [])

        with warnings.catch_warnings(record=True, action="always") as said:
            outputs = [samples[0] for samples in one_epoch(graph())]
        return outputs, " ".join(str(warning.message) for warning in said if warning.category is DataWarning)

    return read


@pytest.mark.parametrize("kind", ["jpg", "png", "webp"])
def test_sizes_that_disagree_are_named_and_the_remedies_work(read, kind):
    said = read((64, 40), orientation=6, kind=kind)[1]
    assert f"a.{kind} decodes to 40x64 pixels, but is annotated as 64x40" in said and "adjust_orientation=False" in said
    assert not read((64, 40), orientation=6, kind=kind, upright=False)[1]
    assert not read((40, 64), orientation=6, kind=kind)[1]
    assert "adjust_orientation=True" in read((40, 64), orientation=6, kind=kind, upright=False)[1]
    assert "Swap its width and height" in read((40, 64), kind=kind)[1]
    assert "ratio=True" in read((128, 80), kind=kind)[1]
    assert not read((128, 80), kind=kind, ratio=True)[1]
    assert read((128, 80), kind=kind, ratio=True, pixelwise_masks=True)[1]
    assert read((128, 70), kind=kind, ratio=True)[1]


def test_lost_and_repeated_objects_are_counted(read):
    boxes = [(0, 0, 16, 10), (70, 4, 5, 5), (3, 50, 5, 5), (5, 5, 0, 3)]
    (_, kept, _), said = read((64, 40), boxes)
    assert len(kept) == 1 and "2 objects, such as one in a.jpg, lie outside" in said and "1 objects" in said
    (_, kept, _), said = read((64, 40), boxes, clip_boxes=False, size_threshold=0)
    assert len(kept) == 4 and not said
    assert not read((64, 40), size_threshold=12)[1]
    assert "masks lack them" in read((64, 40), more=[{"id": 5, "segmentation": []}], pixelwise_masks=True)[1]
    for _ in range(2):  # the second time, from the index
        said = read((64, 40), more=[{}, {"image_id": 2}])[1]
        assert "1 annotations repeat" in said and "1 annotations belong to no listed image" in said


def test_pixel_masks_are_class_ids(read):
    options = {"pixelwise_masks": True, "avoid_class_remapping": True}
    outputs, _ = read((64, 40), then=lambda masks: fn.resize(fn.flip(masks), size=(23, 31)), **options)
    assert np.unique(outputs[-1]).tolist() == [0, 9]


def test_save_img_ids(read):
    assert read((64, 40), save_img_ids=True)[0][3].tolist() == [1]
