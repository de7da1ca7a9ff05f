"""The steps of a transform that run as Python. Those that are converted are tested beside their libraries, in TL1."""

import gc
import multiprocessing
import random
import time

import numpy as np
import pytest
from PIL import ImageOps

from pipeflow import GraphError, SampleError
from pipeflow.testing.inputs import picture
from pipeflow.testing.running import run_on

torch = pytest.importorskip("torch")
from pipeflow_plugins.transforms import convert_transform  # noqa: E402

PHOTOS = [picture(5, 7, seed=n) for n in range(6)]


def converted(function, **settings):
    with pytest.warns(UserWarning, match=function.__name__):
        return run_on(lambda images: convert_transform(function, images), PHOTOS, layout="HWC", **settings)


def test_a_function_gets_a_pil_image_and_may_return_several_things():
    def views(image):
        return ImageOps.mirror(image), torch.tensor(image.size)

    mirrored, sizes = converted(views)
    assert np.array_equal(mirrored, np.flip(PHOTOS, 2)) and sizes[0].tolist() == [7, 5]


def test_global_draws_are_reproducible_and_leave_the_scripts_alone():
    def draws(image):
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()])

    before, children = (random.getstate(), torch.get_rng_state().tolist()), set(multiprocessing.active_children())
    first = converted(draws, num_threads=1)
    assert np.array_equal(first, converted(draws, num_threads=3)) and len(np.unique(first)) == 18
    assert not np.isin(first, converted(draws, seed=8)).any()
    assert before == (random.getstate(), torch.get_rng_state().tolist())
    for _ in range(200):
        gc.collect()
        if not set(multiprocessing.active_children()) - children:
            return
        time.sleep(0.05)
    pytest.fail("the worker processes outlive their pipeline")


def test_an_error_in_a_worker_names_the_step():
    def picky(image):
        if random.random() < 2 and np.array_equal(image, PHOTOS[3]):
            raise KeyError("not this one")
        return image

    with pytest.raises(SampleError, match="picky") as caught:
        converted(picky)
    assert isinstance(caught.value.__cause__, KeyError) and caught.value.index == 3


def test_what_is_no_image_is_refused():
    with pytest.raises(GraphError, match="Decode it first"):
        run_on(lambda data: convert_transform(None, data), [np.zeros(9, np.uint8)])
