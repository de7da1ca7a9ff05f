"""Any window of a JPEG equals the same part of Pillow's whole image, bit for bit."""

import contextlib
import itertools
import re
import shutil
import struct
import subprocess
from functools import partial
from unittest import mock

import numpy as np
import pytest

from pipeflow import fn, types
from pipeflow_operators.codecs.jpeg import libjpeg
from pipeflow_operators.codecs.jpeg import libjpeg_abi as abi
from qa.support import DATA
from qa.support.conformance import assert_same, picture
from qa.support.imaging import encode, exif, random_window, run_files, survivors, window_of, with_pillow

CODINGS = [{}, {"optimize": True}, {"restart_marker_blocks": 1}, {"restart_marker_blocks": 7, "optimize": True}]
CODINGS += [{"restart_marker_rows": 1}, {"progressive": True}]


def padded(data):
    """With a comment that makes even a tiny file large enough for pipeflow's Huffman stage."""
    return data[:2] + b"\xff\xfe" + struct.pack(">H", libjpeg._SMALL_FILE + 2) + bytes(libjpeg._SMALL_FILE) + data[2:]


@contextlib.contextmanager
def watching_huffman():
    """Our stage hands a file back to libjpeg's when it gets lost, which would hide its mistakes behind right pixels."""
    tables, decoding = [], libjpeg.decoding
    libjpeg.fast_huffman()  # its start-up trial is not to be watched

    def spy(*arguments, **options):
        task, scratch = decoding(*arguments, **options)
        tables.append(task.table)
        return task, scratch

    with mock.patch.object(libjpeg, "decoding", spy):
        yield
    jobs = np.concatenate(tables)
    assert jobs["decode_mcu"][jobs["size"] >= libjpeg._SMALL_FILE].all()


def check_windows(files, repeats):
    def graph(encoded):
        x, y = (fn.random.uniform(range=(0, 1)) for _ in range(2))
        return fn.decoders.image_crop(encoded, crop=(1, 1), crop_pos_x=x, crop_pos_y=y), x, y, *random_window(encoded)

    expected = [with_pillow(data) for data in files]
    with watching_huffman():
        assert_same(run_files(files), expected)
        pixels, xs, ys, windows, *corners = run_files(files * repeats, graph, batch_size=64)
    assert_same(windows, list(map(window_of, expected * repeats, *corners)))
    for image, pixel, x, y in zip(expected * repeats, pixels, xs, ys, strict=True):
        top, left = int(float(y) * (image.shape[0] - 1) + 0.5), int(float(x) * (image.shape[1] - 1) + 0.5)
        assert pixel[0, 0].tolist() == image[top, left].tolist(), (image.shape, top, left)


def test_the_fast_paths_are_in_use():
    assert libjpeg.obstacle() is None
    assert libjpeg.fast_huffman()


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0", "grey"])
@pytest.mark.parametrize("quality", [3, 75, 100])
def test_windows(subsampling, quality):
    options = {"quality": quality} | ({} if subsampling == "grey" else {"subsampling": subsampling})
    sizes = [(1, 1), (2, 5), (9, 4), (16, 16), (17, 33), (3, 130), (131, 3), (97, 115)]
    files = [
        encode(picture(*size, 1 if subsampling == "grey" else 3, noise=noise), **options, **coding)
        for size, coding, noise in itertools.product(sizes, CODINGS, (2, 60))
    ]
    check_windows([data for data in files if len(data) < libjpeg._SMALL_FILE] + list(map(padded, files)), 4)


@pytest.mark.parametrize("sampling", [0x12, 0x41, 0x14, 0x31, 0x42, 0x22])
@pytest.mark.parametrize("channels", [1, 3])
def test_rare_sampling_factors(sampling, channels):
    """Pillow cannot write these. With equal tables for all components, any run of blocks is a valid scan for them."""
    data = bytearray(encode(picture(240, 240, channels, noise=10), **({"keep_rgb": True} if channels == 3 else {})))
    frame = data.index(b"\xff\xc0")
    struct.pack_into(">HH", data, frame + 5, 75, 101)
    data[frame + 11] = sampling
    check_windows([padded(bytes(data))], 150)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_every_left_edge_and_top_edge(subsampling):
    data = padded(encode(picture(51, 51), subsampling=subsampling, quality=90))
    spans = [(start, min(start + size, 51)) for start in range(51) for size in (1, 2, 15)]

    def graph(encoded):
        return tuple(fn.decoders.image_slice(encoded, start=(a, a), end=(b, b)) for a, b in spans)

    assert_same([w for (w,) in run_files([data], graph)], [with_pillow(data)[a:b, a:b] for a, b in spans])


@pytest.mark.parametrize("subsampling", [0, 2])
def test_progressive_files_without_their_later_scans(subsampling):
    """These are valid, and libjpeg smooths them across blocks."""
    data = encode(picture(101, 123), progressive=True, subsampling=subsampling)
    check_windows([data[: scan.start()] + b"\xff\xd9" for scan in re.finditer(b"\xff\xda", data)][1:], 20)


def test_extreme_coefficients():
    """The longest codes and values, blocks with no end marker, and runs of more than 16 zeros."""
    y, x = np.mgrid[:64, :80]
    last_only = 0.5 + 0.5 * np.cos((2 * y + 1) * 7 * np.pi / 16) * np.cos((2 * x + 1) * 7 * np.pi / 16)
    patterns = [(x + y) % 2, (x // 8 + y // 8) % 2, np.random.default_rng(0).integers(0, 2, x.shape), last_only, x * 0]
    images = [np.dstack([p, 1 - p, p]) * 255 for p in patterns]
    options = list(itertools.product((60, 100), (0, 2), CODINGS[:3]))
    check_windows(
        [padded(encode(a.astype("u1"), quality=q, subsampling=s, **c)) for a in images for q, s, c in options], 4
    )


@pytest.mark.skipif(not (DATA / "imagenet").is_dir(), reason="needs the shared ImageNet sample")
def test_photographs():
    check_windows([path.read_bytes() for path in sorted((DATA / "imagenet").glob("*/*"))[::12]], 2)


@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_grey_output_is_the_luma_plane(coding):
    files = [padded(encode(picture(70, 90, noise=5) // 2 + 64, subsampling=s, **coding)) for s in range(3)] * 20
    windows, *corners = run_files(files, partial(random_window, output_type=types.GRAY))
    assert_same(windows, list(map(window_of, [with_pillow(data, "L") for data in files], *corners)), 1)


@pytest.mark.parametrize("coding", CODINGS, ids=str)
@pytest.mark.parametrize("top", [0, 0.5, 1])
def test_a_truncated_file_fails_for_every_crop(coding, top):
    tags = exif(1)
    tags[0x927C] = encode(picture(8, 8))  # like a thumbnail, with an end marker of its own
    data = encode(picture(200, 150), exif=tags, quality=90, **coding)
    files = [data, *(data[:size] for size in (2, 30, 900, len(data) // 2, len(data) - 200))]
    good, bad = survivors(files, partial(fn.decoders.image_crop, crop=(8, 8), crop_pos_y=top))
    assert list(good) == [0] and sorted(bad) == [1, 2, 3, 4, 5]


def without_segments(data, marker):
    while (at := data.find(marker, 0, data.index(b"\xff\xda"))) >= 0:
        data = data[:at] + data[at + 2 + struct.unpack_from(">H", data, at + 2)[0] :]
    return data


@pytest.mark.parametrize("pad", [bytes, padded])
def test_no_file_inherits_the_tables_of_another(pad):
    """Motion JPEG leaves out the standard Huffman tables. Without quantisation tables, a file is damaged."""
    standard = encode(picture(40, 56, noise=30))
    other = encode(picture(40, 56), optimize=True, quality=20, restart_marker_blocks=2)
    kinds = [other, without_segments(standard, b"\xff\xc4"), other, without_segments(standard, b"\xff\xdb"), standard]
    good, bad = survivors(list(map(pad, kinds)) * 12, fn.decoders.image)
    assert sorted(bad) == list(range(3, 60, 5))
    assert_same([good[n] for n in sorted(good)], [with_pillow(data) for data in (other, standard) * 24])


def test_damaged_files_decode_alike_alone_and_after_others():
    rng, files = np.random.default_rng(0), []
    for coding, channels in list(itertools.product(CODINGS, (1, 3))) * 25:
        data = bytearray(encode(picture(40, 56, channels, noise=30), **coding))
        data[rng.integers(data.index(b"\xff\xdb"), len(data) // 2)] = rng.integers(256)
        files.append(padded(bytes(data)) if rng.random() < 0.5 else bytes(data))
    graph = partial(fn.decoders.image_crop, crop=(20, 20))
    (alone, bad_alone), (shared, bad_shared) = (survivors(files, graph, batch_size=size) for size in (1, 100))
    assert len(alone) > 100 and len(bad_alone) > 10 and bad_shared.keys() == bad_alone.keys()
    assert_same([shared[n] for n in alone], list(alone.values()))


def test_the_abi_matches_the_c_headers(tmp_path):
    structs = {
        "struct jpeg_decompress_struct": abi.DECOMPRESS,
        "struct jpeg_error_mgr": abi.ERROR_MANAGER,
        "struct jpeg_source_mgr": abi.SOURCE,
        "jpeg_component_info": abi.COMPONENT,
        "JHUFF_TBL": abi.HUFFMAN_TABLE,
        "struct jpeg_entropy_decoder": abi.ENTROPY_DECODER,
    }
    claims = {name: value for name, value in vars(abi).items() if name.startswith(("JCS_", "JDCT_", "JMSG_", "D_MAX"))}
    for name, dtype in structs.items():
        claims[f"sizeof({name})"] = dtype.itemsize
        for field, (kind, offset) in dtype.fields.items():
            claims |= {f"offsetof({name}, {field})": offset, f"sizeof((({name} *)0)->{field})": kind.itemsize}

    def compile_c(text):
        head = "#include <stddef.h>\n#include <stdio.h>\n#include <jpeglib.h>\n#include <jpegint.h>\n"
        (tmp_path / "probe.c").write_text(head + text)
        return subprocess.run(["cc", "-fsyntax-only", tmp_path / "probe.c"], capture_output=True, text=True)

    if not shutil.which("cc") or compile_c(f'_Static_assert(JPEG_LIB_VERSION == {abi.VERSION}, "");').returncode:
        pytest.skip(f"needs a C compiler, and jpeglib.h and jpegint.h of version {abi.VERSION}")
    result = compile_c("".join(f'_Static_assert({claim} == {value}, "{claim}");\n' for claim, value in claims.items()))
    assert result.returncode == 0, result.stderr
