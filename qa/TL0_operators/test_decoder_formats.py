"""The decoder against Pillow: formats, orientation, options and bad files."""

import struct
import warnings
import zlib
from functools import partial

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageFile

from pipeflow import SampleError, fn, types
from pipeflow_operators.codecs import pillow
from pipeflow_operators.codecs.jpeg import libjpeg, libjpeg_abi
from pipeflow_operators.decoders.image import MAX_PIXELS
from qa.support import DATA, reference
from qa.support.conformance import assert_same, picture
from qa.support.imaging import (
    UPRIGHT,
    encode,
    exif,
    pipeline_over,
    png_file,
    random_window,
    run_files,
    survivors,
    window_of,
    with_pillow,
    write_files,
)

RGB = picture(43, 58)
GOOD = encode(RGB)


def ycck():
    data = bytearray(encode(Image.fromarray(RGB).convert("CMYK")))
    data[data.index(b"Adobe") + 11] = 2  # the colour transform
    return bytes(data)


def palette():
    return Image.fromarray(RGB).quantize(20)


KINDS = {
    "cmyk": lambda: encode(Image.fromarray(RGB).convert("CMYK")),
    "ycck": ycck,
    "rgb jpeg": lambda: encode(RGB, keep_rgb=True),
    "progressive": lambda: encode(RGB, progressive=True),
    "grey jpeg": lambda: encode(RGB[..., :1]),
    "16-bit png": lambda: encode(RGB[..., 0].astype(np.uint16) * 256 + 9, "PNG"),
    "16-bit tiff": lambda: encode(RGB[..., 0].astype(np.uint16) * 256 + 9, "TIFF"),
    "16-bit pgm": lambda: b"P5 58 43 65535\n" + (RGB[..., 0].astype(np.uint16) * 256).astype(">u2").tobytes(),
    "palette with alpha": lambda: encode(palette(), "PNG", transparency=bytes(range(20))),
    "rgba": lambda: encode(picture(9, 7, 4), "PNG"),
    "grey with alpha": lambda: encode(picture(9, 7, 2), "PNG"),
    "bilevel": lambda: encode(Image.fromarray(RGB).convert("1"), "PNG"),
    "animated gif": lambda: encode(palette(), "GIF", save_all=True, append_images=[palette().rotate(180)]),
    "1x1": lambda: encode(RGB[:1, :1]),
    "bytes after the end": lambda: GOOD + bytes(100),
    **{kind: partial(encode, RGB, kind) for kind in ("PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "JPEG2000")},
}


BEYOND_PILLOW = {
    "gradient_10bit.heic": lambda path: np.asarray(pillow_heif.open_heif(path).to_pillow().convert("RGB")),
    "rgb_12bit.tiff": lambda path: np.rint(tifffile.imread(path) / 4095 * 255),
    "rgb_1bit.tiff": lambda path: tifffile.imread(path) * 255,
}


@pytest.mark.skipif(not (DATA / "images").is_dir(), reason="needs the shared test images")
def test_the_shared_images():
    paths = sorted(path for path in (DATA / "images").rglob("*") if path.is_file())
    files = [path.read_bytes() for path in paths]
    (good, bad), (shapes, _) = survivors(files), survivors(files, fn.peek_image_shape)
    assert len(good) > 150
    for n, path in enumerate(paths):
        try:
            expected = with_pillow(files[n]) if path.name not in BEYOND_PILLOW else BEYOND_PILLOW[path.name](path)
        except (OSError, SyntaxError, ValueError):
            assert n in bad and len(bad[n].reason) > 15, path
        else:
            assert n in good, (path, bad[n])
            assert np.array_equal(good[n], expected) and tuple(shapes[n]) == expected.shape, path


@pytest.mark.parametrize("kind", KINDS)
def test_generated_files_all_named_jpg(kind):
    files = [GOOD, KINDS[kind](), GOOD]
    expected = [with_pillow(data) for data in files]

    def graph(encoded):
        bgr = fn.decoders.image(encoded, output_type=types.BGR)
        own = fn.decoders.image(encoded, output_type=types.ANY_DATA)
        shapes = fn.peek_image_shape(encoded), fn.peek_image_shape(encoded, image_type=types.ANY_DATA)
        return fn.decoders.image(encoded), bgr, own, *shapes, *random_window(encoded)

    images, bgr, own, shapes, own_shapes, *windows = run_files(files, graph)
    assert_same(images, expected)
    assert_same(bgr, [image[..., ::-1] for image in expected])
    assert_same(shapes, [np.array(image.shape) for image in expected])
    assert_same(own_shapes, [np.array(image.shape) for image in own])
    assert_same(windows[0], list(map(window_of, expected, *windows[1:])))


def test_output_types():
    png, deep = encode(RGB, "PNG"), RGB[..., :1].astype(np.uint16) * 256 + 9

    def decoded(data, **options):
        return run_files([data], partial(fn.decoders.image, **options))

    assert_same(decoded(png, output_type=types.GRAY), [np.rint(RGB @ [[0.299], [0.587], [0.114]]).astype("u1")], 1)
    assert_same(decoded(png, dtype=types.FLOAT), [RGB / np.float32(255)], 1e-6)
    assert_same(decoded(png, dtype=types.UINT16), [RGB.astype(np.uint16) * 257])
    assert_same(decoded(encode(deep, "PNG"), output_type=types.ANY_DATA, dtype=types.UINT16), [deep])
    assert_same(decoded(encode(picture(5, 6, 4), "PNG"), output_type=types.ANY_DATA), [picture(5, 6, 4)])
    primaries = np.array([[[0, 0, 0], [255, 255, 255], [255, 0, 0]]], np.uint8)
    studio = np.array([[[16, 128, 128], [235, 128, 128], [81, 90, 240]]], np.uint8)
    assert_same(decoded(encode(primaries, "PNG"), output_type=types.YCbCr), [studio])


@pytest.mark.parametrize(("colour", "channels"), [(2, 3), (6, 4)])
def test_16_bit_colour_pngs_keep_their_depth(colour, channels):
    deep = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels), np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)
    header = struct.pack(">IIBBBBB", 7, 5, 16, colour, 0, 0, 0)
    files = [png_file([(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")])]
    for output_type, expected in (types.ANY_DATA, deep), (types.RGB, deep[..., :3]), (types.BGR, deep[..., 2::-1]):
        assert_same(
            run_files(files, partial(fn.decoders.image, output_type=output_type, dtype=types.UINT16)), [expected]
        )
    assert_same(
        run_files(files, partial(fn.decoders.image, dtype=types.FLOAT)), [deep[..., :3] / np.float32(65535)], 1e-6
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_orientation(kind):
    stored = with_pillow(encode(RGB, kind))
    files = [encode(RGB, kind, exif=exif(n)) for n in UPRIGHT]
    upright = [turn(stored) for turn in UPRIGHT.values()]

    def graph(encoded):
        def part():
            return fn.decoders.image_crop(encoded, crop=(20, 31), crop_pos_y=0, crop_pos_x=1)

        padded = fn.crop(part(), crop=(23, 35), crop_pos_y=0, crop_pos_x=1, out_of_bounds_policy="pad")
        nearest = fn.resize(part(), size=(10, 40), interp_type=types.INTERP_NN)
        resized = fn.resize(fn.flip(part()), size=(33, 12), dtype=types.FLOAT)
        raw = (operator(encoded, adjust_orientation=False) for operator in (fn.decoders.image, fn.peek_image_shape))
        return fn.decoders.image(encoded), fn.peek_image_shape(encoded), part(), padded, nearest, resized, *raw

    images, shapes, crops, padded, nearest, resized, raw, raw_shapes = run_files(files, graph)
    parts = [image[:20, -31:] for image in upright]
    assert_same(images, upright)
    assert_same(shapes, [np.array(image.shape) for image in upright])
    assert_same(crops, parts)
    assert_same(padded, [np.pad(part, [(0, 3), (4, 0), (0, 0)]) for part in parts])
    assert_same(nearest, [reference.resize(part, (10, 40), "nearest").astype(np.uint8) for part in parts])
    assert_same(resized, [reference.resize(part[:, ::-1], (33, 12)).astype(np.float32) for part in parts], 1e-3)
    assert_same(raw, [stored] * 8)
    assert_same(raw_shapes, [np.array(stored.shape)] * 8)


LIMITED = {
    "whole": fn.decoders.image,
    "floats": partial(fn.decoders.image, dtype=types.FLOAT),
    "a window": partial(fn.decoders.image_crop, crop=(1, 1)),
    "cached": partial(fn.decoders.image, cache_size=1),
    "reduced": lambda encoded, **limit: fn.resize(fn.decoders.image(encoded, reduced_scale=True, **limit), size=2),
}


@pytest.mark.parametrize("path", LIMITED)
def test_max_pixels_holds_for_every_format(path):
    files = [make() for make in KINDS.values()]
    files = [GOOD, *(data for data in files if with_pillow(data).shape == RGB.shape)]
    assert len(files) > 15 and not survivors(files, partial(LIMITED[path], max_pixels=43 * 58))[1]
    good, bad = survivors([KINDS["1x1"](), *files], partial(LIMITED[path], max_pixels=43 * 58 - 1), batch_size=32)
    assert list(good) == [0]
    assert {error.reason for error in bad.values()} == {
        "the image is 58x43 pixels, which is more than max_pixels=2,493"
    }


def test_pillows_own_limit_holds_back_only_what_it_must(monkeypatch):
    files = [make() for name, make in KINDS.items() if "gif" not in name.lower() and name != "WEBP"]
    files += [encode(RGB, "TIFF", exif=exif(6), compression="tiff_lzw")]
    expected, gif = list(map(with_pillow, files)), encode(palette(), "GIF", disposal=2)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    good, bad = survivors([*files, gif])
    assert_same(list(good.values()), expected)
    assert "PIL.Image.MAX_IMAGE_PIXELS" in bad[len(files)].reason


def test_the_default_limit_is_above_a_200_megapixel_photograph():
    data = encode(Image.new("1", (16320, 12288)), "TIFF", compression="group4")
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", ResourceWarning)  # the collector may find another test's file
        assert pillow.inspect(np.frombuffer(data, np.uint8), MAX_PIXELS) == (12288, 16320, 1, 1)


@pytest.mark.parametrize("kind", [b"eXIf", b"tEXt"])
def test_exif_after_a_pngs_pixels_is_found_without_decoding_them(kind, monkeypatch):
    tags = exif(6).tobytes()
    body = tags[6:] if kind == b"eXIf" else f"Raw profile type exif\0\nexif\n{len(tags)}\n{tags.hex()}".encode()
    data = encode(RGB, "PNG")[:-12] + png_file([(kind, body), (b"IEND", b"")])[8:]
    assert_same(run_files([data]), [UPRIGHT[6](RGB)])
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)  # `peek_image_shape` has no limit on pixels
    assert run_files([data], fn.peek_image_shape)[0].tolist() == [58, 43, 3]


def test_a_huge_header_is_refused_but_can_be_peeked_at():
    png, jpeg = bytearray(encode(RGB, "PNG")), bytearray(GOOD)
    png[16:24] = struct.pack(">II", 60000, 60000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    for data in map(bytes, (png, jpeg)):
        with pytest.raises(SampleError, match=r"60000x60000.*max_pixels"):
            run_files([data])
        assert run_files([data], fn.peek_image_shape)[0].tolist() == [60000, 60000, 3]


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_of_endless_scans_is_refused(mode):
    data = encode(Image.fromarray(RGB).convert(mode), progressive=True)
    scans, last = data.count(b"\xff\xda"), data[data.rindex(b"\xff\xda") : -2]
    comment = b"\xff\xfe\0\6\xff\xd9\xff\xda"  # neither is a marker
    files = [data[:-2] + comment + last * (total - scans) + data[-2:] for total in (500, 501)]
    good, bad = survivors([*files, data + last * 600])  # what follows the end, such as a video, does not count
    assert list(good) == [0, 2] and "501 scans; the limit is 500" in bad[1].reason


def test_a_png_without_its_palette():
    header = struct.pack(">IIBBBBB", 1, 1, 8, 3, 0, 0, 0)
    data = png_file([(b"IHDR", header), (b"IDAT", zlib.compress(bytes(2))), (b"IEND", b"")])
    assert "palette is missing" in survivors([GOOD, data])[1][1].reason


def test_palette_indices():
    files = [encode(palette(), "PNG"), encode(palette(), "PNG", transparency=3, exif=exif(6)), GOOD]
    good, bad = survivors(files, partial(fn.decoders.image, palette_indices=True, dtype=types.INT64))
    ids = np.asarray(palette()).astype(np.int64)[..., None]
    assert_same(list(good.values()), [ids, UPRIGHT[6](ids)])
    assert "palette_indices" in bad[2].reason


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "empty"), (b"<html>", "not a JPEG"), (GOOD[:900], "truncated"), (encode(RGB, "PNG")[:900], "truncated")],
    ids=["empty", "html", "half a jpeg", "half a png"],
)
def test_a_bad_file_is_named_and_costs_only_itself(data, reason):
    good, bad = survivors([GOOD, data, GOOD])
    assert_same(list(good.values()), [with_pillow(GOOD)] * 2)
    assert bad[1].source.endswith("1.jpg") and bad[1].operator == "decoders.image" and reason in bad[1].reason


@pytest.mark.parametrize("trouble", ["missing", "another build"])
def test_pillow_stands_in_for_an_unusable_libjpeg(monkeypatch, tmp_path, trouble):
    paths = write_files(tmp_path, [GOOD])
    assert "without the GIL" in pipeline_over(paths, fn.decoders.image).explain()
    if trouble == "missing":
        monkeypatch.setitem(libjpeg_abi.library.prototypes, "jpeg_no_such_function", ())
    else:
        monkeypatch.setattr(libjpeg_abi, "JCS_RGB", libjpeg_abi.JCS_EXT_BGR)
    try:
        libjpeg.obstacle.cache_clear()
        libjpeg.fast_huffman.cache_clear()
        with pytest.warns(UserWarning, match="JPEGs are decoded slowly") as said:
            assert "Pillow, one Python call per image, because" in pipeline_over(paths, fn.decoders.image).explain()
            windows, *corners = run_files([GOOD] * 5, random_window)
        assert sum("slowly" in str(warning.message) for warning in said) == 1
        assert_same(windows, list(map(partial(window_of, with_pillow(GOOD)), *corners)))
    finally:
        libjpeg.obstacle.cache_clear()
        libjpeg.fast_huffman.cache_clear()


def test_a_float_tiff_runs_from_0_to_1():
    ramp = np.linspace(0, 1, 4096, dtype=np.float32).reshape(64, 64, 1)
    files, decode = [encode(ramp, "TIFF")], partial(fn.decoders.image, output_type=types.ANY_DATA)
    assert_same(run_files(files, partial(decode, dtype=types.FLOAT)), [ramp])
    assert_same(run_files(files, decode), [np.round(ramp * 255).astype(np.uint8)], tolerance=1)


def test_integers_that_cannot_be_scaled_are_refused_instead_of_clipped():
    files = [encode(np.full((4, 4, 1), 70_000, np.int32), "TIFF")]
    with pytest.raises(SampleError, match="beyond 16 bits"):
        run_files(files, fn.decoders.image)
    assert run_files(files, partial(fn.decoders.image, palette_indices=True, dtype=types.INT32))[0].min() == 70_000


def test_all_of_a_tiffs_channels_are_read(data):
    path = data / "images/tiff/cat-1245673_640_multichannel.tif"
    bands = run_files([path.read_bytes()], partial(fn.decoders.image, output_type=types.ANY_DATA))
    assert bands[0].shape[2] == 6
    assert_same(bands, [tifffile.imread(path)])
