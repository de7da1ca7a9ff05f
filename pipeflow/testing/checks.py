"""What must hold for every operator, checked on the examples in its docstring."""

import ast
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

from pipeflow import Loader, cuda, fn, types
from pipeflow.custom import DataNode, DeviceName, emit
from pipeflow.errors import GraphError, SampleError
from pipeflow.graph import deferred, trace
from pipeflow.graph.registry import Entry, entries
from pipeflow.pipeline import runner_of
from pipeflow.testing.inputs import FILES, Given, make_folder
from pipeflow.testing.running import Example, example_pipeline, one_epoch
from pipeflow.types import Array


def check_operator(operator: str | Callable[..., Any], /, **names: Any) -> None:
    """Run the `>>>` examples of an operator, given by its name or itself. Raises AssertionError at the first fault.

    A sample must not depend on its batch, on the threads, on optimisation, or on whether an argument is a constant
    or a node. `gpu=True` must be true, and where there is a GPU, it must agree with the CPU.

    Examples may use `fn`, `types`, `np`, `device`, and the nodes `encoded`, `images`, `labels`, `squares`, `masks`,
    `clips`, `volumes`, `audio`, `boxes`, `box_labels` and `points`, which have 7 samples. `names` adds others.
    """
    found = [entry for name, entry in entries.items() if operator in (name, entry.function)]
    if not found:
        raise ValueError(f"{operator!r} is not a registered operator. Import the module that declares it first")
    (entry,) = found
    if not entry.summary or not any(f"fn.{entry.name}(" in example for example in entry.examples):
        raise AssertionError(f"the docstring of {entry.name} needs a summary, and a line `>>> fn.{entry.name}(...)`")
    with tempfile.TemporaryDirectory() as root:
        make_folder(root)
        for example in entry.examples:
            case = _Case(entry, example, root, names)
            for check in case.checks:
                try:
                    check()
                except AssertionError as error:
                    raise AssertionError(f"{example}: {check.__doc__}\n{error}") from error


def assert_same(actual: Sequence[Array], expected: Sequence[Array], tolerance: float = 0.0) -> None:
    """Compare two lists of samples: their count, dtypes, shapes and values."""
    np.testing.assert_equal(len(actual), len(expected), "the number of samples")
    for n, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_equal((ours.dtype, ours.shape), (theirs.dtype, theirs.shape), f"sample {n}")
        if tolerance and ours.dtype.kind != "U":
            np.testing.assert_allclose(ours.astype(float), theirs, rtol=0, atol=tolerance, err_msg=f"sample {n}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"sample {n}")


@dataclass(frozen=True)
class _Case:
    entry: Entry
    example: str
    root: str
    names: Mapping[str, Any]

    @property
    def checks(self) -> list[Callable[[], None]]:
        arguments = [self.arguments, self.varying_arguments, self.unknown_argument]
        return [self.batches, self.optimisation, *arguments, self.devices]

    def batches(self) -> None:
        """A sample must not depend on the threads, nor on its batch unless the operator says `mixes=True`."""
        runs = [(4, 1), (4, 4)] if self.entry.mixes else [(1, 1), (len(FILES), 1), (3, 4)]
        first, *others = (self._run(batch_size=size, num_threads=threads) for size, threads in runs)
        counts = {len(output) for output in first}
        _require(counts == {len(FILES)} or counts == {self._epoch_size()}, "samples are missing")
        _require(self.entry.mixes or all(_has_values(s) for o in first for s in o), "empty or NaN")
        for other in others:
            _compare(other, first)

    def optimisation(self) -> None:
        """Fusing may change a value by one uint8 level at most."""
        plain = self._run(optimize=False)
        _compare(self._run(), plain, 1 if plain[0][0].dtype == np.uint8 else 1e-3)

    def arguments(self) -> None:
        """A node must do as an argument what a constant does."""
        if example := self._wrapped(lambda value, _: _as_node(value), lambda p: "DataNode" in str(p)):
            _compare(self._run(example), self._run())

    def varying_arguments(self) -> None:
        """Each sample must get its own value of an argument."""

        def is_number(parameter: inspect.Parameter) -> bool:
            kind = str(parameter.annotation)
            return type(parameter.default) in (int, float) and ("DataNode" in kind or kind == str(parameter.empty))

        if not self.entry.mixes and (example := self._wrapped(_alternating, is_number)):
            try:
                alone = self._run(example, batch_size=1)
            except (GraphError, SampleError):  # it takes no node, or its default does not suit the example
                return
            _compare(self._run(example, batch_size=len(FILES)), alone)

    def unknown_argument(self) -> None:
        """An unknown argument must be refused by name."""
        if self.example == self.entry.examples[0]:
            with np.testing.assert_raises_regex(TypeError, "no_such_option"):
                self._run(self.example.removesuffix(")") + ", no_such_option=1)")

    def devices(self) -> None:
        """`gpu=True` must be given if, and only if, the operator has a GPU form, which must agree with the CPU's."""
        declared = "gpu" in self.entry.backends
        if declared and not cuda.obstacle():
            on_cpu = self._run()
            _compare(self._run(device="gpu"), on_cpu, 1 if on_cpu[0][0].dtype.kind in "iu" else 1e-2)
        elif (traced := self._traces_on_a_gpu()) is not None:
            _require(traced == declared, "it has none" if declared else "it has one")

    def _wrapped(self, wrap: Callable[[Any, Any], Any], chosen: Callable[[inspect.Parameter], bool]) -> Example | None:
        """The example with `wrap(value, default)` for the chosen keyword arguments, if it has any."""
        tree = ast.parse(self.example, mode="eval")
        if not self.example.startswith("fn.") or not isinstance(call := tree.body, ast.Call):
            return None
        parameters = inspect.signature(eval(ast.unparse(call.func), {"fn": fn})).parameters
        words = [word for word in call.keywords if (found := parameters.get(word.arg or "")) and chosen(found)]
        for word in words:
            word.value = ast.Call(ast.Name("wrap"), [word.value, ast.Constant(word.arg)], [])
        more = {"wrap": lambda value, name: wrap(value, parameters[name].default)}
        return (lambda names: eval(ast.unparse(tree), names | more)) if words else None

    def _traces_on_a_gpu(self) -> bool | None:
        """None if tracing cannot tell, because it would have to run something there."""
        with mock.patch.object(cuda, "obstacle", lambda: None), mock.patch.object(cuda, "open_device", _no_device):
            try:
                pipe = example_pipeline(self._traced_at_once, self.root, "gpu", self.names)
            except GraphError:
                return False
            except NotImplementedError:
                return None
        with closing(pipe):
            graph = runner_of(pipe).definition.graph
            assert graph is not None
            own = [node for node in graph.nodes if node.origin.operator == self.entry.name]
            return True if any(node.device == "gpu" for node in own) else None

    def _traced_at_once(self, names: dict[str, Any]) -> Any:
        """An external source would wait for `build`, which needs the device."""
        outputs = eval(self.example, names)
        deferred.finish_all(trace.active_trace().waiting)
        return outputs

    def _epoch_size(self) -> int:
        with Loader(example_pipeline(self.example, self.root, "cpu", self.names, batch_size=1)) as loader:
            return len(loader)

    def _run(self, example: Example | None = None, device: DeviceName = "cpu", **settings: Any) -> list[list[Array]]:
        return one_epoch(example_pipeline(example or self.example, self.root, device, self.names, **settings))[1:]


def _compare(actual: list[list[Array]], expected: list[list[Array]], tolerance: float = 0) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs, tolerance)


def _has_values(sample: Array) -> bool:
    return bool(sample.size and (sample.dtype.kind == "U" or np.isfinite(sample).all()))


def _require(ok: object, complaint: str) -> None:
    if not ok:
        raise AssertionError(complaint)


def _as_node(value: Any) -> DataNode:
    if isinstance(value, DataNode):
        return value
    array = np.array(value)
    return fn.cast(types.Constant(array, dtype=array.dtype), dtype=array.dtype)  # the cast keeps it from being folded


def _alternating(value: Any, default: float) -> Any:
    if type(value) not in (int, float):
        return value
    both = np.array([value, default])
    return emit(Given("", lambda n: both[n % 2, ...]))


def _no_device(device_id: int | None) -> None:
    raise NotImplementedError
