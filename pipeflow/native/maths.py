"""32-bit arithmetic for kernels. Unlike libm's they vectorise on the CPU, and need no float64 on the GPU."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from pipeflow.native.intrinsics import intrinsic
from pipeflow.native.jit import helper

f32, i32 = np.float32, np.int32

_LN2, _LOG2_E = f32(math.log(2)), f32(1 / math.log(2))
_ROOT_HALF_BITS = int(f32(math.sqrt(0.5)).view(i32))
_NO_FRACTION = f32(1.5 * 2**23)  # floats near it are a whole number apart


@intrinsic
def _bits(typing: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, _, values: builder.bitcast(values[0], ir.IntType(32))


@intrinsic
def _from_bits(typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, _, values: builder.bitcast(values[0], ir.FloatType())


@intrinsic
def divided(typing: Any, dividend: Any, divisor: Any) -> Any:
    """The quotient. In a helper, `/` tests for zero, which stops vectorisation."""
    return types.float32(types.float32, types.float32), lambda context, builder, _, values: builder.fdiv(*values)


@intrinsic
def shifted(typing: Any, value: Any, bits: Any) -> Any:
    """`int32(value) >> bits`. Numba would shift in 64 bits, which keeps LLVM from narrowing all that leads up to it."""
    return types.int32(types.int32, types.int32), lambda context, builder, _, values: builder.ashr(*values)


@helper
def nearest(value: Any) -> Any:
    """The nearest whole number, and the even one at a tie, for magnitudes up to 2**22."""
    return value + _NO_FRACTION - _NO_FRACTION


@helper
def exp(value: Any) -> Any:
    """With a relative error under 1e-5, for values from -87 to 88. Others are clamped."""
    value = min(f32(88), max(f32(-87), value))
    octaves = nearest(value * _LOG2_E)
    r = value - octaves * _LN2
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    return (f32(1) + r * (f32(1) + r * (f32(0.5) + r * tail))) * _from_bits(i32((i32(octaves) + 127) << 23))


@helper
def log(value: Any) -> Any:
    """Of a positive, normal number."""
    octaves = i32(i32(_bits(value) - _ROOT_HALF_BITS) >> 23)
    mantissa = _from_bits(i32(_bits(value) - (octaves << 23)))  # within a factor of sqrt(2) of 1
    s = divided(mantissa - f32(1), mantissa + f32(1))
    t = s * s
    return f32(octaves) * _LN2 + s * (f32(2) + t * (f32(2 / 3) + t * (f32(2 / 5) + t * f32(2 / 7))))


@helper
def cos_of_turns(turns: Any) -> Any:
    """`cos(2 * pi * turns)`."""
    a = (f32(0.25) - abs(turns - nearest(turns))) * f32(2 * math.pi)  # its sine is the result
    t = a * a
    tail = f32(1 / 5040) - t * (f32(1 / 362880) - t * f32(1 / 39916800))
    return a * (f32(1) - t * (f32(1 / 6) - t * (f32(1 / 120) - t * tail)))
