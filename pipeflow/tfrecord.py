"""The features that `fn.readers.tfrecord` takes from each record."""

from pipeflow_operators.readers.records.features import Feature, FixedLenFeature, VarLenFeature, float32, int64, string

__all__ = ["Feature", "FixedLenFeature", "VarLenFeature", "float32", "int64", "string"]
