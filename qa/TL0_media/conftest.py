import pytest

from pipeflow import Loader, Pipeline
from pipeflow_operators.codecs.video.direct import DirectCursor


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


@pytest.fixture
def written(monkeypatch):
    """For each clip that was tried without PyAV, whether that worked. The pixels would not show that it did not."""
    results, write = [], DirectCursor.write

    def noted(cursor, targets):
        results.append(is_done := write(cursor, targets))
        return is_done

    monkeypatch.setattr(DirectCursor, "write", noted)
    return results
