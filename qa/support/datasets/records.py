"""Seven JPEGs in each record format."""

import numpy as np

from qa.support.files import jpeg
from qa.support.records import datum, tensor_protos, write_formats, write_lmdb


def write_examples(folder):
    images = [jpeg(n, (16 + n, 24)) for n in range(7)]
    write_formats(folder, images, range(7), shards=2)
    write_lmdb(folder / "caffe_lmdb", [datum(image, n) for n, image in enumerate(images)])
    write_lmdb(folder / "caffe2_lmdb", [tensor_protos(image, np.int32([n])) for n, image in enumerate(images)])
