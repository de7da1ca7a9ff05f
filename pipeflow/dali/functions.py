"""DALI's other operators that call Python. Each is a form of `fn.python_function`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from PIL import Image

from pipeflow.core.dtypes import Array, DataType, as_dtype
from pipeflow.external.function import python_function
from pipeflow.graph.node import DataNode, DeviceName
from pipeflow.graph.registry import COMMON_HINTS, refuse_unknown
from pipeflow.graph.trace import as_node, calling

__all__ = ["NumbaFunction", "numba_function"]


def converting(convert: Callable[[Any], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, given `convert` of each sample."""
    return lambda *inputs: function(*([*map(convert, x)] if isinstance(x, list) else convert(x) for x in inputs))


def dl_tensor_python_function(
    *inputs: DataNode, function: Callable[..., Any], synchronize_stream: bool = True, **options: Any
) -> Any:
    """`fn.python_function` for a function that takes and returns DLPack capsules. `synchronize_stream` is a hint."""
    options.setdefault("batch_processing", True)  # as DALI does, though its signature says otherwise
    return python_function(*inputs, function=converting(lambda array: array.__dlpack__(), function), **options)


def dump_image(
    images: DataNode,
    /,
    *,
    suffix: str = "",
    input_layout: str = "HWC",
    device: DeviceName | None = None,
    name: str | None = None,
    **hints: Any,
) -> DataNode:
    """Write each batch over the last, as `<row>-<suffix>-0.ppm` in the working directory, and pass the images on."""

    def write(batch: list[Array]) -> None:
        for row, image in enumerate(batch):
            Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(f"{row}-{suffix}-0.ppm")

    with calling("dump_image"):
        refuse_unknown(hints, COMMON_HINTS)
        images = as_node(images)
        if (images.spec.dtype, images.spec.ndim, images.spec.layout or "HWC", input_layout) != (
            np.dtype("u1"),
            3,
            "HWC",
            "HWC",
        ):
            raise ValueError(f"the input must be uint8 HWC, not {images.spec}")
        python_function(images.cpu(), function=write, num_outputs=0, batch_processing=True, name=name)
        return images.to(device or images.device)


def numba_function(
    *inputs: DataNode,
    run_fn: Callable[..., None],
    out_types: Sequence[DataType],
    in_types: Sequence[DataType],
    outs_ndim: Sequence[int],
    ins_ndim: Sequence[int],
    setup_fn: Callable[..., None] | None = None,
    batch_processing: bool = False,
    device: DeviceName | None = None,
    **options: Any,
) -> Any:
    """Compile `run_fn(*outputs, *inputs)`, which fills its outputs, and call it on the CPU.

    Args:
        setup_fn: Takes the outputs' and the inputs' shapes, each as `[which][sample][axis]`, and fills in the first.
            Without it, the outputs have the inputs' shapes.
        batch_processing: Call `run_fn` once per batch, with lists of samples.
    """
    run, setup = (f and numba.njit(getattr(f, "py_func", f), nogil=True) for f in (run_fn, setup_fn))

    def on_batch(*batches: list[Array]) -> tuple[list[Array], ...]:
        shapes = wanted = tuple(np.array([sample.shape for sample in batch], np.int64) for batch in batches)
        if setup:
            setup(wanted := tuple(np.zeros((len(batches[0]), ndim), np.int64) for ndim in outs_ndim), shapes)
        kinds = zip(wanted, out_types, strict=False)
        outputs = tuple([np.zeros(shape, as_dtype(dtype)) for shape in each] for each, dtype in kinds)
        everything = *outputs, *batches
        for arguments in [map(numba.typed.List, everything)] if batch_processing else zip(*everything, strict=True):
            run(*arguments)  # type: ignore[misc]
        return outputs

    def on_sample(*samples: Array) -> tuple[Array, ...]:
        return tuple(output[0] for output in on_batch(*([sample] for sample in samples)))

    with calling("numba_function"):
        if device not in (None, "cpu"):
            raise ValueError("it has no GPU form. For a kernel that runs on both devices, see pipeflow.custom")
        given = [(node.spec.dtype, node.spec.ndim) for node in map(as_node, inputs)]
        if given != [*zip(map(as_dtype, in_types), ins_ndim, strict=True)]:
            raise ValueError(f"in_types and ins_ndim do not describe the inputs, which are {given}")
        batched = bool(batch_processing or setup)  # `setup_fn` sees the whole batch
        declared = {"num_outputs": len(out_types), "output_dtypes": out_types, "output_ndims": outs_ndim}
        options |= declared | {"batch_processing": batched, "thread_safe": True}
        return python_function(*inputs, function=on_batch if batched else on_sample, device="cpu", **options)


def NumbaFunction(*arguments: Any, **options: Any) -> Callable[..., Any]:
    """`numba_function` in the object API."""
    names = "run_fn", "out_types", "in_types", "outs_ndim", "ins_ndim", "setup_fn", "device", "batch_processing"
    return functools.partial(numba_function, **dict(zip(names, arguments, strict=False)), **options)
