"""`fn.cond`, `fn.switch` and `enable_conditionals=True`, against the same Python run on each sample by itself."""

import functools
import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from pipeflow import GraphError, Loader, SampleError, SampleWarning, fn, pipeline_def, types
from pipeflow.graph.conversion import converted
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit
from pipeflow.pipeline import do_not_convert
from qa.support.conformance import assert_same, make_folder, picture, run_example, run_on

NUMBERS = [np.array(n, np.int32) for n in (3, 0, -2, 7, 1, 0, 12, 4)]
IMAGES = [picture(40 + n, 50 - n, seed=n) for n in range(len(NUMBERS))]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("conditionals"))


@dataclass(frozen=True, eq=False)
class Spy(Operator):
    seen: list

    def run_cpu(self, ctx, batch):
        self.seen.extend(batch[n].item() for n in range(len(batch)))
        return batch


def test_a_branch_sees_only_its_samples():
    seen = [[], [], []]

    def graph(x):
        return fn.switch(abs(x) % 2, [functools.partial(emit, Spy(part)) for part in seen], x)

    assert_same(run_on(graph, NUMBERS, prefetch_queue_depth=1), NUMBERS)
    assert (seen[0][:5], seen[1][:3], seen[2]) == ([0, -2, 0, 12, 4], [3, 7, 1], [])


@pytest.mark.parametrize("optimize", [True, False])
def test_nested_branches_with_ragged_tuples_and_dicts(optimize):
    def graph(x, image):
        def positive():
            return {"pair": (fn.cond(x > 3, lambda: image[:x], lambda: fn.flip(image)), x * 2), "tag": 1}

        result = fn.cond(x > 0, positive, lambda: {"pair": (image, 0), "tag": 2.5})
        return *result["pair"], result["tag"]

    images, doubled, tags = run_on(graph, NUMBERS, IMAGES, layout=["", "HWC"], optimize=optimize)
    assert_same(images, [i[:x] if x > 3 else i[:, ::-1] if x > 0 else i for x, i in zip(NUMBERS, IMAGES, strict=True)])
    assert_same(doubled, [np.int32(max(x * 2, 0)) for x in NUMBERS])
    assert_same(tags, [np.float32(1 if x > 0 else 2.5) for x in NUMBERS])


def test_fifteen_branches():
    def graph(x, image):
        return fn.switch(x + 2, [lambda image, n=n: image[n:] for n in range(15)], image)

    assert_same(run_on(graph, NUMBERS, IMAGES), [image[x + 2 :] for x, image in zip(NUMBERS, IMAGES, strict=True)])


def test_a_draw_in_a_branch_is_the_one_that_the_sample_gets_anywhere():
    def graph(x):
        return fn.random.uniform(seed=5), fn.cond(x > 0, lambda: fn.random.uniform(seed=5), lambda: 9)

    plain, chosen = run_on(graph, NUMBERS)
    assert_same(chosen, [draw if x > 0 else np.float32(9) for x, draw in zip(NUMBERS, plain, strict=True)])


def test_image_stages_fuse_inside_a_branch(root):
    @pipeline_def(batch_size=7)
    def choose():
        encoded, labels = fn.readers.file(file_root=root)
        return fn.cond(
            labels, lambda: fn.flip(fn.resize(fn.decoders.image(encoded), size=8)), lambda: np.zeros((8, 8, 3), "u1")
        )

    pipe = choose()
    assert "decoders.image + resize + flip" in pipe.explain() and "in branch 0 of #2" in pipe.explain()
    (expected,) = run_example("fn.flip(fn.resize(images, size=8))", root)
    assert_same(list(pipe.run()[0].as_array()), [image * (n >= 3) for n, image in enumerate(expected)])


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_failures_in_a_branch_follow_on_error(root, on_error):
    @pipeline_def(batch_size=7, seed=1, on_error=on_error)
    def choose():
        encoded, labels = fn.readers.file(file_root=root)
        images = fn.decoders.image(encoded)
        return fn.cond(labels == 0, lambda: images[30], lambda: images[0]), images[0], labels

    with Loader(choose()) as loader:  # of the first class only the second image is too small; others are too
        if on_error == "raise":
            with pytest.raises(SampleError, match=r"1\.png: subscript .*index 30 is outside"):
                next(iter(loader))
            return
        with pytest.warns(SampleWarning):
            ((chosen, first_rows, labels),) = loader
        assert [error.index for error in loader.pipe.failures] == [1]
    assert len(labels) == (6 if on_error == "skip" else 7)
    assert [np.array_equal(a, b) for a, b in zip(chosen, first_rows, strict=True)] == (labels[:, 0] != 0).tolist()


def test_a_bad_index_fails_its_sample():
    with pytest.warns(SampleWarning, match="there is no branch"):
        kept = run_on(lambda x: fn.switch(x, [lambda: x + 0] * 4), NUMBERS, on_error="skip")
    assert [int(x) for x in kept] == [3, 0, 1, 0]


def test_samples_that_are_permuted_together_stay_together_when_one_fails():
    def graph(x, image):
        order = fn.batch_permutation()
        return fn.permute_batch(x, indices=order), fn.permute_batch(image[41].shape()[0], indices=order)

    with pytest.warns(SampleWarning):
        numbers, widths = run_on(graph, NUMBERS, IMAGES, on_error="skip")
    assert sorted(zip(map(int, widths), map(int, numbers), strict=True)) == [
        (50 - n, NUMBERS[n]) for n in range(7, 1, -1)
    ]


def leaking(x):
    inside = []
    fn.cond(x, lambda: inside.append(x + 1), lambda: None)
    return inside[0]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (leaking, "only in one branch"),
        (lambda x: leaking(x) + 1, "only in one branch"),
        (lambda x: fn.cond(x, x, x), "must be functions"),
        (lambda x: fn.cond(x, lambda: x, lambda: x / 2), "int32 0-d and float32 0-d"),
        (lambda x: fn.cond(x, lambda: (x, x), lambda: x), "same kind of result"),
        (lambda x: fn.cond(fn.stack(x, x), lambda: 1, lambda: 2), "one value to choose by"),
        (lambda x: fn.switch(x / 2, [lambda: x]), "must be an integer"),
        (lambda x: x if x else -x, "enable_conditionals=True"),
    ],
)
def test_mistakes_with_cond(graph, message):
    with pytest.raises(GraphError, match=message):
        run_on(graph, NUMBERS)


# Functions that mean the same for a node and for one number.


def ladder(x):
    if x > 5:
        y = x * 2
    elif x > 0:
        y, _unused = x + 100, "only here"
    else:
        y = 0
    if x:
        y += 1
    return y


def logic(x):
    return (x > 0 and x < 5 and not x == 3) or 0 <= x - 7 < 2 or (not x and x > -1)  # noqa: SIM201


def operands(x):
    return (x and x + 5) or -1


def truths(x):
    return 1 if x and x > 3 else 2


def early(x):
    if x < 0:
        return -x
    if x > 3:
        if x > 10:
            return x * 0
        x = x + 1
    return ladder(x)


def python_conditions(x, steps=(1, None, 2, 5, 9), *, skip=2):
    for step in steps:
        if step is None or step == skip:
            continue
        if step > 6:
            break
        if x > step:
            x = x - step
    if (n := len(steps)) > 99 and x:
        return n
    return x if steps else None


def closures(x):
    total = x

    def add(amount):
        nonlocal total
        if total > 2:
            total = total + amount

    add(10)
    add(100)
    return sum([total if total > n else -total for n in (0, 1)]) + (lambda y: y if y > 0 else 1)(x)


def containers(x):
    table, row, thing = {"a": x}, [x, x], SimpleNamespace(value=x)
    if x > 1:
        table["a"] = table["a"] + 1
        table["b"] = thing.value = x * 2
        for n in range(2):
            row[n] = row[n] + n + 1
    else:
        table["b"] = table["a"] + row[0] + thing.value
    return table["a"] + 10 * table["b"] + 100 * row[0] + 1000 * row[1] + 10000 * thing.value


def recursive(x, depth=2):
    if depth and x > 1:
        return recursive(x // 2, depth - 1) + 100
    return x


class Base:
    def __call__(self, x):
        return x if x > 0 else x - 1


class Derived(Base):
    __step = 3

    def __call__(self, x):
        if x > 3:
            x = x + self.__step
        return super().__call__(x)


def wrapping(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x) + 1

    return wrapper


def callables(x):
    return Derived()(x) + functools.partial(recursive, depth=1)(x) + wrapping(ladder)(x) + DOUBLE_IF_BIG(x)


DOUBLE_IF_BIG = lambda x: x * 2 if x > 3 else x  # noqa: E731
ALIKE = [ladder, logic, operands, truths, early, python_conditions, closures, containers, recursive, callables]


@pytest.mark.parametrize("function", ALIKE)
def test_converted_code_does_for_each_sample_what_python_does(function):
    expected = [function(int(x)) for x in NUMBERS]
    assert [sample.item() for sample in run_on(converted(function), NUMBERS)] == expected
    assert [converted(function)(int(x)) for x in NUMBERS] == expected


def one_sided(x):
    if x:
        y = x
    return y + 1


def mismatched(x):
    y = x
    if x:
        y = x / 2
    return y


def breaking(x):
    for _ in range(2):
        if x:
            break
    return x


def falling_off(x):
    if x:
        return x


@do_not_convert
def untouched(x):
    return x if x else 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (one_sided, r"'y' is not assigned on both sides of if \(.*test_conditionals.py:{}\)"),
        (mismatched, r"'y' has no value after if .*float32 0-d and int32 0-d"),
        (breaking, "cannot be left by break"),
        (falling_off, "the function's result has no value"),
        (lambda x: untouched(x), "no truth value"),
    ],
)
def test_mistakes_with_if(function, message):
    with pytest.raises(GraphError, match=message.format(function.__code__.co_firstlineno + 1)):
        run_on(converted(function), NUMBERS)
    assert_same(run_on(lambda x: x + 0, NUMBERS), NUMBERS)  # no branch is left open


def test_a_pipeline_with_conditionals_keeps_the_users_lines(root):
    @pipeline_def(batch_size=7, enable_conditionals=True)
    def augment(size):
        encoded, labels = fn.readers.file(file_root=root)
        images = fn.decoders.image(encoded)
        if labels == 1 or types.Constant(0):
            lines.append(inspect.currentframe().f_lineno + 1)
            images = fn.resize(images, size=size)
        return images

    lines = []
    assert [shape[:2] == (5, 5) for shape in augment(5).run()[0].shape()] == [3 <= n < 6 for n in range(7)]
    with pytest.raises(GraphError, match=rf"^resize \(.*test_conditionals.py:{lines[0]}\)"):
        augment((1, 2, 3, 4))


def test_a_switch_of_one_branch():
    def graph(x):
        return fn.switch(x * 0, [lambda: {"twice": (x + x,)}])["twice"][0]

    assert_same(run_on(graph, NUMBERS), [number + number for number in NUMBERS])
