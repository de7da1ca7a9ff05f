"""TIFF of every layout, deep colour, ids, phones' formats, and files whose end is zeros."""

import io
import itertools
import struct
import subprocess
import sys
import warnings
import zlib
from functools import partial

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from pipeflow import fn, types
from pipeflow_operators.codecs import pillow
from qa.support.conformance import assert_same, picture
from qa.support.imaging import UPRIGHT, encode, exif, png_file, run_files, survivors

RGB = picture(96, 120)
DEEP = np.random.default_rng(0).integers(0, 2**16, (18, 20, 4), np.uint16)


def tiff(values, planar=False, photometric="minisblack", **options):
    file, bands = io.BytesIO(), values.shape[2]
    stored = values[..., 0] if bands == 1 else np.moveaxis(values, 2, 0) if planar else values
    layout = {"planarconfig": "separate" if planar else "contig"} if bands > 1 else {}
    tifffile.imwrite(file, stored, photometric=photometric, **layout, **options)
    return file.getvalue()


def heic(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(image)).save(file, **options)
    return file.getvalue()


def decode(data, dtype=np.uint8, output_type=types.ANY_DATA, ids=False):
    encoded = np.frombuffer(data, np.uint8)
    pixels, (height, width, channels, _) = (
        pillow.decode(encoded, output_type, np.dtype(dtype), ids),
        pillow.inspect(encoded, None),
    )
    assert pixels.shape == (height, width, 1 if ids else pillow.output_channels(output_type, channels))
    assert pixels.dtype == dtype
    return pixels


def noise(dtype, bands):
    rng, shape = np.random.default_rng(bands), (18, 20, bands)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_tiffs_give_the_values_as_written(dtype):
    codings = [{}, {"compression": "lzw", "predictor": True}, {"compression": "zlib"}, {"tile": (16, 16)}]
    codings += [{"compression": "zstd", "tile": (16, 16)}, {"compression": "packbits", "bigtiff": True}]
    for bands, planar, order, coding in itertools.product((1, 2, 3, 4, 5, 13), (False, True), "<>", codings):
        for photometric in ["minisblack", "rgb"][: 1 + (bands >= 3)]:
            data = tiff(values := noise(dtype, bands), planar, photometric, byteorder=order, **coding)
            case = bands, planar, order, coding, photometric
            assert np.array_equal(decode(data, dtype), values), case
            if dtype in ("u1", "u2"):
                with warnings.catch_warnings(action="ignore"):
                    colour = decode(data, output_type=types.RGB)
                expected = values[..., :3] if bands >= 3 else values[..., :1]
                assert abs(colour - expected / np.iinfo(dtype).max * 255).max() <= 1, case


def test_bands_are_cropped_and_turned_in_a_pipeline():
    values = noise("u2", 13)
    files = [tiff(values, planar=True, extratags=[(274, "H", 1, n)]) for n in UPRIGHT]
    options = {"output_type": types.ANY_DATA, "dtype": types.UINT16, "crop_pos_x": 0, "crop_pos_y": 0}
    crops = run_files(files, partial(fn.decoders.image_crop, crop=(7, 9), **options))
    assert_same(crops, [turn(values)[:7, :9] for turn in UPRIGHT.values()])


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_64_bit_tiffs_in_a_pipeline(dtype):
    decoder = partial(fn.decoders.image, output_type=types.ANY_DATA, dtype=np.dtype(dtype))
    assert_same(run_files([tiff(values := noise(dtype, 2))], decoder), [values])


@pytest.mark.parametrize("bits", [2, 4, 10, 12, 14])
@pytest.mark.parametrize("bands", [1, 3])
def test_packed_bits(bits, bands):
    values = (DEEP[..., :bands] >> 16 - bits).astype("u1" if bits < 8 else "u2")
    data = tiff(values, photometric="rgb" if bands == 3 else "minisblack", bitspersample=bits)
    assert np.array_equal(decode(data), np.rint(values / (2**bits - 1) * 255))
    assert bits < 8 or np.array_equal(decode(data, "u2"), values)
    assert bands > 1 or np.array_equal(decode(data, "i4", ids=True), values)


def test_bands_that_are_stored_as_pages():
    values = noise("u2", 5)
    planes = np.moveaxis(values, 2, 0)
    for array, options in [
        (values, {}),
        *((planes, {kind: True, "metadata": {"axes": "CYX"}}) for kind in ("imagej", "ome")),
    ]:
        tifffile.imwrite(file := io.BytesIO(), array, **options)
        assert np.array_equal(decode(file.getvalue(), "u2"), values)


def test_a_tiff_that_has_lost_the_size_of_its_data_is_not_taken_for_black():
    data = encode(picture(9, 13), "TIFF")
    count = struct.pack("<HHII", 279, 4, 1, 9 * 13 * 3)
    good, bad = survivors([data, data.replace(count, count[:-4] + bytes(4))], fn.decoders.image)
    assert list(good) == [0] and "size of its pixel data" in str(bad[1])


def test_a_tiff_whose_colour_tag_is_empty_is_refused():
    data, tag = encode(picture(9, 13), "TIFF"), struct.pack("<HHI", 262, 3, 1)
    good, bad = survivors([data, data.replace(tag, tag[:-4] + bytes(4))], fn.decoders.image)
    assert (list(good), list(bad)) == ([0], [1])


def test_what_a_tiff_loses_is_said():
    with pytest.warns(UserWarning, match="13 bands.*ANY_DATA"):
        decode(tiff(noise("u1", 13)), output_type=types.RGB)
    with pytest.warns(UserWarning, match="clipped.*types.FLOAT"):
        decode(tiff(noise("f4", 1)))
    with pytest.warns(UserWarning, match="only the first"):
        decode(encode(RGB, "TIFF", save_all=True, append_images=[Image.fromarray(RGB)]))
    with pytest.raises(ValueError, match=r"negative.*dtype=types\.INT16"):
        decode(tiff(noise("i2", 1)))


def test_without_imagecodecs_pillows_codecs_still_serve(tmp_path):
    cases = {name: (noise(name, 1), {"compression": "lzw"}) for name in ("u1", "u2", "i4", "f4")}
    cases["twelve"] = DEEP[..., :1] >> 4, {"bitspersample": 12}
    cases["colour"] = RGB, {"compression": "lzw", "photometric": "rgb", "planar": True}
    cases["bands"] = noise("u2", 13), {"compression": "zlib"}
    cases["refused"] = noise("u2", 13), {"compression": "lzw"}
    for name, (values, options) in cases.items():
        (tmp_path / f"{name}.tif").write_bytes(tiff(values, **options))
        np.save(tmp_path / name, values)
    script = """if True:
        import pathlib, sys
        sys.modules["imagecodecs"] = None
        import numpy as np
        from pipeflow import types
        from pipeflow_operators.codecs import pillow
        for path in pathlib.Path(sys.argv[1]).glob("*.tif"):
            values = np.load(path.with_suffix(".npy"))
            try:
                assert (pillow.decode(np.fromfile(path, "u1"), types.ANY_DATA, values.dtype, False) == values).all()
            except ModuleNotFoundError as error:
                print(path.stem, error)
    """
    said = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert not said.returncode, said.stderr
    assert said.stdout.startswith("refused imagecodecs is not installed") and said.stdout.count("\n") == 1


def test_deep_colour_in_every_format():
    colour = np.ascontiguousarray(DEEP[..., :3])
    text = b"P3 20 18 # a comment\n65535\n" + " ".join(map(str, colour.ravel())).encode()
    files = [cv2.imencode(kind, colour[..., ::-1])[1].tobytes() for kind in (".ppm", ".png", ".tif")]
    files += [text, *(imagecodecs.jpeg2k_encode(colour, level=0, codecformat=kind) for kind in ("jp2", "j2k"))]
    for data in files:
        assert np.array_equal(decode(data, "u2"), colour)
        assert np.array_equal(decode(data, "u2", types.BGR), colour[..., ::-1])
        assert abs(decode(data, "u2", types.GRAY)[..., 0] - colour @ [0.299, 0.587, 0.114]).max() <= 0.51
    assert np.array_equal(decode(imagecodecs.png_encode(DEEP[..., :2].copy()), "u2")[..., 2:], DEEP[..., :2])
    for bits in (10, 12):
        data = imagecodecs.avif_encode(colour >> 16 - bits, level=100, bitspersample=bits, speed=10, numthreads=1)
        assert abs(decode(data, "f4") * (2**bits - 1) - (colour >> 16 - bits)).max() < 0.1


def test_ids_are_never_scaled_or_clamped():
    ids = np.array([[0, 1, 2, 3, 255, 256, 300, 1000]] * 8, np.uint16)[..., None]
    files = [encode(ids, "PNG"), tiff(ids), tiff(ids.astype("f4")), b"P5 8 8 1000\n" + ids.astype(">u2").tobytes()]
    files.append(imagecodecs.jpeg2k_encode(ids[..., 0], level=0, bitspersample=12))
    good, bad = survivors([encode(RGB[..., :1], "PNG"), *files], partial(fn.decoders.image, palette_indices=True))
    assert list(good) == [0] and all("the id 1000" in error.reason for error in bad.values())
    assert "dtype=types.UINT16" in bad[1].reason
    for data in files:
        assert np.array_equal(decode(data, "u2", ids=True), ids)
    header = struct.pack(">IIBBBBB", 4, 1, 2, 0, 0, 0, 0)
    two_bits = png_file([(b"IHDR", header), (b"IDAT", zlib.compress(b"\0\x1b")), (b"IEND", b"")])
    assert decode(two_bits, ids=True).ravel().tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="the id 255"):
        decode(encode(ids[:, :5].astype("u1"), "PNG"), "i1", ids=True)


def test_phones_formats_are_upright():
    smooth = np.asarray(Image.fromarray(picture(4, 6)).resize((96, 64), Image.BICUBIC))
    files = [encode(smooth, "AVIF", exif=exif(n), quality=95, speed=10, subsampling="4:4:4") for n in UPRIGHT]
    files += [heic(smooth, exif=exif(n).tobytes(), quality=-1, chroma=444) for n in (1, 6, 7)]
    upright, stored = run_files(files, lambda f: (fn.decoders.image(f), fn.decoders.image(f, adjust_orientation=False)))
    assert_same(upright, [UPRIGHT[n](smooth) for n in (*UPRIGHT, 1, 6, 7)], 12)
    assert_same(stored, [smooth] * len(files), 12)


def test_a_10_bit_heic_keeps_its_depth_and_names_its_extra(data, monkeypatch):
    file = (data / "images/heic/gradient_10bit.heic").read_bytes()
    expected = np.asarray(pillow_heif.open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False))
    assert np.array_equal(np.rint(decode(file, "f4") * 1023), np.atleast_3d(expected))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[heif\]"):
        decode(file)


@pytest.mark.parametrize("kind", [8, 9])
def test_an_orientation_of_a_signed_type(kind):
    tags = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 274, kind, 1, 6, 0)
    assert run_files([encode(RGB, exif=tags)], fn.peek_image_shape)[0].tolist() == [120, 96, 3]


WRITERS = {
    **{kind: partial(encode, kind=kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "JPEG2000", "BMP", "PPM", "TIFF")},
    "progressive": partial(encode, progressive=True),
    "thumbnail": partial(encode, exif=b"Exif\0\0" + encode(RGB[:8, :8])),
    "lossless webp": partial(encode, kind="WEBP", lossless=True),
    "webp with exif": partial(encode, kind="WEBP", exif=exif(1)),
    "avif": partial(encode, kind="AVIF", speed=10),
    "heic": partial(heic, exif=exif(1).tobytes() + bytes(40)),
    "libtiff": partial(encode, kind="TIFF", compression="tiff_lzw", strip_size=2000),
    **{
        f"tiff {c}": partial(tiff, photometric="rgb", compression=c)
        for c in ("lzw", "zlib", "packbits", "jpeg", "zstd")
    },
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_tail_of_zeros_is_damage_but_black_and_padding_are_not(kind):
    write = WRITERS[kind]
    whole, half_black = write(RGB), RGB * (np.arange(96) < 40)[:, None, None]
    sound = [
        whole,
        whole + bytes(500),
        write(half_black),
        write(half_black[::-1].copy()),
        write(np.zeros((300, 400, 3), "u1")),
    ]
    cut = [whole[: int(len(whole) * share)].ljust(len(whole), b"\0") for share in (0.31, 0.52, 0.73, 0.9)]
    corner = partial(fn.decoders.image_crop, crop=(4, 4), crop_pos_x=0, crop_pos_y=0)
    good, bad = survivors(sound + cut, corner)
    assert list(good) == list(range(len(sound))), bad
