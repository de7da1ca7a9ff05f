"""Operators that read a data set."""

from typing import Any

from pipeflow.graph.registry import Namespace
from pipeflow_operators.readers.file import file
from pipeflow_operators.readers.records.caffe import caffe, caffe2
from pipeflow_operators.readers.records.recordio import mxnet
from pipeflow_operators.readers.records.tfrecord import tfrecord
from pipeflow_operators.readers.records.webdataset import webdataset

__all__ = ["caffe", "caffe2", "file", "mxnet", "tfrecord", "webdataset"]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("readers."), name)
