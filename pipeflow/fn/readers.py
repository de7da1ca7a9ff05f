"""Operators that read a data set."""

from typing import Any

from pipeflow.external.dataset import dataset
from pipeflow.graph.registry import Namespace
from pipeflow_operators.readers.arrays.readers import hdf5, npz, numpy
from pipeflow_operators.readers.coco.reader import coco
from pipeflow_operators.readers.file import file
from pipeflow_operators.readers.nemo_asr import nemo_asr
from pipeflow_operators.readers.records.caffe import caffe, caffe2
from pipeflow_operators.readers.records.recordio import mxnet
from pipeflow_operators.readers.records.tfrecord import tfrecord
from pipeflow_operators.readers.records.webdataset import webdataset
from pipeflow_operators.readers.sequence import sequence
from pipeflow_operators.readers.tables.csv import csv
from pipeflow_operators.readers.tables.manifest import manifest
from pipeflow_operators.readers.tables.parquet import parquet
from pipeflow_operators.readers.video.reader import video, video_resize
from pipeflow_operators.readers.yolo import yolo

__all__ = [
    "caffe",
    "caffe2",
    "coco",
    "csv",
    "dataset",
    "file",
    "hdf5",
    "manifest",
    "mxnet",
    "nemo_asr",
    "npz",
    "numpy",
    "parquet",
    "sequence",
    "tfrecord",
    "video",
    "video_resize",
    "webdataset",
    "yolo",
]


def __getattr__(name: str) -> Any:
    return getattr(Namespace("readers."), name)
