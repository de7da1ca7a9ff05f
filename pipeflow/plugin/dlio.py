"""A data loader for the DLIO benchmark."""

from pipeflow_plugins.dlio import DataLoader

__all__ = ["DataLoader"]
