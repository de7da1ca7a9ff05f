"""The smaller names of DALI's PyTorch plugin."""

import functools
from collections.abc import Callable
from typing import Any

from pipeflow.core.dtypes import DALIDataType
from pipeflow.dali import modules
from pipeflow.dali.functions import converting
from pipeflow.errors import import_extra
from pipeflow.external.function import python_function
from pipeflow.graph.node import DataNode

torch = import_extra("torch", extra="torch")

to_torch_type = {kind: getattr(torch, kind.name.lower()) for kind in DALIDataType}


def torch_python_function(*inputs: DataNode, function: Callable[..., Any], **options: Any) -> Any:
    """`fn.python_function` for a function of torch tensors."""
    return python_function(*inputs, function=converting(torch.from_dlpack, function), **options)


def TorchPythonFunction(function: Callable[..., Any], num_outputs: int = 1, **options: Any) -> Callable[..., Any]:
    """`torch_python_function` in the object API."""
    return functools.partial(torch_python_function, function=function, num_outputs=num_outputs, **options)


fn = modules.add("pipeflow.plugin.pytorch.fn", torch_python_function=torch_python_function)
