import numpy as np

from pipeflow.runtime.strided import Strided


def test_positions_follow_the_formula_for_boxes_that_are_alike_or_not():
    generator = np.random.default_rng(0)
    for _ in range(500):
        count, ndim = generator.integers(0, 4, 2)
        shapes, strides = generator.integers(0, 4, (count, ndim)), generator.integers(-3, 9, (count, ndim))
        if generator.random() < 0.6:
            shapes[:], strides[:] = shapes[:1], strides[:1]
        offsets = generator.integers(0, 99, count)
        expected = [offsets[n] + np.dot(index, strides[n]) for n in range(count) for index in np.ndindex(*shapes[n])]
        assert Strided(None, offsets, shapes, strides).positions().tolist() == expected
