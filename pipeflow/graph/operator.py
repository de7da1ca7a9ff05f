"""The primitive that every node runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.spec import Spec
from pipeflow.graph.node import Node

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu
    from pipeflow.runtime.context import Context


@dataclass(frozen=True)
class Argument:
    """The rule for a numeric argument. A constant is checked while tracing, and a node's values sample by sample.

    The operator receives float64 of shape `[N]` if `width` is 1, else `[N, width]` (a single value is repeated).
    A `width` of None takes any number of values.
    """

    width: int | None = 1
    test: Callable[[Array], Array] = np.isfinite
    expected: str = "finite"

    def shaped(self, name: str, values: Array) -> Array:
        rows = values.reshape(len(values), -1).astype(np.float64)
        count = rows.shape[1]
        if count == 0 or (self.width is not None and count not in (1, self.width)):
            wanted = {None: "at least 1 value", 1: "1 value"}.get(self.width, f"1 or {self.width} values")
            raise ValueError(f"{name} takes {wanted}, not {count}")
        if self.width == 1:
            return rows[:, 0]
        return rows if self.width is None or count == self.width else rows.repeat(self.width, axis=1)

    def accepts(self, values: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):  # the tests are given NaNs and infinities, to refuse them
            return np.asarray(self.test(values).reshape(len(values), -1).all(axis=1))

    def complaint(self, name: str, value: Array) -> str:
        return f"{name} must be {self.expected}, not {value.tolist()}"


def between(low: float, high: float, width: int | None = 1) -> Argument:
    """The rule that every value is from `low` to `high`, inclusive."""
    return Argument(width, lambda values: (values >= low) & (values <= high), f"from {low} to {high}")


def positive(width: int | None = 1) -> Argument:
    """The rule that every value is positive and finite."""
    return Argument(width, lambda values: np.isfinite(values) & (values > 0), "positive and finite")


@dataclass(frozen=True)
class Operator:
    """A frozen dataclass whose fields are the settings that all samples share.

    `run_cpu` and `run_gpu` take a `Context`, one `Ragged` per input, and each argument as an `[N, ...]` host array,
    constant or not. They return a `Ragged` or a tuple of them, and never change their inputs. Successive batches run
    at the same time, so an operator keeps no state.
    """

    rules: ClassVar[Mapping[str, Argument]] = {}
    phase: ClassVar[str] = "process"  # or "read", "decode" or "transfer": what a profile counts its time as
    is_constant: ClassVar[bool] = False  # whether all samples are the same
    ragged_arguments: ClassVar[tuple[str, ...]] = ()  # those that may differ in shape, and so arrive as a `Ragged`

    def infer(self, *inputs: Spec) -> Spec | tuple[Spec, ...]:
        """The outputs' type, rank and layout. Raise ValueError for inputs that can never work."""
        return inputs[0]

    def known_shape(self, node: Node, index: int) -> tuple[int | None, ...] | None:
        """The shape of every sample of an output, if tracing can tell. None stands for an unknown extent."""
        return None

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        """Compile what the node needs. Called by `Pipeline.build`."""

    def describe(self, node: Node, device: "Gpu | None") -> str:
        """A remark for `Pipeline.explain`."""
        return ""

    def run_cpu(self, ctx: "Context", *inputs: Any, **arguments: Any) -> Any:
        raise NotImplementedError

    def run_gpu(self, ctx: "Context", *inputs: Any, **arguments: Any) -> Any:
        raise NotImplementedError
