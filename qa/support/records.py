"""Writers of record files, from the formats' specifications. They share no code with the readers."""

import io
import struct
import tarfile

import google_crc32c
import lmdb
import numpy as np

RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)


def varint(number):
    number, coded = int(number) % 2**64, b""
    while number > 127:
        number, coded = number >> 7, coded + bytes([number & 127 | 128])
    return coded + bytes([number])


def field(number, value):
    """A protocol buffer field: an integer, a float or bytes."""
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    return varint(number << 3) + varint(value)


def feature(values):
    if isinstance(values, bytes):
        return field(1, field(1, values))
    values = np.ravel(values)
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, values))))


def example(features):
    """A `tf.train.Example` of bytes, integers and floats."""
    return field(1, b"".join(field(1, field(1, k.encode()) + field(2, feature(v))) for k, v in features.items()))


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def recordio(image, label, number=0):
    """One record, which is split wherever its content holds the magic number on a 4-byte boundary."""
    several = np.ndim(label) > 0
    content = struct.pack("<IfQQ", len(label) if several else 0, 0 if several else label, number, 0)
    content += (np.array(label, "<f4").tobytes() if several else b"") + image
    cuts = (np.frombuffer(content[: len(content) // 4 * 4], "<u4") == 0xCED7230A).nonzero()[0] * 4
    parts = [content[a:b] for a, b in zip([0, *cuts + 4], [*cuts, len(content)], strict=True)]
    flags = [0] if len(parts) == 1 else [1, *[2] * (len(parts) - 2), 3]
    return b"".join(
        RECORDIO_MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def write_recordio_index(path):
    """The index that im2rec would have written. DALI's tool for it needs MXNet."""
    words = np.fromfile(path, "<u4")
    offsets = 4 * np.flatnonzero((words[:-1] == 0xCED7230A) & (words[1:] >> 29 <= 1))
    path.with_name(f"{path.name}.idx").write_text("".join(f"{n}\t{offset}\n" for n, offset in enumerate(offsets)))


def tar(members, form=tarfile.GNU_FORMAT):
    """An archive of a dict, or of a list of pairs."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def datum(data, label, shape=None):
    """Caffe's record of an encoded image, or of raw CHW values: bytes or floats."""
    sides = field(7, 1) if shape is None else b"".join(field(n, side) for n, side in enumerate(shape, 1))
    values = field(4, data) if isinstance(data, bytes) else b"".join(field(6, float(value)) for value in data)
    return sides + values + (b"" if label is None else field(5, label))


def tensor_protos(*tensors):
    """Caffe2's record. Bytes become a string tensor."""

    def tensor(values):
        if isinstance(values, bytes):
            return field(2, 4) + field(6, values)
        kind, number = {"float32": (1, 3), "int32": (2, 4), "uint8": (3, 5), "int64": (10, 10)}[values.dtype.name]
        content = b"".join(map(varint, values.flat)) if values.dtype.kind == "i" else values.tobytes()
        return b"".join(field(1, side) for side in values.shape) + field(2, kind) + field(number, content)

    return b"".join(field(1, tensor(values)) for values in tensors)


def write_lmdb(path, values, **options):
    with lmdb.open(str(path), map_size=1 << 28, sync=False, **options) as database, database.begin(write=True) as edit:
        for n, value in enumerate(values):
            edit.put(b"%08d" % n, value)
    return path


def write_formats(folder, images, labels, shards=1):
    """The same encoded images as `train-N.tfrecord`, `train-N.rec` and `train-N.tar`."""
    for shard, numbers in enumerate(np.array_split(np.arange(len(images)), shards)):
        rows = [(n, images[n], int(labels[n])) for n in numbers.tolist()]
        examples = (example({"image/encoded": image, "image/class/label": label}) for _, image, label in rows)
        (folder / f"train-{shard}.tfrecord").write_bytes(b"".join(map(tfrecord, examples)))
        (folder / f"train-{shard}.rec").write_bytes(b"".join(recordio(image, label, n) for n, image, label in rows))
        members = [m for n, image, label in rows for m in ((f"{n:05}.cls", b"%d" % label), (f"{n:05}.jpg", image))]
        (folder / f"train-{shard}.tar").write_bytes(tar(members))
