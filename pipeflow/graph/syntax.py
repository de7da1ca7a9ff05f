"""Python's operators on nodes. The engine knows no operator, so each calls a function that an operator module gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from pipeflow.core.dtypes import DataType

if TYPE_CHECKING:
    from pipeflow.graph.node import DataNode

F = TypeVar("F", bound=Callable[..., Any])

_implementations: dict[str, Callable[..., Any]] = {}
loaders: list[Callable[[], object]] = []  # the top layer adds what imports those modules


@dataclass(frozen=True)
class NewAxis:
    """In a subscript, `newaxis` adds an axis of length 1, and `newaxis("F")` gives it a letter in the layout."""

    name: str | None = None

    def __call__(self, name: str | None = None) -> "NewAxis":
        if name is not None and not (isinstance(name, str) and len(name) == 1):
            raise ValueError(f"an axis is named by one letter, not {name!r}")
        return NewAxis(name)


newaxis = NewAxis()


def implements(feature: str) -> Callable[[F], F]:
    """Make a function the one behind "arithmetic", "subscript", "shape" or "property"."""

    def register(function: F) -> F:
        _implementations[feature] = function
        return function

    return register


def _use(feature: str, *inputs: Any, **options: Any) -> "DataNode":
    if feature not in _implementations:
        for load in loaders:
            load()
    nodes = [value for value in inputs if isinstance(value, Syntax)]
    waiting = next((node for node in nodes if type(node)._through is not Syntax._through), nodes[0])
    return waiting._through(_implementations[feature], *inputs, **options)


def _unary(function: str) -> Callable[[Any], "DataNode"]:
    return lambda self: _use("arithmetic", function, self)


def _binary(function: str, *, reflected: bool = False) -> Callable[[Any, Any], "DataNode"]:
    def method(self: Any, other: Any) -> Any:
        # Left to Python, `node != "word"` would be True for every sample.
        is_text = function in ("equal", "not_equal") and isinstance(other, str | bytes) and _is_data(self)
        if not (is_text or isinstance(other, Syntax | int | float | list | tuple | np.ndarray | np.generic)):
            return NotImplemented
        return _use("arithmetic", function, *((other, self) if reflected else (self, other)))

    return method


def _is_data(node: Any) -> bool:
    """Text, or something that was read. Any other node may be an argument, which code tests as in `size == "auto"`."""
    return node.spec.is_bytes or any(n.operator.phase == "read" for n in node.roots)


class Syntax:
    """The base of `DataNode`. Since `==` makes a node, compare nodes themselves with `is`."""

    __array_ufunc__: ClassVar[None] = None  # NumPy then leaves `array * node` to us
    __iter__: ClassVar[None] = None  # otherwise Python would count through `__getitem__` without end

    __neg__, __abs__, __invert__ = _unary("negative"), _unary("abs"), _unary("invert")
    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("quotient"), _binary("quotient", reflected=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __and__, __rand__ = _binary("and"), _binary("and", reflected=True)
    __or__, __ror__ = _binary("or"), _binary("or", reflected=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", reflected=True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", reflected=True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", reflected=True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def _through(self, function: Callable[..., "DataNode"], /, *inputs: Any, **options: Any) -> "DataNode":
        """A `Deferred` node makes the call wait."""
        return function(*inputs, **options)

    def __pos__(self: Any) -> "DataNode":
        same: DataNode = self
        return same

    def __getitem__(self, key: Any) -> "DataNode":
        return _use("subscript", self, key)

    def shape(self, *, dtype: DataType | None = None, device: str = "cpu") -> "DataNode":
        """Each sample's shape, by default as int64."""
        return _use("shape", self, dtype=dtype, device=device)

    def property(self, key: str, *, device: str = "cpu") -> "DataNode":
        """See `fn.get_property`."""
        return _use("property", self, key=key, device=device)

    def source_info(self, *, device: str = "cpu") -> "DataNode":
        """The name of the file or record that each sample comes from, as UTF-8 bytes."""
        return self.property("source_info", device=device)
