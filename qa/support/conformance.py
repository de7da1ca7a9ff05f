"""Running the examples in the built-in operators' docstrings, on either device."""

import atexit
import functools
import importlib
import pkgutil
import shutil
import tempfile
from pathlib import Path

from pipeflow.testing import assert_same, run_on
from pipeflow.testing.inputs import FILES, MADE_UP, Given, made_up, make_folder, picture
from pipeflow.testing.running import example_pipeline, one_epoch
from qa.support import datasets
from qa.support.text import tokenizer

__all__ = ["FILES", "MADE_UP", "Given", "assert_same", "made_up", "make_folder", "one_epoch", "picture", "run_on"]


@functools.cache
def example_data():
    """The folder that examples call `{data}`. Each data set in it has `len(FILES)` samples."""
    folder = Path(tempfile.mkdtemp(prefix="pipeflow-examples-"))
    atexit.register(shutil.rmtree, folder)
    for module in pkgutil.iter_modules(datasets.__path__, f"{datasets.__name__}."):
        importlib.import_module(module.name).write_examples(folder)
    return folder


def data_for(*examples):
    names = {"data": example_data()} if any("{data}" in str(example) for example in examples) else {}
    return names | ({"tokenizer": tokenizer()} if any("tokenizer" in str(example) for example in examples) else {})


def run_example(example, root, device="cpu", **settings):
    """One epoch of an example over a folder: a list of outputs, each a list of NumPy samples."""
    return one_epoch(example_pipeline(example, root, device, data_for(example), **settings))[1:]
