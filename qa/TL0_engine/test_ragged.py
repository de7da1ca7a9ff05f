import pickle
from dataclasses import replace

import numpy as np
import pytest

from pipeflow import pipeline_def
from pipeflow.custom import Operator, Ragged, Spec, address, emit

BOX = np.arange(24).reshape(4, 2, 3)


@pytest.mark.parametrize(
    "array", [BOX, BOX[1:, ::-1], BOX[:0], BOX[2, 1, 1, ...], np.frombuffer(b"read only", np.uint8)], ids=np.shape
)
def test_an_address_is_numpys(array):
    assert address(array) == array.ctypes.data


@pytest.mark.parametrize("array", [BOX, BOX.ravel(), BOX.transpose(2, 0, 1), BOX[:, :0]], ids=np.shape)
@pytest.mark.parametrize("copy", [lambda batch: batch, replace, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_dense_batch_is_the_same_before_and_after_it_is_laid_out(array, copy):
    batch = copy(Ragged.dense(array))
    for _ in range(2):
        assert len(batch) == len(array) and batch.is_uniform and batch.is_packed
        assert np.array_equal(batch.with_data(-batch.data).as_dense(), -array)
        assert batch.shapes.tolist() == [list(array.shape[1:])] * len(array)
        assert batch.offsets.tolist() == [n * array[0].size for n in range(len(array))]


def test_a_dense_batch_follows_changes_to_its_shapes_and_offsets():
    shortened, moved = Ragged.dense(BOX), Ragged.dense(BOX)
    shortened.shapes[0, 0] = 1
    moved.offsets[0] = 6
    assert not (shortened.is_uniform or shortened.is_packed or moved.is_packed)
    assert not replace(Ragged.dense(BOX), offsets=np.zeros(4, np.int64)).is_packed


def test_an_operator_that_returns_something_else_is_named():
    class Listing(Operator):
        def infer(self):
            return Spec(BOX.dtype, 2)

        def run_cpu(self, ctx):
            return list(BOX)

    pipe = pipeline_def(lambda: emit(Listing()), batch_size=4)()
    with pytest.raises(TypeError, match=r"test_ragged.py.*run_cpu must return a Ragged.*not list"):
        pipe.run()
    pipe.close()


def test_a_spec_takes_a_scalar_type():
    assert str(Spec(np.float32, 1)) == "float32 1-d"
