"""Pipelines on Ray actors."""

from pipeflow_plugins.ray import on_actors

__all__ = ["on_actors"]
