"""Arithmetic, `pipeflow.math` and indexing, against Python's and NumPy's own.

Each batch has a short sample, which NumPy computes, and long ones, which the kernel does.
"""

import re
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from pipeflow import GraphError, SampleError, fn, math, newaxis, pipeline_def, types
from pipeflow.native.jit import Kernel
from qa.support import ROOT
from qa.support.conformance import assert_same, make_folder, picture, run_example, run_on

RNG = np.random.default_rng(0)
IMAGES = [picture(37, 53), picture(2, 3), picture(90, 71)]


def edge_pairs(dtype):
    limits = np.iinfo(dtype)
    near = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 3, 7, limits.bits - 1, limits.bits, limits.max - 1, limits.max]
    values = np.array([value for value in near if value >= limits.min], dtype)
    pairs = [grid.ravel() for grid in np.meshgrid(values, values)]
    return [[side, np.tile(side, 9)] for side in pairs]


def truncated(a, b):
    return int(Fraction(a, b)) if b else 0


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_integers_wrap_and_never_trap(dtype):
    bits = np.iinfo(dtype).bits
    forms = [
        (lambda a, b: a // b, truncated),
        (lambda a, b: a % b, lambda a, b: a - truncated(a, b) * b if b else 0),
        (lambda a, b: a**b, lambda a, b: pow(a, b, 2**bits) if b >= 0 else 0),
        (lambda a, b: (a << b) ^ (a >> b), lambda a, b: (a << b) ^ (a >> b) if 0 <= b < bits else -(a < 0)),
        (lambda a, b: (abs(a) * ~b - (-a | b) & a) + (a < b),) * 2,
    ]
    first, second = edge_pairs(dtype)
    outputs = run_on(lambda a, b: [ours(a, b) for ours, _ in forms], first, second)
    for samples, (_, exact) in zip(outputs, forms, strict=True):
        pairs = [zip(a.tolist(), b.tolist(), strict=True) for a, b in zip(first, second, strict=True)]
        assert_same(samples, [np.array([exact(*pair) % 2**bits for pair in p], "u8").astype(dtype) for p in pairs])


def test_math_functions():
    names = "sqrt cbrt exp log log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh atanh fabs abs floor ceil"

    def total(library, x):  # one kernel, in which no function can hide behind another
        terms = [(n + 1) * getattr(library, name)(x) for n, name in enumerate(names.split())]
        return sum(terms) + library.acosh(x + 1) * 30 + library.atan2(x, 0.3) * 40 + library.pow(x, 1.7) * 50

    samples = [RNG.uniform(0.05, 0.95, size) for size in (9, 700)]
    assert_same(run_on(lambda x: total(math, x), samples), [total(np, x) for x in samples], tolerance=1e-5)


def test_choices_and_comparisons_with_nans():
    samples = [RNG.choice(np.float32([np.nan, -np.inf, -2.5, 0, 4, 9]), size) for size in (30, 700)]

    def graph(x):
        return math.where((x != x) | (x >= 9), -1, math.clamp(x, -2, 3) + math.rsqrt(math.max(x, 4)) + x % 2 * (x > 0))

    with np.errstate(invalid="ignore"):
        expected = [np.where((x != x) | (x >= 9), -1, x.clip(-2, 3) + 0.5 + np.fmod(x, 2) * (x > 0)) for x in samples]
    assert_same(run_on(graph, samples), expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [("f4", "u1"), ("f4", "i4"), ("f8", "u8"), ("f4", "?"), ("i8", "u2"), ("u8", "i4"), ("f2", "i1"), ("i4", "f2")],
)
def test_the_kernel_casts_as_numpy_does(source, target):
    values = np.array(
        [np.nan, -np.inf, -3e9, -128.5, -1.5, -0.5, 0.49999997, 0.5, 2.5, 255.5, 7e4, 2**31, 2.0**64, np.inf]
    )
    with np.errstate(all="ignore"):
        values = values.astype(source)
    short, long = run_on(lambda x: fn.cast(x, dtype=target), [values, np.tile(values, 50)])
    assert_same([long], [np.tile(short, 50)])


def test_float16_is_rounded_at_each_step():
    samples = [RNG.normal(0, 9, size).astype(np.float16) for size in (20, 900)]
    assert_same(run_on(lambda x: (x * x - x) / 3, samples), [(x * x - x) / 3 for x in samples])


@st.composite
def broadcastable(draw):
    """A ragged batch of three operands, whose ranks are 3, 3 and 2."""
    shapes = draw(st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 3, 17, 40])] * 3), min_size=1, max_size=3))
    alike = draw(st.booleans())
    batch = []
    for ndim in (3, 3, 2):
        keeps = draw(st.lists(st.tuples(*[st.booleans()] * 3), min_size=len(shapes), max_size=len(shapes)))
        own = [
            np.where(keeps[0] if alike else keep, shape, 1)[-ndim:] for shape, keep in zip(shapes, keeps, strict=True)
        ]
        batch.append([RNG.normal(size=shape).astype(np.float32) for shape in own])
    return batch


@settings(max_examples=80, deadline=None)
@given(broadcastable())
def test_broadcasting(batch):
    expected = [a * b - c for a, b, c in zip(*batch, strict=True)]
    assert_same(run_on(lambda a, b, c: a * b - c, *batch), expected)


def test_operands_with_one_value_for_each_line():
    planes, mean = [image.transpose(2, 0, 1).copy() for image in IMAGES], np.float32([1, 2, 3]).reshape(3, 1, 1)
    ours = run_on(lambda x: (x - mean) * fn.reductions.max(x, axes=2, keep_dims=True) + x[0], planes, layout="CHW")
    assert_same(ours, [(x - mean) * x.max(axis=2, keepdims=True) + x[0] for x in planes])


def test_exp_of_float32_over_its_whole_range():
    x = np.append(np.linspace(-110, 92, 200_000), [np.nan, np.inf, -np.inf, 0]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(run_on(math.exp, [x])[0], expected, rtol=1.2e-7, atol=2e-45)


def test_shapes_that_do_not_broadcast_fail_their_sample():
    with pytest.raises(SampleError, match=r"sample 1: operator \+ .*\(2, 3, 3\) with \(53, 1\)"):
        run_on(lambda x: x + np.ones((53, 1), "u1"), IMAGES[:2])


def test_a_chain_is_one_pass_and_gives_what_its_steps_give(tmp_path):
    def graph(images):
        scaled = fn.cast(images, dtype=types.FLOAT) * (fn.random.uniform(seed=1) + 2) - [10, 20, 30]
        return fn.cast(scaled * scaled / 300 + images, dtype=types.UINT8)

    @pipeline_def(batch_size=1)
    def chain():
        return graph(fn.decoders.image(fn.readers.file(file_root=make_folder(tmp_path))[0]))

    on_images = [line for line in chain().explain().splitlines() if "HWC" in line]
    assert len(on_images) == 2 and on_images[1].count("cast") == 2
    fused, plain = (run_example(lambda names: graph(names["images"]), tmp_path, optimize=o) for o in (True, False))
    assert_same(fused[0], plain[0])


def test_small_values_compile_nothing(monkeypatch):
    load, loaded = Kernel.load, set()
    monkeypatch.setattr(Kernel, "load", lambda kernel: loaded.add(kernel.function.__name__) or load(kernel))

    def graph(boxes):
        size = fn.stack(boxes.shape()[0] * 2, boxes.shape()[1] // 3)
        return fn.cond(size[0] > 2, lambda: fn.cat(boxes[:, 2:] - boxes[:, :2], boxes[:, ::2], axis=1), lambda: boxes)

    boxes = [RNG.random((n, 4), np.float32) for n in (3, 0, 1)]
    assert_same(run_on(graph, boxes), [np.hstack([boxes[0][:, 2:] - boxes[0][:, :2], boxes[0][:, ::2]]), *boxes[1:]])
    assert "run_chain" in loaded and not loaded & {"sweep", "copy_box"}


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("x + x", "uint8 HWC"),
        ("x + 1", "int32 HWC"),
        ("np.int8(1) + x", "int16 HWC"),
        ("np.ones(3) * x", "float32 HWC"),
        ("x * types.Constant(np.ones(3))", "float32 HWC"),
        ("x * types.Constant(1.0, types.FLOAT64)", "float64 HWC"),
        ("x * types.Constant(2).uint8()", "uint8 HWC"),
        ("x / x", "float32 HWC"),
        ("x.shape()[0] * 0.5", "float32 0-d"),
        ("np.uint64(1) - x * -1", "int64 HWC"),
        ("x[0] <= x", "bool HWC"),
        ("x[..., 0]", "uint8 HW"),
        ("x[newaxis('F'), :, 0]", "uint8 FHC"),
        ("x[None]", "uint8 4-d"),
    ],
)
def test_types_and_layouts(text, spec):
    x = types.Constant(IMAGES[0], layout="HWC")
    assert str(eval(text, {"x": x, "np": np, "types": types, "newaxis": newaxis}).spec) == spec


def test_scalar_constants():
    half = types.Constant(200.5)
    assert isinstance(half, types.ScalarConstant) and (half.dtype, float(half)) == (types.FLOAT, 200.5)
    assert (half.uint8().value, int(half.int8()), bool(types.ScalarConstant(0, types.BOOL))) == (201, 127, False)
    assert_same(run_on(lambda x: fn.flip(x, horizontal=types.Constant(1)), IMAGES), [x[:, ::-1] for x in IMAGES])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(x > 1) + (x > 2)", r"operator \+ .*all bools"),
        ("x / 2 & 1", "integers or bools"),
        ("x + x[:, :, 0]", "layouts 'HWC' and 'HW'"),
        ("x + [1, 2]", "cannot be broadcast"),
        ("math.sqrt('4')", "not str"),
        ("x[0, 0, 0, 0]", "too many indices"),
        ("x[1.5]", "must be an integer"),
        ("x[[0, 1]]", "must be an integer"),
        ("x[x > 0, 0]", "too many indices"),
        ("x[0, x > 0]", "one integer per sample"),
        ("x[x]", "one integer per sample"),
        ("x[::0]", "step cannot be 0"),
        ("x.shape()[3]", "outside axis 0"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(GraphError, match=message):
        eval(text, {"x": types.Constant(IMAGES[0], layout="HWC"), "math": math})


def test_a_node_is_no_sequence():
    node = types.Constant([1, 2])
    with pytest.raises(TypeError, match="not iterable"):
        list(node)
    assert node not in (None, "auto") and {node: 1}[node] == 1


@settings(max_examples=80, deadline=None)
@given(st.data(), hnp.array_shapes(min_dims=1, max_dims=5, max_side=9), st.sampled_from(["u1", "f4"]))
def test_indexing(data, shape, dtype):
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    samples = [
        RNG.uniform(0, 255, np.add(shape, more)).astype(dtype)
        for more in (0, 1, 9 if len(shape) > 2 else 3000 // 25 ** (len(shape) - 1))
    ]
    assert_same(run_on(lambda x: x[key], samples), [sample[key] for sample in samples])


def test_indexing_by_nodes():
    ks = [np.array(k, np.int16) for k in (5, -1, -40)]
    ours = run_on(lambda x, k: (x[k], x[k:, :k, ::k], x[-k::k]), IMAGES, ks)
    for n, key in enumerate([lambda k: k, lambda k: np.s_[k:, :k, ::k], lambda k: np.s_[-k::k]]):
        assert_same(ours[n], [image[key(int(k))] for image, k in zip(IMAGES, ks, strict=True)])


@pytest.mark.parametrize("key", [np.s_[1:-1, ::-1], np.s_[30:5:-1], np.s_[:, 2:40], np.s_[50:]])
def test_rows_and_columns_fuse_into_the_decoder(tmp_path, key):
    @pipeline_def(batch_size=7)
    def cut():
        return fn.decoders.image(fn.readers.file(file_root=make_folder(tmp_path))[0])[key]

    pipe = cut()
    assert "decoders.image + subscript" in pipe.explain()
    assert_same([np.array(x) for x in pipe.run()[0]], [x[key] for x in run_example("images", tmp_path)[0]])


def test_the_manual_runs(tmp_path):
    make_folder(tmp_path / "images")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "expressions.md").read_text(), re.DOTALL)
    paths = [str(ROOT), str(ROOT / "operators")]
    (tmp_path / "manual.py").write_text(f"import sys\nsys.path[:0] = {paths}\n" + "\n".join(blocks))
    result = subprocess.run([sys.executable, "manual.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["(4, 64, 64, 3)"] * 3
