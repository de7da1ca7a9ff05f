"""DALI's idioms under pipeflow, and what DALI on the CPU cannot judge. qa/TL1_parity runs the idioms under DALI."""

import contextvars
import importlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from pipeflow import GraphError, Loader, Pipeline, StateError, fn, ops
from pipeflow.pipeline import experimental
from qa.support.dali_idioms import IDIOMS, Library
from qa.support.engine import numbers, valid_labels

OURS = Library("pipeflow")


@pytest.mark.filterwarnings("ignore:the readers differ in length")
@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    idiom, expected = IDIOMS[name]
    assert contextvars.Context().run(idiom, OURS) == expected  # apart from other tests' loose nodes


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: importlib.import_module("pipeflow.experimental.dynamic"), "pipeflow.eager"),
        (lambda: importlib.import_module("pipeflow.plugin.triton"), "pipe.run"),
        (lambda: importlib.import_module("pipeflow.plugin.tf"), "plugin.tensorflow"),
        (lambda: fn.optical_flow, "RAFT"),
        (lambda: ops.OpticalFlow, "RAFT"),
        (lambda: Pipeline(1).serialize(), "@pipeline_def"),
        (lambda: experimental.pipeline_def(debug=True)(OURS.labels)(batch_size=1), "preview"),
        (lambda: numbers(4).checkpoint(), "enable_checkpointing=True"),
    ],
)
def test_what_is_absent_names_the_alternative(use, advice):
    with pytest.raises((ImportError, AttributeError, GraphError, RuntimeError), match=advice):
        use()


def test_a_loader_starts_from_a_checkpoint_of_the_same_data(tmp_path):
    pipe = numbers(10, enable_checkpointing=True)
    for _ in range(4):
        pipe.run()
    saved = pipe.checkpoint(tmp_path / "saved")
    loader = Loader(numbers(10, checkpoint=(tmp_path / "saved").read_bytes()))
    assert (loader.epoch, valid_labels(loader)) == (1, [[6, 7, 8, 9]])
    with pytest.raises(StateError, match="different data set"):
        numbers(11, checkpoint=saved).run()
    with pytest.raises(StateError, match="DALI's own cannot be read"):
        numbers(10, checkpoint=b"\n\x12\xff")


def test_functions_of_torch_tensors():
    from pipeflow.dali.pytorch import TorchPythonFunction

    assert OURS.first(lambda: TorchPythonFunction(lambda tensor: tensor.flip(0))(np.int32([1, 2]))) == [[2, 1]]


def test_operator_objects_pickle():
    reader = pickle.loads(pickle.dumps(ops.readers.File(files=[__file__], labels=[7])))
    assert OURS.first(lambda: reader()[1]) == [7]


@pytest.mark.parametrize(("border", "mode"), [("constant", "nearest"), ("reflect_101", "mirror"), ("wrap", "wrap")])
def test_dilate_and_erode_against_scipy(border, mode):
    image = np.random.default_rng(0).integers(0, 256, (9, 11, 2), np.uint8)
    dilated, eroded = OURS.first(
        lambda: (
            fn.experimental.dilate(OURS.image(image), mask_size=(4, 3), anchor=(1, 0), border_mode=border),
            fn.experimental.erode(OURS.image(image), iterations=2, border_mode=border),
        )
    )
    assert dilated == ndimage.maximum_filter(image, (3, 4, 1), mode=mode, origin=(-1, -1, 0)).tolist()
    assert eroded == ndimage.minimum_filter(image, (5, 5, 1), mode=mode).tolist()


JAX_SCRIPT = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pipeflow import fn
from pipeflow.plugin.jax import data_iterator

def labels(shard_id=0, num_shards=1):
    return fn.readers.file(files=[jax.__file__] * 8, shard_id=shard_id, num_shards=num_shards, name="r")[1]

def make(saved=None, **where):
    define = data_iterator(output_map=["x"], reader_name="r", **where)(labels)
    return define(batch_size=4, num_threads=1, enable_checkpointing=True, checkpoints=saved)

def epoch(iterator):
    return [np.asarray(step["x"])[..., 0].tolist() for step in iterator]

assert epoch(make()) == [[0, 1, 2, 3], [4, 5, 6, 7]]
assert epoch(make(devices=jax.devices()[2:])) == [[[0, 2], [1, 3]], [[4, 6], [5, 7]]]
sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("model", "batch")), PartitionSpec("batch"))
first = next(iterator := make(sharding=sharding))["x"]
assert first.sharding == sharding and np.asarray(first).ravel().tolist() == [0, 2, 1, 3]
assert epoch(make(iterator.checkpoints(), sharding=sharding)) == [[4, 6, 5, 7]]
"""


def test_jax_iterators_over_four_devices():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", JAX_SCRIPT], env=os.environ | flags, check=True)
