"""Arithmetic, indexing, conditionals and the tensor operators beside DALI's, from the same text."""

import itertools

import numpy as np
import pytest

import pipeflow
import pipeflow.math
from pipeflow.graph.conversion import converted
from qa.support.conformance import picture, run_on

dali = pytest.importorskip("nvidia.dali")

SIZES = [(60, 80), (47, 31), (33, 50)]
RNG = np.random.default_rng(0)
INPUTS = {
    "im": ("HWC", [picture(*size, seed=n) for n, size in enumerate(SIZES)]),
    "mel": ("ft", [RNG.normal(1, 3, (20, 90 + 40 * n)).astype("f4") for n in range(3)]),
    "clip": ("FHWC", [np.stack([picture(9, 7 + n, 1, seed=f) for f in range(3 + n)]) for n in range(3)]),
    "v": ("", [RNG.integers(-99, 99, 5 + n, "i4") for n in range(3)]),
    "k": ("", [np.array(n + 1, "i4") for n in range(3)]),
}
EXACT = """
im + im * im - np.uint8(3)
im * 0.5 + [1, 2, 3]
(im / 255 - np.array([0.4, 0.5, 0.6])) / types.Constant(np.array([0.2, 0.3, 0.4]))
im * types.Constant(3).uint8() + np.int64(3)
im * (im[:, :, :1] > 100)
v // k, v % 7, -v, abs(v), v ** 3, 2 ** k, v ** -1, im // 7, im % k, mel // 2, mel % 2
v & 12, v | k, v ^ -3, ~v, v << k, v >> k, im >> 2, (v > 0) & (v < 50), ~(v == k), (v <= 0) * (v != -5)
math.clamp(im * 1.5, 20, 200), math.min(mel, 0), math.max(v, 1.5), math.floor(mel), math.ceil(mel), math.fabs(v)
im[3], im[-1, 1:30:4], im[:, ::-1], im[k:-k, k, ::-1], v[k], v[:100], v[4:1:-k], mel[5:2]
im[newaxis], im[newaxis("F")], im[0, newaxis("X")]
im.shape(), im.shape(dtype=types.FLOAT)[1], fn.get_property(im, key="layout"), types.Constant([1.5, 300], types.UINT8)
fn.cat(v, [1, 2], v), fn.cat(im, im, axis_name="W"), fn.cat(im, im, axis=-1), fn.cast(3, dtype=types.FLOAT)
fn.stack(im, im), fn.stack(im, im, axis=-1), fn.stack(im, im, axis=1, axis_name="X"), fn.stack(k, v[0], axis_name="X")
fn.reshape(im, shape=[-1, 3]), fn.reshape(im, layout="ABC"), fn.reshape(im, layout=""), fn.reshape(v[:1], shape=[])
fn.reshape(mel, rel_shape=[0.5, -1]), fn.reshape(im, rel_shape=[1, 1, 1, -1]), fn.reshape(im, src_dims=[1, 0, 2])
fn.reshape(mel, src_dims=[1, 0], rel_shape=[0.5, 2]), fn.reshape(im, fn.stack(-k // k, k // k * 3), layout="PC")
fn.reinterpret(mel, dtype=types.UINT16), fn.reinterpret(v, dtype=types.UINT8, shape=[-1, 2])
fn.transpose(im, perm=[2, 0, 1]), fn.transpose(clip), fn.transpose(mel, perm=[1, 0], transpose_layout=False)
fn.transpose(im, perm=[1, 0, 2], output_layout="ABC"), fn.copy(im), fn.cast_like(mel * 50, im)
fn.squeeze(clip, axis_names="C"), fn.expand_dims(im, axes=[0, 4]), fn.expand_dims(im, axes=[4, 0], new_axis_names="AB")
fn.per_frame(v), fn.per_frame(mel, replace=True), fn.per_frame(fn.stack(v, v))
*fn.element_extract(clip, element_map=[2, 0]), fn.sequence_rearrange(clip, new_order=[2, 2, 0, 1])
fn.permute_batch(im, indices=[2, 2, 0]), fn.permute_batch(v, indices=k % 3)
fn.zeros(), fn.zeros(shape=[2, 3], layout="HW"), fn.ones(shape=im.shape(dtype=types.INT32), dtype=types.FLOAT)
fn.ones_like(im), fn.zeros_like(v, dtype=types.UINT8), fn.full(v[:3], shape=[2, 3]), fn.full_like(im, im[0, 0])
fn.constant(idata=1), fn.constant(fdata=[1.6, 300], dtype=types.UINT8)
fn.constant(fdata=1.0, shape=[1, 2], layout="AB")
fn.pad(im), fn.pad(im, shape=[50, -1, 4], fill_value=7.6), fn.pad(v, shape=[6], align=4, fill_value=-1)
fn.pad(mel, axis_names="t", align=16), fn.pad(mel, shape=[100])
fn.slice(v, k, 2, axes=[0]), fn.slice(im, start=[1], end=[2], axis_names="C"), fn.slice(im, start=[3, 9], shape=[20, 7])
fn.slice(mel, rel_start=[0.3, 0.1], rel_shape=[0.5, 0.77], axis_names="tf")
fn.slice(v, start=[0], axes=fn.stack(k * 0))
fn.slice(im, np.float32([0.1, 0.2]), np.float32([0.5, 0.6]), dtype=types.FLOAT), fn.slice(mel, start=[1, 0], axes=[])
fn.slice(im, start=[-5, 9, 0], end=[40, 70, 4], axes=[0, 1, 2], out_of_bounds_policy="pad", fill_values=[1, 2, 3, 4])
fn.slice(im, start=[-5, 9], end=[40, 70], out_of_bounds_policy="pad", fill_values=[1, 2, 200])
fn.reductions.sum(im), fn.reductions.sum(v), fn.reductions.sum(im, axes=[0, 2], keep_dims=True)
fn.reductions.sum(v, axes=[])
fn.reductions.max(im, axis_names="HW"), fn.reductions.min(mel, axes=-1), fn.reductions.max(clip, axes=[1, 3])
""".strip().splitlines()
EXACT += [
    f"fn.slice(im, start=[-70, 9], end=[130, 70], out_of_bounds_policy='{policy}')"
    for policy in ("trim_to_shape", "constant", "clamp", "wrap", "reflect", "reflect_1001", "reflect_101")
]
CLOSE = """
math.sqrt(im), math.rsqrt(im + 1), math.cbrt(mel), math.exp(mel), math.log(im + 1), math.log2(k), math.log10(im + 1)
math.sin(mel), math.cos(mel), math.tan(mel / 20), math.asin(im / 255), math.acos(im / 255), math.atan(mel)
math.sinh(mel), math.cosh(mel), math.tanh(mel), math.asinh(mel), math.acosh(im + 1), math.atanh(im / 300)
mel ** 2, math.atan2(mel, k), math.fpow(im, k), math.pow(im / 255, 2.2)
fn.reductions.mean(im), fn.reductions.mean(im, axes=[-1]), fn.reductions.mean_square(mel, axes=1)
fn.reductions.rms(im, axes=0)
fn.reductions.variance(im, fn.reductions.mean(im), ddof=1), fn.reductions.sum(im, axes=1, dtype=types.FLOAT)
fn.reductions.std_dev(im, fn.reductions.mean(im, axes=[0, 1]), axes=[0, 1], keep_dims=True)
fn.normalize(im), fn.normalize(mel, axes=[1], ddof=1, epsilon=1, scale=2, shift=1), fn.normalize(mel * 0)
fn.normalize(mel, mean=1, stddev=2, epsilon=5), fn.normalize(mel, mean=1), fn.normalize(mel, stddev=2)
fn.normalize(im, mean=np.float32([[[1, 2, 3]]])), fn.normalize(im, stddev=np.float32([[[50, 0, 70]]]))
fn.normalize(im, batch=True, axis_names="HW", ddof=1), fn.normalize(mel, batch=True), fn.normalize(clip, axes=[0, 2])
""".strip().splitlines()


def from_dali(graph, inputs, **settings):
    @dali.pipeline_def(batch_size=3, num_threads=1, device_id=None, **settings)
    def define():
        return tuple(graph(*[source(layout, samples) for layout, samples in inputs]))

    @dali.pipeline.do_not_convert
    def source(layout, samples):
        return dali.fn.external_source(lambda: samples, layout=layout or None)

    return [([np.array(sample) for sample in batch], batch.layout()) for batch in define().run()]


def from_pipeflow(graph, inputs):
    layouts = []

    def noting_layouts(*nodes):
        outputs = tuple(graph(*nodes))
        layouts.extend(output.spec.layout for output in outputs)
        return outputs

    outputs = run_on(noting_layouts, *(samples for _, samples in inputs), layout=[layout for layout, _ in inputs])
    return list(zip(outputs, layouts, strict=True))


def evaluating(text, library):
    names = {name: getattr(library, name) for name in ("fn", "types", "math", "newaxis")} | {"np": np}
    return lambda *nodes: eval(f"[{text}]", names | dict(zip(INPUTS, nodes, strict=True)))


def assert_alike(ours, theirs, tolerance=0):
    for n, ((samples, layout), (expected, expected_layout)) in enumerate(zip(ours, theirs, strict=True)):
        assert layout == expected_layout, f"output {n}"
        for a, b in zip(samples, expected, strict=True):
            assert (a.dtype, a.shape) == (b.dtype, b.shape), f"output {n}"
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=f"output {n}")


@pytest.mark.parametrize("text", EXACT + CLOSE)
def test_values_types_and_layouts(text):
    inputs = INPUTS.values()
    theirs = from_dali(evaluating(text, dali), inputs)
    assert_alike(from_pipeflow(evaluating(text, pipeflow), inputs), theirs, 1e-5 * (text in CLOSE))


def test_type_promotion():
    inputs = [
        ("", [np.full(2, 3, code)] * 3) for code in ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"]
    ]

    def graph(*nodes):
        pairs = list(itertools.product(nodes, [*nodes[1:], 2, 2.0]))
        return [result for a, b in pairs for result in (a + b, a / b, a // b, a < b)]

    assert_alike(from_pipeflow(graph, inputs), from_dali(graph, inputs))


def test_conditionals():
    def graph(im, k):
        if k == 1:
            im = im[::-1]
        elif k > 2 and not k > 5:
            im = im[5:] * np.uint8(2)
        if k < 2 or k > 2:
            k = k * 2
        return im, k

    inputs = INPUTS["im"], INPUTS["k"]
    ours = from_pipeflow(converted(graph), inputs)
    assert_alike(ours, from_dali(graph, inputs, enable_conditionals=True))
