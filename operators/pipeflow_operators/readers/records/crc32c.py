"""CRC-32C for kernels, which cannot call a Python library without the GIL."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pipeflow.custom import helper
from pipeflow.custom.kernels import array_at
from pipeflow.native.foreign import address_of, intrinsic
from pipeflow.types import Array

_ONES = 0xFFFFFFFF


def _tables() -> Array:
    """Row k is a byte's effect on the checksum when k more bytes follow it."""
    rows = [np.arange(256)]
    for _ in range(64):
        rows.append((rows[-1] >> 1) ^ (rows[-1] & 1) * 0x82F63B78)
    return np.array(rows[8::8], np.uint32)


_TABLES = _tables()


@helper
def crc32c(data: Array, start: int, stop: int, by_table: bool = False) -> int:
    crc, words = _ONES, (stop - start) // 8
    for word in array_at(address_of(data[start:stop]), len(data[start:stop]) // 8, np.int64):
        if _has_instruction() and not by_table:
            crc = _instruction(crc, word)
        else:
            mixed, crc = word ^ crc, 0
            for n in range(8):
                crc ^= _TABLES[7 - n, (mixed >> 8 * n) & 255]
    for at in range(start + 8 * words, stop):
        crc = _TABLES[0, (crc ^ data[at]) & 255] ^ (crc >> 8)
    return crc ^ _ONES


def _is_supported(context: Any) -> bool:
    return "+crc32" in context.codegen().magic_tuple()[2].split(",")


@intrinsic
def _has_instruction(typing: Any) -> Any:
    return types.boolean(), lambda context, builder, signature, values: ir.IntType(1)(_is_supported(context))


@intrinsic
def _instruction(typing: Any, crc: Any, word: Any) -> Any:
    """x86's step over eight bytes, which is several times as fast as the tables."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not _is_supported(context):
            return values[0]
        prototype = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, prototype, "llvm.x86.sse42.crc32.64.64"), values
        )

    return types.int64(types.int64, types.int64), generate
