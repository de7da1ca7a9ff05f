"""The loader for TensorFlow and Keras."""

from pipeflow_plugins.tensorflow import Loader

__all__ = ["Loader"]
