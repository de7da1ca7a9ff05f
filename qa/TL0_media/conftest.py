import pytest

from pipeflow import Loader, Pipeline


@pytest.fixture
def epoch():
    """`epoch(graph)` gives one epoch's samples, each a list of its outputs."""

    def run(graph, **settings):
        with Pipeline(**{"batch_size": 4, "num_threads": 2, "seed": 1, **settings}) as pipe:
            outputs = graph()
            pipe.set_outputs(outputs if isinstance(outputs, tuple) else (outputs,))
        with Loader(pipe) as loader:
            return [sample for batch in loader for sample in zip(*batch, strict=True)]

    return run
