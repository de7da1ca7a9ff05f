"""An argument's shape may differ between samples, for each frame too, and a wrong one costs only its sample."""

import numpy as np
import pytest

from pipeflow import Loader, SampleWarning, fn, pipeline_def, types

CLIP = np.random.default_rng(0).integers(0, 256, (2, 9, 11, 3), np.uint8)


def clip():
    return types.Constant(CLIP, layout="FHWC")


# An operator of each family, and two frames' values: a good one, a wrong one, and another good one.
CASES = {
    "fused": (lambda v: fn.warp_affine(clip(), matrix=v), [[1, 0, 2, 0, 1, 0], [1, 0, 2, 0], [1, 0, 0, 0, 1, 3]]),
    "pixels": (lambda v: fn.gaussian_blur(clip(), sigma=v), [[1], [1, 1, 1, 1], [1, 2]]),
    "coordinates": (lambda v: fn.transforms.scale(scale=v, ndim=2), [[2], [2, 2, 2], [3, 4]]),
}


def outputs(operator, values, **settings):
    def define():
        return operator(fn.per_frame(fn.readers.dataset([np.float32([value, value]) for value in values])))

    with Loader(pipeline_def(define, batch_size=len(values), **settings)()) as loader:
        (batch,) = loader
        return dict(zip(loader.info.indices.tolist(), batch, strict=True)), loader.pipe.failures


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_shape_for_each_frame_costs_one_sample(case):
    operator, values = CASES[case]
    with pytest.warns(SampleWarning):
        kept, (failure,) = outputs(operator, values, on_error="skip")
    assert failure.index == 1 and list(kept) == [0, 2]
    for index, output in kept.items():
        np.testing.assert_array_equal(output, outputs(operator, [values[index]])[0][0])
