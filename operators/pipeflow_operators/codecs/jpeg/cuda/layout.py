"""What the kernels are told of an image, and the parts of its working memory."""

from typing import Any, NamedTuple

import numba
import numpy as np

from pipeflow.custom import Row, helper, record
from pipeflow.custom.kernels import array_at

# Numba widens all arithmetic to 64 bits, which a GPU has to emulate. Casts undo that.
i32: Any = np.int32
u32: Any = np.uint32
u64: Any = np.uint64
i64 = np.int64

CHUNK_BYTES = 512  # of the scan, for one thread
TABLE_ENTRIES = 4096
MOST_TABLES = 6  # for the DC and AC coefficients of three components
# A code is looked up by its first 11 bits, except in the last 32nd of the code space, where all longer ones lie.
SHORT_CODE_BITS, LONG_CODES_START = 11, 0xF800

# What becomes of an image. Kernels pass over one that is not DECODED, and the host decodes it.
DECODED, UNSUPPORTED, DAMAGED, SLOW = range(4)

_PAIR = record(y=i32, x=i32)
_SPAN = record(start=i32, count=i32)  # bytes from the start of the image's memory, and elements
JOB = record(
    outcome=i32,
    channels=i32,  # of the output
    is_bgr=i32,
    start=_PAIR,  # of the window that is wanted
    size=_PAIR,
    target=i64,  # the address of its pixels
    file=i64,
    file_size=i64,
    memory=i64,
    memory_size=i64,
    threads=i32,  # that share the image in the kernels whose work grows with its window
    # From the file's header:
    extent=_PAIR,
    components=i32,
    is_rgb=i32,
    luma=_PAIR,  # blocks in a minimum coded unit (MCU)
    chroma=_PAIR,
    quantisers=(i32, 3),  # where each component's table is in the file
    quantiser_bytes=(i32, 3),
    codes=(i32, MOST_TABLES),  # where each distinct Huffman table is in the file
    pattern=np.uint64,  # a byte for each block of an MCU; see `pattern_byte`
    is_uniform=i32,  # whether an MCU's blocks share their tables, so that the codes do not show which is which
    blocks_per_mcu=i32,
    mcus_per_row=i32,
    block_count=i32,
    blocks_per_interval=i32,  # between restart markers
    scan=i32,  # where the coded data starts in the file
    first_mcu=_PAIR,  # the MCUs that the window needs
    mcus=_PAIR,
    # The working memory:
    pieces=_SPAN,
    stream=_SPAN,
    boundaries=_SPAN,
    tables=_SPAN,
    chunks=_SPAN,
    coefficients=_SPAN,
    samples=_SPAN,
)
# CHUNK_BYTES of the file. It first holds its own counts, and then the sums of those of all pieces before it.
PIECE = record(data_bytes=i32, restarts=i32, is_last=i32)
# CHUNK_BYTES of the stream. `blocks` and `dc` likewise are first its own, and then the totals at its entry.
CHUNK = record(entry=i64, exits=(i64, 2), blocks=i32, dc=(i32, 3), restarted=i32, rounds=i32)

_PIECE, _CHUNK = numba.from_dtype(PIECE), numba.from_dtype(CHUNK)


@helper
def pattern_byte(component: int, dc_table: int, ac_table: int) -> int:
    return component << 6 | ac_table << 3 | dc_table


@helper
def component_of(pattern: Any, block: int) -> Any:
    return i32(pattern >> np.uint64(8 * block + 6)) & 3


@helper
def table_of(pattern: Any, block: int, is_ac: bool) -> Any:
    return i32(pattern >> np.uint64(8 * block + 3 * is_ac)) & 7


class Arrays(NamedTuple):
    """Each image has arrays of its own, so that bounds checks notice a step into its neighbour's memory too."""

    file: Any
    pieces: Any
    boundaries: Any  # the bit of the stream at which each restart interval ends
    tables: Any
    chunks: Any
    coefficients: Any  # the window's blocks in the order of the file, each in zigzag order
    samples: Any  # one plane for each component


@helper
def arrays_of(job: Row) -> Arrays:
    return Arrays(
        array_at(job.file, job.file_size, np.uint8),
        array_at(job.memory + job.pieces.start, job.pieces.count, _PIECE),
        array_at(job.memory + job.boundaries.start, job.boundaries.count, i32),
        array_at(job.memory + job.tables.start, job.tables.count, np.uint16),
        array_at(job.memory + job.chunks.start, job.chunks.count, _CHUNK),
        array_at(job.memory + job.coefficients.start, job.coefficients.count, np.int16),
        array_at(job.memory + job.samples.start, job.samples.count, np.uint8),
    )
