"""The parts of libjpeg's 64-bit ABI, versions 62 and 80, that we use. A test checks them against its headers."""

from typing import Any

import numpy as np
from PIL import features

from pipeflow.native.foreign import INT, LONG, POINTER, VOID, Library


def _struct(size: int, **fields: tuple[int, Any]) -> np.dtype[Any]:
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}, align=True)


def _by_version(in_62: int, in_80: int) -> int:
    return in_80 if VERSION == 80 else in_62


# PyPI's Pillow has 62; conda-forge's and Ubuntu's have 80. The library refuses a caller with another version, or with
# another size of `DECOMPRESS`.
VERSION = 80 if features.version("jpg") == "8.0" else 62
JCS_GRAYSCALE, JCS_RGB, JCS_EXT_BGR = 1, 2, 8
JDCT_ISLOW, JDCT_IFAST = 0, 1
JMSG_LENGTH_MAX = 200
D_MAX_BLOCKS_IN_MCU = 10

DECOMPRESS = _struct(
    _by_version(632, 656),
    err=(0, "i8"),
    mem=(8, "i8"),
    client_data=(24, "i8"),
    src=(40, "i8"),
    image_width=(48, "u4"),
    image_height=(52, "u4"),
    out_color_space=(64, "i4"),
    scale_num=(68, "u4"),
    scale_denom=(72, "u4"),
    dct_method=(96, "i4"),
    output_width=(136, "u4"),
    output_components=(148, "i4"),
    quant_tbl_ptrs=(200, "4i8"),
    dc_huff_tbl_ptrs=(232, "4i8"),
    ac_huff_tbl_ptrs=(264, "4i8"),
    arith_code=(_by_version(316, 320), "i4"),
    restart_interval=(_by_version(368, 372), "u4"),
    cur_comp_info=(_by_version(440, 448), "4i8"),
    MCUs_per_row=(_by_version(472, 480), "u4"),
    blocks_in_MCU=(_by_version(480, 488), "i4"),
    MCU_membership=(_by_version(484, 492), "10i4"),
    entropy=(_by_version(592, 616), "i8"),
)
ERROR_MANAGER = _struct(168, error_exit=(0, "i8"), output_message=(16, "i8"), format_message=(24, "i8"))
SOURCE = _struct(56, next_input_byte=(0, "i8"), bytes_in_buffer=(8, "i8"))
COMPONENT = _struct(96, dc_tbl_no=(20, "i4"), ac_tbl_no=(24, "i4"))
HUFFMAN_TABLE = _struct(280, bits=(0, "17u1"), huffval=(17, "256u1"))
ENTROPY_DECODER = _struct(24, decode_mcu=(8, "i8"))  # from jpegint.h, so not public: see `libjpeg.fast_huffman`

library = Library()
std_error = library.function("jpeg_std_error", POINTER, POINTER)
create = library.function("jpeg_CreateDecompress", VOID, POINTER, INT, LONG)
mem_src = library.function("jpeg_mem_src", VOID, POINTER, POINTER, LONG)
read_header = library.function("jpeg_read_header", INT, POINTER, INT)
has_multiple_scans = library.function("jpeg_has_multiple_scans", INT, POINTER)
start = library.function("jpeg_start_decompress", INT, POINTER)
crop_scanline = library.function("jpeg_crop_scanline", VOID, POINTER, POINTER, POINTER)
skip_scanlines = library.function("jpeg_skip_scanlines", INT, POINTER, INT)
read_scanlines = library.function("jpeg_read_scanlines", INT, POINTER, POINTER, INT)
abort = library.function("jpeg_abort_decompress", VOID, POINTER)
destroy = library.function("jpeg_destroy_decompress", VOID, POINTER)
