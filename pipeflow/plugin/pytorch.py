"""The loader for PyTorch."""

from pipeflow_plugins.pytorch import Loader

__all__ = ["Loader"]
