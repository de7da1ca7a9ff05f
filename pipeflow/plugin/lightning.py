"""Pipelines as a Lightning data module."""

from pipeflow_plugins.lightning import DataModule

__all__ = ["DataModule"]
