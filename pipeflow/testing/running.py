"""Running a small graph, and getting its samples as NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias

import numpy as np

import pipeflow
from pipeflow import Loader, Pipeline, fn, pipeline_def, types
from pipeflow.custom import DataNode, DeviceName, Source, emit
from pipeflow.testing.inputs import Given, made_up
from pipeflow.types import Array

Example: TypeAlias = str | Callable[[dict[str, Any]], Any]  # source text, or a function from the names to nodes


def run_on(
    graph: Callable[..., Any],
    *inputs: Sequence[Array],
    layout: str | Sequence[str] = "",
    device: DeviceName = "cpu",
    **settings: Any,
) -> Any:
    """One batch of `graph(*nodes)`, where each input is a list of arrays. `layout` is one for all, or one for each.

    Gives a list of NumPy samples, or a tuple of those if the graph returns several nodes. `settings` are `Pipeline`'s.
    """

    def node(samples: Sequence[Array], axes: str) -> DataNode:
        return emit(Given(axes, lambda n: samples[n % len(samples)])).to(device)

    layouts = [layout] * len(inputs) if isinstance(layout, str) else layout
    settings = {"batch_size": len(inputs[0]), "num_threads": 2, "seed": 7, **settings}
    with Pipeline(**settings) as pipe:
        result = graph(*(node(*pair) for pair in zip(inputs, layouts, strict=True)))
        pipe.set_outputs(result)
    with closing(pipe):
        outputs = tuple([np.array(sample) for sample in batch.as_cpu()] for batch in pipe.run())
    return outputs if isinstance(result, tuple | list) else outputs[0]


def one_epoch(pipe: Pipeline) -> list[list[Array]]:
    """For each output, its samples as NumPy arrays. Closes the pipeline."""
    with Loader(pipe) as loader:
        batches = list(loader)
    return [[np.array(sample) for batch in output for sample in batch] for output in zip(*batches, strict=True)]


@pipeline_def(batch_size=4, num_threads=2, seed=7)
def example_pipeline(example: Example, root: Any, device: DeviceName, more_names: Mapping[str, Any]) -> Any:
    """Images are always decoded on the CPU, so that both devices start from the same pixels."""
    encoded, labels = fn.readers.file(file_root=root)
    nodes = {"images": fn.decoders.image(encoded), "labels": labels, **made_up(labels)}
    names = {"fn": fn, "types": types, "root": root, "device": device, "np": np, "pipeflow": pipeflow}
    names |= {"encoded": encoded, **{name: node.to(device) for name, node in nodes.items()}, **more_names}
    try:
        outputs = example(names) if callable(example) else eval(example, names)
    except NameError as error:
        if callable(example) or not error.name or error.name not in example:
            raise
        known = ", ".join(name for name in names if not name.startswith("_"))
        raise NameError(f"{example}: {error}. An example may use {known}; check_operator takes others") from error
    outputs = list(outputs.values()) if isinstance(outputs, dict) else outputs
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    roots = [node for output in outputs if isinstance(output, DataNode) for node in output.roots]
    reads = any(isinstance(node.operator, Source) and node is not labels.node for node in roots)
    # The labels give an epoch to examples that read nothing. A reader's own may have any length.
    return (outputs[0] if reads else labels), *outputs
