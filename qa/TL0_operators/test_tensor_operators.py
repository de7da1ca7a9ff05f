"""The tensor operators against NumPy, on ragged batches that are small (no kernel) and large."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import GraphError, Loader, SampleError, SampleWarning, fn, pipeline_def, types
from qa.support.conformance import assert_same, make_folder, one_epoch, picture, run_example, run_on
from qa.support.imaging import encode, exif, pipeline_over, write_files

RNG = np.random.default_rng(0)
IMAGES = [picture(37, 53), picture(2, 4), picture(90, 71)]
few = settings(max_examples=40, deadline=None)


@st.composite
def batches(draw, dtypes=("u1", "f4"), least=0, most_axes=5):
    ndim = draw(st.integers(1, most_axes))
    extents = st.sampled_from([least, 1, 2, 3, 5, round(30_000 ** (1 / ndim)), round(60_000 ** (1 / ndim))])
    shapes = draw(st.lists(st.tuples(*[extents] * ndim), min_size=1, max_size=3))
    shapes += [(round(20_000 ** (1 / ndim)) + 1,) * ndim] * draw(st.booleans())
    dtype = draw(st.sampled_from(dtypes))
    return [RNG.uniform(0, 255, shape).astype(dtype) for shape in shapes]


def some_axes(data, ndim, least=1):
    return tuple(data.draw(st.lists(st.integers(0, ndim - 1), min_size=least, unique=True)))


@few
@given(st.data(), batches(("u1", "f2", "f4", "i8")))
def test_transpose(data, samples):
    order = data.draw(st.permutations(range(samples[0].ndim)))
    assert_same(run_on(lambda x: fn.transpose(x, perm=order), samples), [x.transpose(order) for x in samples])


@few
@given(st.data(), batches())
def test_cat_and_stack(data, samples):
    axis = data.draw(st.integers(-samples[0].ndim, samples[0].ndim - 1))
    others = [np.flip(x).repeat(2, axis) for x in samples]
    joined, stacked = run_on(
        lambda a, b: (fn.cat(a, b, a, axis=axis), fn.stack(a, a[::-1], axis=axis)), samples, others
    )
    assert_same(joined, [np.concatenate([a, b, a], axis) for a, b in zip(samples, others, strict=True)])
    assert_same(stacked, [np.stack([a, a[::-1]], axis) for a in samples])


MODES = {"pad": "constant", "clamp": "edge", "wrap": "wrap", "reflect": "symmetric", "reflect_101": "reflect"}


@settings(max_examples=100, deadline=None)
@given(st.data(), batches(least=1, most_axes=4), st.sampled_from([*MODES, "trim_to_shape"]))
def test_slice(data, samples, policy):
    axes = some_axes(data, samples[0].ndim)
    corners = [np.sort(RNG.integers(-7, np.take(x.shape, axes) + 8, (2, len(axes))), axis=0) for x in samples]
    expected = []
    for x, (start, end) in zip(samples, corners, strict=True):
        for axis, first, last in zip(axes, start, end, strict=True):
            if policy == "trim_to_shape":
                x = x.take(range(max(first, 0), min(last, x.shape[axis])), axis)
            else:
                index = np.pad(np.arange(1, x.shape[axis] + 1), 8, MODES[policy])[first + 8 : last + 8]
                x = np.insert(x, 0, 9, axis).take(index, axis)
        expected.append(x)

    def graph(x, corner):
        return fn.slice(x, start=corner[0], end=corner[1], axes=axes, out_of_bounds_policy=policy, fill_values=9)

    assert_same(run_on(graph, samples, corners), expected)


def test_a_slice_of_an_image_moves_into_its_decoder(tmp_path):
    window = {"start": (-2, 1), "shape": (30, 20), "out_of_bounds_policy": "pad", "fill_values": (1, 2, 3)}

    @pipeline_def(batch_size=7)
    def cut():
        return fn.slice(fn.decoders.image(fn.readers.file(file_root=make_folder(tmp_path))[0]), **window)

    pipe, expected = cut(), np.full((7, 20, 30, 3), (1, 2, 3), np.uint8)
    for canvas, image in zip(expected, run_example("images", tmp_path)[0], strict=True):
        part = image[1:21, :28]
        canvas[: part.shape[0], 2 : 2 + part.shape[1]] = part
    assert "decoders.image + slice" in pipe.explain()
    np.testing.assert_array_equal(pipe.run()[0].as_array(), expected)


@few
@given(st.data(), batches(most_axes=4), st.sampled_from([-1, 4]), st.sampled_from([1, 3]))
def test_pad(data, samples, least, align):
    axes, expected = some_axes(data, samples[0].ndim), []
    largest = np.max([x.shape for x in samples], axis=0)
    for x in samples:
        wanted = np.ceil((largest if least < 0 else np.maximum(x.shape, least)) / align).astype(int) * align
        expected.append(
            np.pad(x, [(0, (wanted[a] - n) * (a in axes)) for a, n in enumerate(x.shape)], constant_values=7)
        )
    assert_same(run_on(lambda x: fn.pad(x, axes=axes, shape=least, align=align, fill_value=7), samples), expected)


@settings(max_examples=80, deadline=None)
@given(st.data(), batches(["u1"], least=1), st.booleans())
def test_reductions(data, samples, keep):
    axes = some_axes(data, samples[0].ndim, least=0)

    def graph(x):
        options, reductions = {"axes": axes, "keep_dims": keep}, fn.reductions
        mean = reductions.mean(x, **options)
        return reductions.sum(x, **options), reductions.max(x, **options), mean, reductions.variance(x, mean, **options)

    for ours, theirs, dtype in zip(run_on(graph, samples), (np.sum, np.max, np.mean, np.var), "LBff", strict=True):
        expected = [theirs(x, axis=axes, keepdims=keep).astype(dtype) for x in samples]
        assert_same(ours, expected, tolerance={np.mean: 1e-4, np.var: 0.02}.get(theirs, 0))


def test_float_reductions_are_accurate_and_take_empty_samples():
    samples = [RNG.normal(100, 1, size).astype(np.float32) for size in (2_000_000, 5)] + [np.zeros(0, np.float32)]
    r = fn.reductions
    outputs = run_on(lambda x: (r.sum(x), r.min(x), r.rms(x), r.std_dev(x, 100, ddof=1)), samples)
    for n, x in enumerate(sample.astype(float) for sample in samples[:2]):
        expected = x.sum(), x.min(), np.sqrt(np.mean(x * x)), np.sqrt(((x - 100) ** 2).sum() / (len(x) - 1))
        np.testing.assert_allclose([output[n] for output in outputs], expected, rtol=2e-6)
    np.testing.assert_array_equal([output[2] for output in outputs], [0, np.inf, np.nan, np.nan])


def test_normalize():
    def graph(x):
        own = fn.normalize(x, axis_names="HW", ddof=1, epsilon=2, scale=3, shift=4)
        return (
            own,
            fn.normalize(x, axes=(0, 1), batch=True),
            fn.normalize(x, mean=[1, 2, 3]),
            fn.normalize(x[:1, :1], axes=0),
        )

    own, shared, centred, flat = run_on(graph, IMAGES, layout="HWC")
    pixels, axes = np.concatenate([x.reshape(-1, 3) for x in IMAGES]), (0, 1)
    formulas = [
        (own, lambda x: (x - x.mean(axes)) / np.sqrt(x.var(axes, ddof=1) + 2) * 3 + 4),
        (shared, lambda x: (x - pixels.mean(0)) / pixels.std(0)),
        (centred, lambda x: (x - [1, 2, 3]) / np.sqrt(((x - [1, 2, 3]) ** 2).mean(axes))),
        (flat, lambda x: np.zeros((1, 1, 3))),
    ]
    for ours, formula in formulas:
        assert_same(ours, [formula(x).astype(np.float32) for x in IMAGES], tolerance=1e-5)


CASES = {
    "fn.reshape(x, shape=[-1, 3])": lambda x: x.reshape(-1, 3),
    "fn.reshape(x, x.shape()[::-1])": lambda x: x.reshape(x.shape[::-1]),
    "fn.reshape(x, rel_shape=[1, -1])": lambda x: x.reshape(len(x), -1),
    "fn.reshape(x, src_dims=[1, -1, 0, 2])": lambda x: x.reshape(x.shape[1], 1, len(x), 3),
    "fn.reinterpret(x[:, :, :2], dtype=types.UINT16)": lambda x: x[:, :, :2].copy().view(np.uint16),
    "fn.squeeze(fn.expand_dims(x[:1], axes=[-1, 1]), axes=0)": lambda x: x[:1, :, :, None],
    "fn.element_extract(x, element_map=[0, 1])[1]": lambda x: x[1],
    "fn.sequence_rearrange(x, new_order=fn.full(1, shape=x.shape()[:1] // 2))": lambda x: x[[1] * (len(x) // 2)],
    "fn.sequence_rearrange(x, new_order=[1, 0, 0])": lambda x: x[[1, 0, 0]],
    "fn.full(x[0, 0], shape=x.shape())": lambda x: np.broadcast_to(x[0, 0], x.shape),
    "fn.full_like(x, [1.6, 2, 300])": lambda x: np.full_like(x, [2, 2, 255]),
    "fn.ones_like(x, dtype=types.FLOAT)": lambda x: np.ones(x.shape, np.float32),
    "fn.zeros(shape=[2, 0])": lambda x: np.zeros((2, 0), np.int32),
    "fn.constant(idata=[1, 2, 3, 4], shape=[2, 2])": lambda x: np.int32([[1, 2], [3, 4]]),
    "fn.cast_like([-1.0, 2.5], x)": lambda x: np.uint8([0, 3]),
    "fn.nop(fn.copy(x))": lambda x: x,
    "fn.tensor_add_tensor_float(x, x)": lambda x: x * np.float32(2),
    "fn.tensor_mul_scalar_float(x, scalar=0.3)": lambda x: x * np.float32(0.3),
    "fn.reductions.max(x > 254, axes=1)": lambda x: (x > 254).any(axis=1),
}


@pytest.mark.parametrize("text", CASES)
@pytest.mark.parametrize("gaps", [False, True])
def test_beside_numpy(text, gaps):
    def graph(x):
        return eval(text, {"fn": fn, "types": types, "x": fn.permute_batch(x, indices=[2, 0, 2]) if gaps else x})

    assert_same(run_on(graph, IMAGES), [CASES[text](IMAGES[n]) for n in ((2, 0, 2) if gaps else range(3))])


def test_outputs_that_share_memory_are_parted():
    @pipeline_def(batch_size=2)
    def twice():
        values = fn.random.uniform(shape=4)
        return values, fn.reshape(values, shape=[2, 2])

    flat, square = (batch.as_array() for batch in twice().run())
    assert np.array_equal(flat.ravel(), square.ravel()) and not np.shares_memory(flat, square)


def test_source_info_names_the_file_and_keeps_stages_fused(tmp_path):
    @pipeline_def(batch_size=7)
    def named():
        images = fn.decoders.image(fn.readers.file(file_root=make_folder(tmp_path), random_shuffle=True)[0])
        return fn.resize(images, size=4), images.source_info(), images.property("layout")

    with Loader(named()) as loader:
        _, names, layouts = next(iter(loader))
        assert [bytes(name).decode() for name in names] == loader.info.sources
        assert bytes(layouts[0]) == b"HWC" and "decoders.image + resize" in loader.pipe.explain()


def test_the_shapes_of_decoded_images_are_upright_and_keep_stages_fused(tmp_path):
    def graph(encoded):
        images = fn.decoders.image(encoded, output_type=types.GRAY)
        return fn.resize(images, size=4), images.shape()

    paths = write_files(tmp_path, [encode(IMAGES[0], exif=exif(turn)) for turn in (1, 3, 6)])
    pipe = pipeline_over(paths, graph)
    assert "decoders.image + resize" in pipe.explain()
    assert np.array_equal(one_epoch(pipe)[2], [(37, 53, 1), (37, 53, 1), (53, 37, 1)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fn.reshape(x, shape=[-1, 8, 3])", r"\[37 53  3\] of uint8 cannot become"),
        ("fn.squeeze(x, axes=0)", "cannot become"),
        ("fn.slice(x, start=[0], end=[30], axes=[0])", "does not fit"),
        ("fn.slice(x[:0], start=[0], end=[3], axes=[0], out_of_bounds_policy='wrap')", "does not fit"),
        ("fn.cat(x, x[:, :4])", "cannot join"),
        ("fn.sequence_rearrange(x, new_order=[2])", "the sequence has 2 frames"),
        ("fn.zeros(shape=x.shape() * 10_000)", "cannot make an array"),
        ("fn.full_like(x, [1, 2])", "does not fit"),
        ("fn.reductions.variance(x, [1, 2], axes=[0, 1])", "2 values for 3 results"),
        ("fn.permute_batch(x, indices=x.shape()[0])", "one of the batch's 3 samples, not 37"),
    ],
)
def test_bad_samples(text, message):
    with pytest.raises(SampleError, match=message):
        run_on(lambda x: eval(text, {"fn": fn, "x": x}), IMAGES)


@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_bad_index_costs_one_sample_and_the_others_keep_their_meaning(wrong):
    with pytest.warns(SampleWarning):
        indices = [np.int32(index) for index in (wrong, 2, 0)]
        kept = run_on(lambda x, k: fn.permute_batch(x, indices=k), IMAGES, indices, on_error="skip")
    assert_same(kept, [IMAGES[2], IMAGES[0]])


def test_a_bad_sample_costs_one():
    with pytest.warns(SampleWarning):
        kept = run_on(lambda x: fn.pad(fn.transpose(x[5])), IMAGES, on_error="skip")
    assert_same(kept, [np.pad(IMAGES[0][5].T, [(0, 0), (0, 18)]), IMAGES[2][5].T])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fn.reshape(x, shape=[1], rel_shape=[1])", "give one shape"),
        ("fn.reshape(x, shape=fn.cast(x[0, :, 0], dtype='i4'))", "not known while tracing"),
        ("fn.reshape(x, layout='HW')", "does not fit 3 axes"),
        ("fn.transpose(x, perm=[0, 0, 1])", "given twice"),
        ("fn.cat(x, x / 2)", "must agree in type"),
        ("fn.reductions.sum(x, axis_names='T')", "not in the input's layout"),
        ("fn.reductions.sum(x, axes=0, axis_names='H')", "not both"),
        ("fn.per_frame(x)", "replace=True"),
        ("fn.element_extract(x, element_map=0)", "must be sequences"),
        ("fn.slice(x, start=[1])", "1 values for 2 axes"),
        ("fn.pad(x, align=0)", "align must be"),
        ("fn.get_property(x, key='size')", "key must be"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(GraphError, match=message):
        run_on(lambda x: eval(text, {"fn": fn, "x": x}), IMAGES, layout="HWC")
