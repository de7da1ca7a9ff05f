"""Several views of one image are one stage, which decodes only what they need."""

from unittest import mock

import numpy as np
import pytest

from pipeflow import fn, pipeline_def
from pipeflow_operators.decoders.decode import DecodeImage
from qa.support.conformance import assert_same, one_epoch, picture
from qa.support.gpu_checks import VIEWS, encode, folder, run_example  # noqa: F401


@pytest.mark.parametrize("example", VIEWS)
def test_each_view_is_what_it_would_be_alone(folder, example):  # noqa: F811
    for ours, theirs in zip(run_example(example, folder), run_example(example, folder, optimize=False), strict=True):
        assert_same(ours, theirs, tolerance=1)


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_box_around_the_views_is_decoded_once(orientation):
    @pipeline_def(batch_size=1, prefetch_queue_depth=0)
    def views():
        images = fn.decoders.image(fn.readers.dataset([encode(picture(90, 90), orientation=orientation)]))
        return images[10:20, 30:50], fn.flip(images[40:45, 35:70])

    with mock.patch.object(DecodeImage, "decode_cpu", autospec=True, side_effect=DecodeImage.decode_cpu) as decode:
        results = one_epoch(views())
    ((_, _, region, *_),) = (call.args for call in decode.call_args_list)
    assert sorted(region.size[0]) == [35, 40]
    for ours, theirs in zip(results, one_epoch(views(optimize=False)), strict=True):
        np.testing.assert_array_equal(ours, theirs)
