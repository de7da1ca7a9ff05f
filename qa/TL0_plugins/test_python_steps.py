"""The steps of a transform that run as Python. Those that are converted are tested beside their libraries, in TL1."""

import multiprocessing
import random
from multiprocessing.connection import wait

import numpy as np
import pytest
from PIL import ImageOps

from pipeflow import GraphError, Loader, Pipeline, SampleError, fn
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

    before = random.getstate(), torch.get_rng_state().tolist()
    first = converted(draws, num_threads=1)
    assert np.array_equal(first, converted(draws, num_threads=3)) and len(np.unique(first)) == 18
    assert not np.isin(first, converted(draws, seed=8)).any()
    assert before == (random.getstate(), torch.get_rng_state().tolist())


@pytest.mark.parametrize("runs", [False, True])
def test_worker_processes_end_when_the_pipeline_is_closed(runs):
    others = set(multiprocessing.active_children())
    with Pipeline(2, 2) as pipe, pytest.warns(UserWarning, match="lambda"):
        images = fn.external_source(lambda: PHOTOS[:2], layout="HWC")
        pipe.set_outputs(convert_transform(lambda image: random.random(), images))
    workers = set(multiprocessing.active_children()) - others
    if runs:
        pipe.run()
    pipe.close()
    assert len(workers) == 2 and all(wait([worker.sentinel], 60) for worker in workers)


def test_a_step_that_does_not_draw_for_the_first_image_is_seeded_all_the_same():
    def draws(image):
        return random.random() if np.array_equal(image, PHOTOS[4]) else 0.0

    first, _ = converted(draws), random.random()
    assert first[4] and first == converted(draws)


def test_text_stays_text():
    with Pipeline(2, 1) as pipe, pytest.warns(UserWarning, match="lambda"):
        images = fn.external_source([PHOTOS[:2]], layout="HWC")
        pipe.set_outputs(convert_transform(lambda image: {"mode": image.mode}, images))
    with Loader(pipe) as loader:
        assert list(loader) == [{"mode": ["RGB", "RGB"]}]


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
