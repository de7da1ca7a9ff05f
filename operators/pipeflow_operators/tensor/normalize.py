"""Standardising by a sample's own statistics, or by given ones."""

from typing import Any

from pipeflow import types
from pipeflow.custom import DataNode, DeviceName, Numbers, PerSample, as_node, operator
from pipeflow.families.expression import Call, Operand, call, expression
from pipeflow.families.expression import cast as cast_term
from pipeflow.types import Constant, DataType, as_dtype
from pipeflow_operators.slips import warn_of_fractions
from pipeflow_operators.tensor.axes import Integers, chosen_axes
from pipeflow_operators.tensor.reductions import converted, real_type, reduce


@operator(gpu=True)
def normalize(
    data: DataNode,
    /,
    *,
    axes: Integers | None = None,
    axis_names: str | None = None,
    mean: PerSample[Numbers] | None = None,
    stddev: PerSample[Numbers] | None = None,
    batch: bool = False,
    ddof: int = 0,
    epsilon: float = 0.0,
    scale: float = 1.0,
    shift: float = 0.0,
    dtype: DataType = types.FLOAT,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """`(data - mean) / stddev * scale + shift`. Where the deviation is 0, the result is `shift`.

    >>> fn.normalize(audio, epsilon=1e-6)
    >>> fn.normalize(images, axis_names="HW", stddev=60.0, scale=64, shift=128, dtype=types.UINT8)

    Args:
        axes: The axes to take statistics along. By default those where `mean` or `stddev` has length 1, or all.
        axis_names: Their letters, instead.
        mean: Used instead of the data's. It is broadcast to the data's shape.
        stddev: Likewise.
        batch: Take the statistics over the whole batch, on which each result then depends.
        ddof: Divide the variance by the count less this.
        epsilon: Added to the variance.
    """
    data = as_node(data)
    data = data if device in (None, "cpu") else data.to(device or "cpu")
    if not epsilon >= 0:
        raise ValueError(f"epsilon must be at least 0, not {epsilon}")
    warn_of_fractions(data, mean, stddev)
    real = real_type(data.spec.dtype, dtype)
    centre, spread = (
        None
        if value is None
        else converted(value, real)
        if isinstance(value, DataNode)
        else Constant(value, dtype=real)
        for value in (mean, stddev)
    )
    if axes is None and not axis_names and (centre is None) != (spread is None):
        axes = _axes_of(data, as_node(spread if centre is None else centre))
    along: dict[str, Any] = {"axes": chosen_axes(data.spec, axes, axis_names), "keep_dims": True}
    if centre is None:
        centre = reduce("sum", real, data, None, 0, batch, **along)
    if measured := spread is None:
        spread = reduce("deviations", real, data, centre, ddof, batch, **along)

    def gain(deviation: Operand | Call, added: Operand, factor: Operand, zero: Operand) -> Call:
        if measured or epsilon:
            variance = deviation if measured else call("multiply", deviation, deviation)
            deviation = call("sqrt", call("add", variance, added))
        return call("where", call("not_equal", deviation, zero), call("divide", factor, deviation), zero)

    def standardised(x: Operand, middle: Operand, factor: Operand, offset: Operand) -> Call:
        return cast_term(call("add", call("multiply", call("subtract", x, middle), factor), offset), as_dtype(dtype))

    added, factor, zero, offset = (Constant(value, dtype=real) for value in (epsilon, scale, 0, shift))
    gains = expression(gain, as_node(spread), added, factor, zero)
    return expression(standardised, data, centre, gains, offset, device=device, name=name)


def _axes_of(data: DataNode, given: DataNode) -> tuple[int, ...]:
    extents = (1,) * (data.spec.ndim - given.spec.ndim) + given.extents
    if None in extents:
        raise ValueError("give axes: the shape of mean or stddev is not known while tracing")
    return tuple(axis for axis, extent in enumerate(extents) if extent == 1)
