"""Every operator of `fn`, run at once on one sample: `eager.resize(image, size=224)`.

Inputs are arrays, tensors, PIL images or bytes. Decoders and image operators also take a file's path, and the latter
decode a file first. Results are NumPy arrays, or torch tensors if an input is one. Each call runs a pipeline of one
step, so it gives what a pipeline would, and leaves no thread behind.
"""

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from pipeflow import fn
from pipeflow.building.structure import flatten
from pipeflow.core import dlpack
from pipeflow.custom import Context, DataNode, Extents, Node, Operator, Ragged, Spec, as_node, calling, emit
from pipeflow.external.forms import AsText, form_of
from pipeflow.families.image.unlabelled import MOST_BANDS, MOST_CHANNELS
from pipeflow.graph import registry
from pipeflow.pipeline import Pipeline
from pipeflow.runtime.inputs import Converter, spec_of
from pipeflow.tensors import Batch

_DATA = (np.ndarray, Image.Image, bytes, bytearray, memoryview)
_SOURCES = ("readers", "external_source")


@dataclass(frozen=True, eq=False)
class _Input(Operator):
    array: Any
    layout: str

    def infer(self, *inputs: Spec) -> Spec:
        return spec_of(self.array, self.layout)

    def known_shape(self, node: Node, index: int) -> Extents:
        return tuple(self.array.shape)

    def run_cpu(self, ctx: Context) -> Ragged:
        return Ragged.dense(self.array[None]).take(np.zeros(ctx.size, np.int64))  # a failure is retried in bulk

    run_gpu = run_cpu


def _guessed_layout(shape: tuple[int, ...], is_torch: bool) -> str:
    """An image's or a clip's channels are the short axis. If both ends are short, the library's habit decides."""
    if len(shape) not in (3, 4):
        return ""
    first, last = shape[-3] <= MOST_CHANNELS, shape[-1] <= MOST_CHANNELS
    bands_last = shape[-1] <= MOST_BANDS and shape[-1] < min(shape[-3:-1])
    first |= is_torch and not last and not bands_last
    return "F" * (len(shape) - 3) + ("CHW" if first and (is_torch or not last) else "HWC") if first or last else ""


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_data(value: Any) -> bool:
    return isinstance(value, _DATA) or dlpack.producer_of(value) is not None


def _node(value: Any, layout: str | None = None) -> DataNode:
    if isinstance(value, DataNode):
        raise TypeError("eager takes data, not nodes. Inside a pipeline, use fn")
    if isinstance(value, list | tuple) and any(isinstance(v, Image.Image) or getattr(v, "ndim", 0) > 2 for v in value):
        raise TypeError("eager takes one sample, not a list of images. Call it for each, or stack a clip's frames")
    if not _is_data(value) and not isinstance(value, str | os.PathLike):
        return as_node(value)
    array = Converter(copy=False, gpu=True).sample(value.detach() if _is_torch(value) else value)
    layout = _guessed_layout(array.shape, _is_torch(value)) if layout is None else layout
    return emit(_Input(array, layout), device="cpu" if isinstance(array, np.ndarray) else "gpu")


def _input(value: Any, parameter: str, layout: str | None) -> DataNode:
    """A positional input, read and decoded as far as the name of its parameter asks."""
    node = _node(value, layout)
    if parameter in ("images", "encoded") and isinstance(value, str | os.PathLike):
        node = fn.io.file.read(node)
    if parameter == "images" and isinstance(value, Image.Image) and value.mode in ("P", "PA"):
        warnings.warn(
            'the image has a palette, so its values are indices and not colours. Give image.convert("RGB"), or for a '
            "mask np.asarray(image) and interp_type=types.INTERP_NN",
            stacklevel=3,
        )
    return fn.decoders.image(node) if parameter == "images" and node.spec.is_bytes else node


def _sample(node: Any, batch: Batch, as_torch: bool) -> Any:
    """A copy, since a pipeline's buffers are whole pages."""
    if isinstance(node, DataNode) and isinstance(form := form_of(node), AsText):
        return form.texts(batch)[0]
    if as_torch:
        return sys.modules["torch"].from_dlpack(batch[0]).clone()
    return np.array(batch.as_cpu()[0])


@functools.cache
def _at_once(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    takes_nodes = {p.name for p in parameters if p.annotation in (DataNode, DataNode | None)}
    positional = [p.name for p in parameters if p.kind <= p.VAR_POSITIONAL]
    mixes_images = name in registry.entries and registry.entries[name].mixes and positional[:1] == ["images"]

    @functools.wraps(function)
    def run(*inputs: Any, input_layout: str | None = None, **arguments: Any) -> Any:
        if mixes_images and inputs and getattr(inputs[0], "ndim", 0) > 3:
            warnings.warn(
                f"eager takes one sample, so {name} takes this for a clip, and has no other to mix it with. To mix a "
                f"batch, use fn.{name} in a pipeline",
                stacklevel=2,
            )
        places = [value.__dlpack_device__() for value in inputs if _is_torch(value) and value.is_cuda]
        pipe = Pipeline(1, 1, device_id=places[0][1] if places else None, prefetch_queue_depth=0)
        with contextlib.closing(pipe):
            with pipe:
                with calling(name):
                    nodes = list(inputs)
                    for n, (value, key) in enumerate(
                        zip(inputs, positional + positional[-1:] * len(inputs), strict=False)
                    ):
                        if value is not None and (key in takes_nodes or _is_data(value)):
                            is_alike = not n or getattr(value, "ndim", None) == len(input_layout or "")
                            nodes[n] = _input(value, key, input_layout if is_alike else None)
                    given = {k: _node(v) if k in takes_nodes and v is not None else v for k, v in arguments.items()}
                outputs, nest = flatten({"result": function(*nodes, **given)})
                pipe.set_outputs(outputs)
            as_torch = any(map(_is_torch, inputs))
            samples = [_sample(node, batch, as_torch) for node, batch in zip(outputs, pipe.run(), strict=True)]
            return nest(samples)["result"]

    return run


class _Namespace:
    """The operators whose names start with a prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __getattr__(self, attribute: str) -> Any:
        name = self._prefix + attribute
        if name in _SOURCES:
            raise AttributeError(f"fn.{name} gives many samples, so it needs a pipeline and has no eager form")
        found = getattr(registry.Namespace(self._prefix), attribute) if self._prefix else getattr(fn, attribute)
        return _at_once(name, found) if callable(found) else _Namespace(f"{name}.")

    def __dir__(self) -> list[str]:
        names = (name.removeprefix(self._prefix) for name in registry.entries if name.startswith(self._prefix))
        return sorted({name.partition(".")[0] for name in names}.difference(_SOURCES))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module 'pipeflow.eager' has no attribute {name!r}")
    return getattr(_Namespace(""), name)


def __dir__() -> list[str]:
    return dir(_Namespace(""))
