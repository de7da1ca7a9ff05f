"""The loader for JAX."""

from pipeflow_plugins.jax import Loader

__all__ = ["Loader"]
