"""One epoch of a reader, for tests of what it gives."""

import warnings

import numpy as np

from pipeflow import Loader, Pipeline
from pipeflow.errors import SampleWarning


def pipeline(graph, **settings):
    with Pipeline(**{"batch_size": 3, "num_threads": 2, "seed": 1, **settings}) as pipe:
        pipe.set_outputs(graph())
    return pipe


def epoch(loader):
    """The valid samples' indices, and the samples: a list of arrays, or a tuple or dict of such lists."""
    indices, columns = [], {}
    for batch in loader:
        valid = loader.info.valid
        indices += loader.info.indices[:valid].tolist()
        named = batch if isinstance(batch, dict) else dict(enumerate(batch if isinstance(batch, tuple) else [batch]))
        for name, samples in named.items():
            columns.setdefault(name, []).extend(np.array(sample) for sample in samples[:valid])
    if isinstance(batch, dict):
        return indices, columns
    return indices, tuple(columns.values()) if isinstance(batch, tuple) else columns[0]


def read(graph, **settings):
    with Loader(pipeline(graph, **settings)) as loader:
        return epoch(loader)[1]


def read_skipping(graph, **settings):
    """The samples that can be read, and the others' reasons by their names without the folder."""
    with Loader(pipeline(graph, on_error="skip", **settings)) as loader, warnings.catch_warnings():
        warnings.simplefilter("ignore", SampleWarning)
        samples = epoch(loader)[1]
        return samples, {error.source.rpartition("/")[2]: error.reason for error in loader.pipe.failures}


def as_lists(samples):
    return [sample.tolist() for sample in samples]


def as_texts(samples):
    return [sample.tobytes().decode() for sample in samples]


def counted(monkeypatch, owner, method):
    """The arguments of each call that is made to a method from now on."""
    calls, original = [], getattr(owner, method)

    def counting(self, *arguments, **keywords):
        calls.append(arguments)
        return original(self, *arguments, **keywords)

    monkeypatch.setattr(owner, method, counting)
    return calls
