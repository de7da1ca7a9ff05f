"""The loader for JAX, and DALI's iterators."""

from pipeflow_plugins.jax import DALIGenericIterator, Loader, data_iterator

__all__ = ["DALIGenericIterator", "Loader", "data_iterator"]
