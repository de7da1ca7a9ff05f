"""From a window's coefficients to its pixels, in the integer arithmetic that libjpeg's results are defined by.

An image's `threads` take its work in turns, so that one large image does not size the grid for all the others.
"""

import math
from typing import Any

import numpy as np

from pipeflow.custom import Row, helper
from pipeflow.custom.kernels import array_at, gpu_kernel, shifted
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg.cuda.layout import (
    DAMAGED,
    DECODED,
    JOB,
    arrays_of,
    component_of,
    i32,
    u32,
)

_FRACTION, _GUARD = 13, 2  # bits: of the transform's constants, and those kept between its two passes
# libjpeg's versions for different processors overflow differently, though never within these limits. No picture
# comes near them, so an image that passes them is damaged, and is left to libjpeg itself.
_LARGEST_TERM, _LARGEST_SAMPLE = 1 << 14, 512


def _fixed(*terms: int) -> int:
    """The sum of sqrt(2) cos(k pi / 16) over these k, each with its sign, in fixed point."""
    return round(sum(math.copysign(1, k) * math.cos(k * math.pi / 16) for k in terms) * math.sqrt(2) * (1 << _FRACTION))


# The multipliers of Loeffler, Ligtenberg and Moschytz's transform (1989).
_EVEN, _EVEN_2, _EVEN_6 = _fixed(6), _fixed(2, -6), _fixed(-2, -6)
_ODD, _ODD_17, _ODD_35, _ODD_37, _ODD_15 = _fixed(3), _fixed(7, -3), _fixed(-1, -3), _fixed(-3, -5), _fixed(5, -3)
_ODD_1, _ODD_3, _ODD_5, _ODD_7 = _fixed(1, 3, -5, -7), _fixed(1, 3, 5, -7), _fixed(1, 3, -5, 7), _fixed(-1, 3, 5, -7)
# JFIF's conversion from YCbCr, with 16 bits of fraction.
_RED_CR, _GREEN_CB, _GREEN_CR, _BLUE_CB = (round(weight * 2**16) for weight in (1.402, -0.34414, -0.71414, 1.772))


@gpu_kernel(JOB, block=(1, 128))
def clear_coefficients(image: int, unused: int, thread: int, jobs: Array) -> None:
    job = jobs[u32(image)]
    words = array_at(job.memory + job.coefficients.start, job.coefficients.count // 4, np.int64)
    for n in _share(job, thread, len(words)):
        words[u32(n)] = 0


@gpu_kernel(JOB, block=(1, 128))
def transform_columns(image: int, unused: int, thread: int, jobs: Array) -> None:
    """Multiply by the quantisers, and transform each column of each block in place."""
    job = jobs[u32(image)]
    coefficients, data = arrays_of(job).coefficients, arrays_of(job).file
    for n in _share(job, thread, len(coefficients) // 8):
        first, x = i32(n >> 3 << 6), i32(n & 7)
        component = u32(component_of(job.pattern, _divided(n >> 3, job.blocks_per_mcu)[1]))
        block = coefficients, first, data, job.quantisers[component], job.quantiser_bytes[component]
        column = (
            *(_scaled(block, 0, x), _scaled(block, 1, x), _scaled(block, 2, x), _scaled(block, 3, x)),
            *(_scaled(block, 4, x), _scaled(block, 5, x), _scaled(block, 6, x), _scaled(block, 7, x)),
        )
        a, b, c, d, e, f, g, h = values = _transformed(column, _FRACTION - _GUARD)
        if max(_magnitude(column), _magnitude(values)) >= _LARGEST_TERM:
            job.outcome = DAMAGED
        coefficients[u32(first + _zigzag(0, x))], coefficients[u32(first + _zigzag(1, x))] = a, b
        coefficients[u32(first + _zigzag(2, x))], coefficients[u32(first + _zigzag(3, x))] = c, d
        coefficients[u32(first + _zigzag(4, x))], coefficients[u32(first + _zigzag(5, x))] = e, f
        coefficients[u32(first + _zigzag(6, x))], coefficients[u32(first + _zigzag(7, x))] = g, h


@gpu_kernel(JOB, block=(1, 128))
def transform_rows(image: int, unused: int, thread: int, jobs: Array) -> None:
    """Transform each row of each block, and put its eight samples in their plane."""
    job = jobs[u32(image)]
    coefficients, words = (
        arrays_of(job).coefficients,
        array_at(job.memory + job.samples.start, job.samples.count // 4, u32),
    )
    for n in _share(job, thread, len(coefficients) // 8):
        first, y = i32(n >> 3 << 6), i32(n & 7)
        row = (
            *(_stored(coefficients, first, y, 0), _stored(coefficients, first, y, 1)),
            *(_stored(coefficients, first, y, 2), _stored(coefficients, first, y, 3)),
            *(_stored(coefficients, first, y, 4), _stored(coefficients, first, y, 5)),
            *(_stored(coefficients, first, y, 6), _stored(coefficients, first, y, 7)),
        )
        a, b, c, d, e, f, g, h = values = _transformed(row, _FRACTION + _GUARD + 3)
        if _magnitude(values) >= _LARGEST_SAMPLE:
            job.outcome = DAMAGED
        at = _row_in_plane(job, n >> 3, y) >> 2
        words[u32(at)], words[u32(at + 1)] = _packed(a, b, c, d), _packed(e, f, g, h)


@gpu_kernel(JOB, block=(1, 128))
def convert_colour(image: int, unused: int, thread: int, jobs: Array) -> None:
    job = jobs[u32(image)]
    samples, channels, pixels = arrays_of(job).samples, job.channels, job.size.y * job.size.x
    target = array_at(job.target, pixels * channels, np.uint8)
    for n in _share(job, thread, pixels):
        y, x = _divided(n, job.size.x)
        y, x = i32(y + job.start.y), i32(x + job.start.x)
        red = green = blue = luma = i32(samples[u32(_line(job, job.luma, y) + x)])
        if channels == 1:
            target[u32(n)] = luma
            continue
        if job.components == 3:
            green, blue = cb, cr = _upsampled(job, samples, y, x)
            if not job.is_rgb:
                red = _clamped(luma + shifted(i32(_RED_CR * (cr - 128) + (1 << 15)), 16))
                green = _clamped(luma + shifted(i32(_GREEN_CB * (cb - 128) + _GREEN_CR * (cr - 128) + (1 << 15)), 16))
                blue = _clamped(luma + shifted(i32(_BLUE_CB * (cb - 128) + (1 << 15)), 16))
        red, blue = (blue, red) if job.is_bgr else (red, blue)
        target[u32(3 * n)], target[u32(3 * n + 1)], target[u32(3 * n + 2)] = red, green, blue


@helper
def _share(job: Row, thread: int, count: int) -> Any:
    busy = thread < job.threads and job.outcome == DECODED
    return range(i32(thread), i32(count if busy else 0), max(job.threads, i32(1)))


@helper
def _transformed(values: Any, shift: int) -> Any:
    """The inverse DCT of eight values, times sqrt(8), with `shift` bits rounded away."""
    v0, v1, v2, v3, v4, v5, v6, v7 = values
    turn, half = (v2 + v6) * _EVEN, 1 << shift - 1
    outer, inner = turn + v2 * _EVEN_2, turn + v6 * _EVEN_6
    total, difference = (v0 + v4 << _FRACTION) + half, (v0 - v4 << _FRACTION) + half
    even0, even1, even2, even3 = total + outer, difference + inner, difference - inner, total - outer
    common, p17, p35 = (v1 + v3 + v5 + v7) * _ODD, (v1 + v7) * _ODD_17, (v3 + v5) * _ODD_35
    p37, p15 = common + (v3 + v7) * _ODD_37, common + (v1 + v5) * _ODD_15
    odd0, odd1 = v1 * _ODD_1 + p17 + p15, v3 * _ODD_3 + p35 + p37
    odd2, odd3 = v5 * _ODD_5 + p35 + p15, v7 * _ODD_7 + p17 + p37
    return (
        *(shifted(i32(even0 + odd0), shift), shifted(i32(even1 + odd1), shift)),
        *(shifted(i32(even2 + odd2), shift), shifted(i32(even3 + odd3), shift)),
        *(shifted(i32(even3 - odd3), shift), shifted(i32(even2 - odd2), shift)),
        *(shifted(i32(even1 - odd1), shift), shifted(i32(even0 - odd0), shift)),
    )


@helper
def _upsampled(job: Row, samples: Array, y: int, x: int) -> tuple[Any, Any]:
    """A pixel's chroma: 3/4 of the nearest sample and 1/4 of the next, along each axis that is subsampled."""
    halved_y, halved_x = i32(job.luma.y > job.chroma.y), i32(job.luma.x > job.chroma.x)
    last_y, last_x = (job.extent.y - 1) >> halved_y, (job.extent.x - 1) >> halved_x
    near_y, near_x = y >> halved_y, x >> halved_x
    blue = _plane(job, 1) + _line(job, job.chroma, near_y)
    red = _plane(job, 2) - _plane(job, 1)
    if not (halved_y or halved_x) or (halved_x and last_x < 2):  # libjpeg only repeats in so narrow an image
        return i32(samples[u32(blue + near_x)]), i32(samples[u32(blue + red + near_x)])
    far_y = min(max(near_y + halved_y * (2 * (y & 1) - 1), 0), last_y)
    far_x = min(max(near_x + halved_x * (2 * (x & 1) - 1), 0), last_x)
    down, across = i32((far_y - near_y) * 8 * job.chroma.x * job.mcus.x), i32(far_x - near_x)
    # In sixteenths. Halves round up and down in turn, so that the picture gets no brighter.
    bias = 8 - (x & 1) if halved_y and halved_x else 4 + 4 * ((x if halved_x else y) & 1)
    at = i32(blue + near_x)
    return _blended(samples, at, down, across, bias), _blended(samples, i32(at + red), down, across, bias)


@helper
def _blended(samples: Array, at: int, down: int, across: int, bias: int) -> Any:
    near = 3 * i32(samples[u32(at)]) + i32(samples[u32(at + down)])
    far = 3 * i32(samples[u32(at + across)]) + i32(samples[u32(at + across + down)])
    return shifted(i32(3 * near + far + bias), 4)


@helper
def _plane(job: Row, component: int) -> Any:
    """Where a component's samples start."""
    blocks = job.luma.y * job.luma.x + (component - 1) * job.chroma.y * job.chroma.x if component else 0
    return i32(64 * job.mcus.y * job.mcus.x * blocks)


@helper
def _line(job: Row, sampling: Row, y: int) -> Any:
    """Where a plane would have the first sample of the component's row y, if the window began at the image's edge."""
    return i32(8 * sampling.x * ((y - 8 * sampling.y * job.first_mcu.y) * job.mcus.x - job.first_mcu.x))


@helper
def _row_in_plane(job: Row, number: int, y: int) -> Any:
    mcu, block = _divided(number, job.blocks_per_mcu)
    (mcu_y, mcu_x), component = _divided(mcu, job.mcus.x), component_of(job.pattern, block)
    high, wide = (job.chroma.y, job.chroma.x) if component else (job.luma.y, job.luma.x)
    block_y, block_x = _divided(
        block - (job.luma.y * job.luma.x + (component - 1) * high * wide if component else 0), wide
    )
    line = 8 * (mcu_y * high + block_y) + y
    return i32(_plane(job, component) + 8 * ((line * job.mcus.x + mcu_x) * wide + block_x))


@helper
def _scaled(block: Any, y: int, x: int) -> Any:
    coefficients, first, data, table, size = block
    k = _zigzag(y, x)
    at = table + k * size
    quantiser = i32(data[u32(at)]) if size == 1 else i32(i32(data[u32(at)]) << 8 | i32(data[u32(at + 1)]))
    return i32(coefficients[u32(first + k)] * quantiser)


@helper
def _stored(coefficients: Array, first: int, y: int, x: int) -> Any:
    return i32(coefficients[u32(first + _zigzag(y, x))])


@helper
def _zigzag(y: int, x: int) -> Any:
    """A coefficient's place in its block. The order runs to and fro along diagonals, and is the same backwards."""
    late = y + x > 7
    y, x = (7 - y, 7 - x) if late else (y + 0, x + 0)
    place = ((y + x) * (y + x + 1) >> 1) + (y if (y + x) & 1 else x)
    return i32(63 - place if late else place)


@helper
def _magnitude(values: Any) -> Any:
    """Below a power of two exactly if all eight magnitudes are."""
    a, b, c, d, e, f, g, h = values
    return i32(abs(a) | abs(b) | abs(c) | abs(d) | abs(e) | abs(f) | abs(g) | abs(h))


@helper
def _packed(a: int, b: int, c: int, d: int) -> Any:
    return u32(_clamped(a + 128) | _clamped(b + 128) << 8 | _clamped(c + 128) << 16 | _clamped(d + 128) << 24)


@helper
def _clamped(value: int) -> Any:
    return i32(min(max(i32(value), i32(0)), i32(255)))


@helper
def _divided(dividend: int, divisor: int) -> tuple[Any, Any]:
    """`divmod` in 32 bits. The maximum spares the division its test for 0."""
    quotient = i32(u32(dividend) // max(u32(divisor), u32(1)))
    return quotient, i32(dividend - quotient * divisor)
