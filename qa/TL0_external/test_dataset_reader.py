"""`fn.readers.dataset`."""

from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeflow import DatasetError, GraphError, Loader, SampleError, StateError, fn, pipeline_def, samplers
from qa.support.conformance import picture
from qa.support.engine import flat
from qa.support.external import lists
from qa.support.files import jpeg


def reading(source, graph=lambda nodes: nodes, batch_size=4, **options):
    return Loader(pipeline_def(lambda: graph(fn.readers.dataset(source, **options)), batch_size=batch_size, seed=0)())


def test_it_shuffles_shards_and_resumes_like_any_reader():
    before = [reading(range(23), random_shuffle=True, shard_id=rank, num_shards=3) for rank in range(3)]
    seen = flat(next(iter(loader)).tolist() for loader in before)
    after = reading(range(23), random_shuffle=True, batch_size=5)
    after.load_state_dict(before[0].state_dict())
    assert sorted(seen + flat(lists(after))) == list(range(23)) and sorted(seen) != list(range(12))
    assert after.info.sources[0] == f"range[{after.info.indices[0]}]"
    with pytest.raises(StateError, match="different data set"):
        reading(range(24), random_shuffle=True).load_state_dict(after.state_dict())


class Subset:
    def __init__(self, indices):
        self.dataset, self.indices = range(1000), indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.dataset[self.indices[index]] + np.random.default_rng().random()


class Files:
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize(
    "make",
    [
        lambda order, root: order.reshape(-1, 2),
        lambda order, root: [{"path": f"{root}/{n}.jpg"} for n in order],
        lambda order, root: Subset(order),
        lambda order, root: Files([Path(root, f"{n}.jpg") for n in order]),
    ],
)
def test_a_state_knows_a_reordered_data_set_from_a_moved_one(make):
    order = np.arange(500)
    state = reading(make(order, "here")).state_dict()
    reading(make(order, "there")).load_state_dict(state)
    with pytest.raises(StateError, match="different data set"):
        reading(make(np.roll(order, 2), "here")).load_state_dict(state)


def test_a_version_takes_the_place_of_the_entries():
    next(iter(first := reading(range(6), version="1")))
    (other := reading(list(range(10, 16)), version="1")).load_state_dict(state := first.state_dict())
    assert lists(other) == [[14, 15]]
    for changed in reading(range(6), version="2"), reading(range(7), version="1"):
        with pytest.raises(StateError, match="different data set"):
            changed.load_state_dict(state)


def test_paths_are_their_bytes():
    (names,) = reading([Path("a/é"), "caf\udce9.jpg"])
    assert [bytes(name) for name in names] == [b"a/\xc3\xa9", b"caf\xe9.jpg"]


def test_one_key_is_not_taken_for_its_letters():
    with pytest.raises(GraphError, match=r"such as \['image'\]"):
        reading([{"image": 1}], keys="image")


def test_named_tuples_keep_their_names():
    item = namedtuple("Item", "image label")
    assert lists(reading([item(0.5, n) for n in range(3)], lambda nodes: nodes.label)) == [[0, 1, 2]]


def test_items_keep_their_form():
    items = [
        {"file": {"bytes": jpeg(n), "path": None}, "text": "é" * n, "boxes": [[0, 0.5]] * n, "pair": (n, n == 1)}
        for n in range(3)
    ]

    def graph(item):
        assert list(item["file"]) == ["bytes"]
        return fn.decoders.image(item["file"]["bytes"]), item["text"], item["boxes"], *item["pair"]

    ((images, texts, boxes, counts, flags),) = reading(items, graph)
    assert images.shape == (3, 48, 64, 3) and [text.tobytes().decode() for text in texts] == ["", "é", "éé"]
    assert [array.tolist() for array in boxes] == [item["boxes"] for item in items]
    assert (counts.dtype, flags.tolist()) == (np.int64, [False, True, False])


def test_pil_images_are_hwc_and_can_be_converted():
    images = [Image.fromarray(picture(4, 5)[..., 0]), Image.fromarray(picture(4, 5))]
    assert [image.shape for image in next(iter(reading(images)))] == [(4, 5, 1), (4, 5, 3)]
    (flipped,) = reading(images, fn.flip, image_mode="RGB")
    np.testing.assert_array_equal(flipped, [np.array(image.convert("RGB"))[:, ::-1] for image in images])


def test_a_torch_data_set_with_targets():
    torch = pytest.importorskip("torch")
    source = torch.utils.data.TensorDataset(torch.arange(24.0).reshape(2, 12).T, torch.tensor([0] * 10 + [1] * 2))
    source.targets = source.tensors[1]
    ((features, labels),) = reading(source, batch_size=12, sampler=samplers.ClassBalanced())
    assert labels.sum() == 6 and ((features[:, 0] >= 10) == labels).all() and (np.diff(features) == 12).all()


def test_a_hugging_face_data_set(monkeypatch, tmp_path):
    for variable, value in {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_HOME": tmp_path}.items():
        monkeypatch.setenv(variable, str(value))
    import datasets  # it reads the variables on import

    pixels = [picture(4, 5, seed=n) for n in range(3)]
    columns = {"image": list(map(Image.fromarray, pixels)), "ids": [[1], [2, 3], []], "words": [["a", "b"]] * 3}
    (batch,) = reading(datasets.Dataset.from_dict(columns), keys=["image", "ids"])
    np.testing.assert_array_equal(batch["image"], pixels)
    assert lists(batch["ids"]) == columns["ids"]


def test_a_bad_item_costs_one_sample_even_if_it_is_the_first():
    loader = iter(reading([None, (1, 2), (3,), (0.5, 4), (5, 6)], batch_size=5))
    for message in r"list\[0\]", r"list\[2\]", r"list\[3\].*is float64 0-d, but must be int64":
        with pytest.raises(SampleError, match=message):
            next(loader)
    assert lists(next(loader)) == [[1, 5], [2, 6]]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (iter([1]), GraphError, "use fn.external_source"),
        ("data/train", GraphError, "use fn.readers.file"),
        (Path("data/train"), GraphError, "use fn.readers.file"),
        ([], DatasetError, "it is empty"),
        ([{"words": {"a", "b"}}], DatasetError, r"item\[.*words.*\]: a sample must be"),
    ],
)
def test_mistakes(source, error, message):
    with pytest.raises(error, match=message):
        reading(source)
