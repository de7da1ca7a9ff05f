"""The features that `fn.readers.tfrecord` takes from each record."""

from pipeflow_operators.readers.records.features import Feature, FixedLenFeature, VarLenFeature, float32, int64, string
from pipeflow_operators.readers.records.tfrecord import example_record

__all__ = ["Feature", "FixedLenFeature", "VarLenFeature", "example_record", "float32", "int64", "string"]
