import struct

import google_crc32c
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import types as nb

from pipeflow import DatasetError, GraphError, SampleError, fn, types
from pipeflow.native.jit import array_of, compiled
from pipeflow.tfrecord import FixedLenFeature, VarLenFeature, float32, int64, string
from pipeflow_operators.readers.records.crc32c import crc32c
from qa.support.files import write_tree
from qa.support.records import example, field, masked_crc, tfrecord, varint
from qa.support.stored import FORMATS, blobs, read, read_bytes, salvage

SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type {name: "Strings" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES}}
message_type {name: "Floats" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT}}
message_type {name: "Integers" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64}}
message_type {name: "Feature" oneof_decl {name: "kind"}
  field {name: "string" number: 1 type_name: "Strings" oneof_index: 0}
  field {name: "float32" number: 2 type_name: "Floats" oneof_index: 0}
  field {name: "int64" number: 3 type_name: "Integers" oneof_index: 0}}
message_type {name: "Entry" field {name: "key" number: 1 type: TYPE_BYTES}
  field {name: "value" number: 2 type_name: "Feature"}}
message_type {name: "Features" field {name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry"}}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
"""
POOL = descriptor_pool.DescriptorPool()
POOL.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(POOL.FindMessageTypeByName("Example"))


def write(folder, *messages):
    return write_tree(folder, {"data.tfrecord": b"".join(map(tfrecord, messages))})[0]


def entry(key, value):
    return field(1, field(1, field(1, key) + field(2, value)))


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


@compiled(array_of(np.uint8, writable=True), nb.int64, nb.boolean)
def checksum(data, start, by_table):
    return crc32c(data, start, len(data), by_table)


@given(st.binary(min_size=8, max_size=100), st.integers(0, 8), st.booleans())
def test_crc32c_is_googles(data, start, by_table):
    assert checksum(np.frombuffer(bytearray(data), np.uint8), start, by_table) == google_crc32c.value(data[start:])


RECORD = example({"s": b"abc", "i": -5, "v": [1, 2**40, -3, 4], "f": [1.5, -2.0]})
RECORD += entry(b"many", strings(b"ab", b"", b"cde", b"f")) + entry(b"blank", b"")
PADDED = np.uint8([[97, 98, 0], [0, 0, 0], [99, 100, 101], [102, 0, 0]])
FEATURES = [
    ("s", FixedLenFeature((), string, ""), np.uint8([97, 98, 99])),
    ("s", FixedLenFeature([1], string, "default"), np.uint8([97, 98, 99])),
    ("many", FixedLenFeature((), string), np.uint8([97, 98])),
    ("many", FixedLenFeature([4], string), PADDED),
    ("many", VarLenFeature(string, ""), PADDED),
    ("many", VarLenFeature([2], string, ""), PADDED.reshape(2, 2, 3)),
    ("i", FixedLenFeature((), int64, 0), np.int64(-5)),
    ("i", FixedLenFeature([1], int64, 0), np.int64([-5])),
    ("v", FixedLenFeature([2, 2], int64), np.int64([[1, 2**40], [-3, 4]])),
    ("v", VarLenFeature(int64, 0), np.int64([1, 2**40, -3, 4])),
    ("v", VarLenFeature([4], int64, 0), np.int64([[1, 2**40, -3, 4]])),
    ("f", VarLenFeature(float32), np.float32([1.5, -2])),
    ("absent", FixedLenFeature([2], int64, -1), np.int64([-1, -1])),
    ("absent", FixedLenFeature((), float32, 7), np.float32(7)),
    ("absent", FixedLenFeature([1, 2], float32, [1, 2]), np.float32([[1, 2]])),
    ("absent", FixedLenFeature((), string, ""), np.uint8([])),
    ("absent", FixedLenFeature((), string, "é"), np.uint8([195, 169])),
    ("absent", FixedLenFeature([2], string, "a"), np.uint8([[97], [97]])),
    ("absent", VarLenFeature([4], float32, 1.0), np.zeros((0, 4), np.float32)),
    ("blank", VarLenFeature(int64, 0), np.int64([])),
    ("blank", FixedLenFeature([1], int64, 9), np.int64([9])),
]


@pytest.mark.parametrize(("name", "wanted", "expected"), FEATURES)
def test_features(tmp_path, name, wanted, expected):
    samples = read(fn.readers.tfrecord, path=write(tmp_path, RECORD, RECORD), features={name: wanted})
    assert len(samples) == 2
    for (sample,) in samples:
        np.testing.assert_array_equal(sample, expected, strict=True)


def test_present_and_defaulted_strings_in_one_batch(tmp_path):
    path = write(tmp_path, RECORD, b"", example({"s": b""}), entry(b"s", strings(b"x", b"longer")))
    features = {"s": FixedLenFeature((), string, "none")}
    assert read_bytes(fn.readers.tfrecord, path=path, features=features) == [(b"abc",), (b"none",), (b"",), (b"x",)]


@pytest.mark.parametrize(
    ("name", "wanted", "message"),
    [
        ("v", FixedLenFeature([3], int64, 0), r"'v' has 4 values, which do not make the shape \(3,\)"),
        ("i", FixedLenFeature([3], int64, 0), "'i' has 1 values"),
        ("v", VarLenFeature([3], int64, 0), r"shape \(-1, 3\)"),
        ("f", VarLenFeature(int64, 0), "'f' holds float32 values, not int64"),
        ("absent", FixedLenFeature((), string), "no feature 'absent', and there is no default"),
    ],
)
def test_a_feature_that_does_not_fit_fails_its_record(tmp_path, name, wanted, message):
    with pytest.raises(SampleError, match=rf"data\.tfrecord, record 0 at byte 0.*{message}"):
        read(fn.readers.tfrecord, path=write(tmp_path, RECORD), features={name: wanted})


def test_padding_is_limited(tmp_path):
    path = write(tmp_path, entry(b"s", strings(bytes(100), *[b""] * 100)))
    with pytest.raises(SampleError, match="max_file_bytes"):
        read(fn.readers.tfrecord, path=path, features={"s": VarLenFeature(string)}, max_file_bytes=1000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: FixedLenFeature([-1], int64, 0),
        lambda: FixedLenFeature(3, int64, 0),
        lambda: FixedLenFeature([2], int64, [1, 2, 3]),
        lambda: FixedLenFeature([1], int64, 0.5),
        lambda: FixedLenFeature([1], string, 0),
        lambda: FixedLenFeature([1], types.UINT8, 0),
        lambda: VarLenFeature([2]),
    ],
)
def test_bad_features_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"(?i)feature"):
        make()


def test_features_must_be_features():
    with pytest.raises(GraphError, match="FixedLenFeature"):
        read(fn.readers.tfrecord, path="x", features={"a": int64})


def several(parts):
    """Any number of these fields, and of fields that the schema does not have."""
    unknown = st.sampled_from([field(9, 300), field(7, b"xy"), field(6, 0.5), varint(8 << 3 | 1) + bytes(8)])
    return st.lists(st.one_of(parts, parts, parts, unknown), max_size=3).map(b"".join)


def nested(number, content):
    return content.map(lambda value: field(number, value))


integers, floats = st.integers(-(2**63), 2**63 - 1), st.floats(width=32, allow_nan=False)
packed_integers = st.lists(integers, max_size=4).map(lambda values: b"".join(map(varint, values)))
packed_floats = st.lists(floats, max_size=4).map(lambda values: struct.pack(f"<{len(values)}f", *values))
lists = st.one_of(
    nested(1, several(nested(1, st.binary(max_size=9)))),
    nested(2, several(nested(1, floats | packed_floats))),
    nested(3, several(nested(1, integers | packed_integers))),
)
keys, values = nested(1, st.sampled_from([b"a", b"a", b"ab", b""])), nested(2, several(lists))
entries = st.tuples(several(keys | values), st.permutations([0, 1]), keys, values)
messages = several(nested(1, several(nested(1, entries.map(lambda e: e[0] + b"".join(e[2 + n] for n in e[1]))))))
mutations = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=2)


def by_protobuf(message, kind):
    """The feature "a" as bytes, or None if it is of another kind."""
    found = [each.value for each in Example.FromString(message).features.entries if each.key == b"a"]
    if not found or found[-1].WhichOneof("kind") is None:
        return b""
    if found[-1].WhichOneof("kind") != kind.name:
        return None
    held = list(getattr(found[-1], kind.name).value)
    if kind is string:
        return b"".join(value.ljust(max(map(len, held)), b"\0") for value in held)
    return np.array(held, kind.name).tobytes()


@settings(max_examples=40)
@given(st.lists(st.tuples(messages, mutations), min_size=4, max_size=8))
def test_parsing_agrees_with_protobuf(tmp_path_factory, cases):
    """On merged, repeated, unpacked and unknown fields. Damage that protobuf refuses need only be survived."""
    written = [b""]
    for message, changes in cases:
        changed = bytearray(message)
        for place, byte in changes if message else ():
            changed[place % len(message)] = byte & ~2 if byte & 7 == 3 else byte  # Examples have no groups
        written += [message, bytes(changed), message[: len(message) // 2]]
    path = write(tmp_path_factory.mktemp("fuzz"), *written)
    for kind in (string, float32, int64):
        good, failures = salvage(fn.readers.tfrecord, path=path, features={"a": VarLenFeature(kind)})
        results = iter(good)
        for n, message in enumerate(written):
            ours = None if any(f"record {n} " in failure for failure in failures) else next(results)
            try:
                assert ours == by_protobuf(message, kind), message
            except DecodeError:
                assert n % 3 != 1


def test_a_wrong_checksum_fails_one_record_unless_told_not_to(tmp_path):
    images = blobs(5)
    path = write(tmp_path, *(example({"image/encoded": image}) for image in images))
    path.write_bytes(path.read_bytes().replace(images[2], images[2][::-1]))
    good, (failure,) = salvage(FORMATS["tfrecord"], path)
    position = sum(len(example({"image/encoded": image})) + 16 for image in images[:2])
    assert good == images[:2] + images[3:] and f"record 2 at byte {position}" in failure and "checksum" in failure
    assert salvage(FORMATS["tfrecord"], path, verify_checksums=False)[0][2] == images[2][::-1]


def test_a_well_formed_length_beyond_the_file_is_refused(tmp_path):
    length, record = struct.pack("<Q", 2**60), tfrecord(example({"image/encoded": b"x"}))
    (path,) = write_tree(tmp_path, {"data": record + length + masked_crc(length) + b"abc"})
    good, (failure,) = salvage(FORMATS["tfrecord"], path)
    assert good == [b"x"] and "cut short" in failure


def test_a_length_that_looks_like_gzip(tmp_path):
    message = next(m for n in range(30, 50) if len(m := example({"image/encoded": bytes(0x088B1F - n)})) == 0x088B1F)
    assert write(tmp_path, message).read_bytes().startswith(b"\x1f\x8b\x08")
    assert len(read(FORMATS["tfrecord"], tmp_path / "data.tfrecord")) == 1


def test_index_files(tmp_path, cache):
    messages = [example({"image/encoded": image}) for image in blobs(3)]
    path, sizes = write(tmp_path, *messages), [len(message) + 16 for message in messages]

    def with_index(text):
        return salvage(FORMATS["tfrecord"], path, index_path=write_tree(tmp_path, {"data.idx": text}))

    assert with_index(f"\ufeff{sizes[0]} {sizes[1]}\r\n\r\n0\t{sizes[0]}") == (blobs(2)[::-1], [])
    assert not (cache / "indexes").exists()
    good, (beyond, astray, tiny) = with_index(f"0 {sizes[0]}\n0 {2**50}\n5 {sizes[0]}\n0 3\n")
    assert good == blobs(1) and "cut short" in beyond and "index is another's" in astray and "index" in tiny
    with pytest.raises(DatasetError, match=r"data\.idx, line 2: expected a record's offset and size"):
        with_index("0 5\n-1 7\n")
    with pytest.raises(DatasetError, match=r"data\.idx lists no records"):
        with_index("")
    with pytest.raises(DatasetError, match="2 data files but 1 index files"):
        read(FORMATS["tfrecord"], [path, path], index_path=tmp_path / "data.idx")


def test_real_files_read_as_protobuf_reads_them(data):
    checked = 0
    for path in sorted((data / "records/tfrecord").glob("*.tfrecord")):
        rest, messages = path.read_bytes(), []
        while rest:
            (length,) = struct.unpack_from("<Q", rest)
            messages.append(
                {e.key.decode(): e.value for e in Example.FromString(rest[12 : 12 + length]).features.entries}
            )
            rest = rest[length + 16 :]
        for name, first in messages[0].items():
            kind = first.WhichOneof("kind")
            features = {name: VarLenFeature({"string": string, "int64": int64, "float32": float32}[kind])}
            for (ours,), message in zip(read(fn.readers.tfrecord, path=path, features=features), messages, strict=True):
                theirs = list(getattr(message[name], kind).value)
                if kind == "string":
                    assert [bytes(row).rstrip(b"\0") for row in ours] == [value.rstrip(b"\0") for value in theirs]
                else:
                    assert ours.tolist() == theirs
                checked += 1
    assert checked > 50


def test_raw_images(tmp_path):
    pictures = [np.arange(h * w * 3, dtype=np.uint16).reshape(h, w, 3) for h, w in ((2, 3), (5, 1), (1, 1))]
    path = write(tmp_path, *(example({"x": p.tobytes(), "h": p.shape[0], "w": p.shape[1]}) for p in pictures))
    side = FixedLenFeature([1], int64)

    def raw(**options):
        found = fn.readers.tfrecord(path=path, features={"x": FixedLenFeature((), string), "h": side, "w": side})
        return fn.decoders.image_raw(found["x"], **{"height": found["h"], "width": found["w"]} | options)

    for (words,), (halves,), picture in zip(read(raw, dtype=types.UINT16), read(raw), pictures, strict=True):
        np.testing.assert_array_equal(words, picture, strict=True)
        np.testing.assert_array_equal(halves, picture.view(np.uint8), strict=True)
    with pytest.raises(SampleError, match="36 bytes do not make a 2x3x3 image of uint8"):
        read(raw, channels=3)
    assert salvage(raw, height=3)[0] == [picture.tobytes() for picture in pictures]
    assert len(salvage(raw, height=5)[1]) == 2
