"""Fast, exact loading and augmentation of training data."""

import importlib
from typing import TYPE_CHECKING, Any

from pipeflow import compat, types
from pipeflow.errors import (
    DatasetError,
    DataWarning,
    DeviceError,
    ErrorBudgetExceeded,
    GraphError,
    PipeflowError,
    SampleError,
    SampleWarning,
    StateError,
)
from pipeflow.graph import syntax
from pipeflow.graph.node import DataNode
from pipeflow.graph.syntax import newaxis
from pipeflow.loader import Loader
from pipeflow.pipeline import Pipeline, pipeline_def
from pipeflow.runtime.delivery import BatchInfo
from pipeflow.tensors import Batch, Tensor

if TYPE_CHECKING:
    from pipeflow.scanning.scan import scan

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "BatchInfo",
    "DataNode",
    "DataWarning",
    "DatasetError",
    "DeviceError",
    "ErrorBudgetExceeded",
    "GraphError",
    "Loader",
    "PipeflowError",
    "Pipeline",
    "SampleError",
    "SampleWarning",
    "StateError",
    "Tensor",
    "newaxis",
    "pipeline_def",
    "scan",
    "types",
]
# Most of these import the operators, which import the engine through this package.
_ON_FIRST_USE = (
    "auto_aug",
    "backend",
    "backend_impl",
    "custom",
    "data_node",
    "distributed",
    "eager",
    "fn",
    "math",
    "ops",
    "plugin",
    "recipes",
    "samplers",
    "testing",
    "tfrecord",
)


def __getattr__(name: str) -> Any:
    if name == "scan":
        return importlib.import_module("pipeflow.scanning.scan").scan
    if name in _ON_FIRST_USE:
        return importlib.import_module(f"pipeflow.{name}")
    raise AttributeError(f"module 'pipeflow' has no attribute {name!r}")


compat.install()
syntax.loaders.append(lambda: __getattr__("fn"))
