"""The few things that kernels cannot say in Python. Addresses are int64 throughout."""

import sys
from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic

_INT32, _INT64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_QUAD = ir.VectorType(_FLOAT, 4)
_CACHE_LINE = 64


@intrinsic
def array_at(typing: Any, address: Any, length: Any, dtype: Any) -> Any:
    """`length` elements at `address`, as an array that does not own them."""
    result = types.Array(dtype.instance_type, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _array(context, builder, result, values[0], values[1])

    return result(types.int64, types.int64, dtype), generate


@intrinsic
def arrays_at(typing: Any, spans: Any, array_types: Any) -> Any:
    """A tuple of flat arrays, from the address of their (address, length) pairs."""
    result = array_types.instance_type

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = builder.inttoptr(values[0], _INT64.as_pointer())
        words = [builder.load(builder.gep(table, [_INT64(n)])) for n in range(2 * len(result))]
        arrays = [_array(context, builder, kind, *words[2 * n : 2 * n + 2]) for n, kind in enumerate(result)]
        return context.make_tuple(builder, result, arrays)

    return result(types.int64, array_types), generate


@intrinsic
def private_copy(typing: Any, row: Any) -> Any:
    """A record's copy on the stack. No store to an array can change it, so its fields stay in registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        copy = cgutils.alloca_once(builder, context.get_data_type(row))
        copy.align = 16
        cgutils.raw_memcpy(builder, copy, values[0], _INT64(row.size), 1)
        return copy

    return row(row), generate


@intrinsic
def address_of(typing: Any, value: Any) -> Any:
    """The address of an array's first element, or of a record."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(value, types.Array):
            return builder.ptrtoint(context.make_array(value)(context, builder, values[0]).data, _INT64)
        return builder.ptrtoint(values[0], _INT64)

    return types.int64(value), generate


@intrinsic
def call(typing: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers and records; it returns an int64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        passed = cgutils.unpack_tuple(builder, values[1])
        prototype = ir.FunctionType(_INT64, [value.type for value in passed])
        return builder.call(builder.inttoptr(values[0], prototype.as_pointer()), passed)

    return types.int64(types.int64, arguments), generate


@intrinsic
def claim(typing: Any, counter: Any) -> Any:
    """Atomically add one to `counter[0]`, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, _INT64(1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def setjmp(typing: Any, buffer: Any) -> Any:
    """C's `_setjmp`. Call it in the kernel itself, not in a helper, and trust no local that changes after it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT32, [_INT64]), "_setjmp")
        function.attributes.add("returns_twice")
        return builder.call(function, values)

    return types.int32(types.int64), generate


@intrinsic
def big_endian(typing: Any, data: Any, index: Any) -> Any:
    """The eight bytes from `data[index]` on, as one number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = builder.load(_pointer(context, builder, data, values[0], values[1], _INT64, 8), align=1)
        return builder.bswap(word) if sys.byteorder == "little" else word

    return types.uint64(data, types.int64), generate


@intrinsic
def leading_zeros(typing: Any, word: Any) -> Any:
    return types.uint64(types.uint64), lambda context, builder, _, values: builder.ctlz(values[0], cgutils.false_bit)


@intrinsic
def word_at(typing: Any, data: Any, index: Any) -> Any:
    """The four bytes from `data[index]` on, as one number whose lowest byte is the first."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = builder.load(_pointer(context, builder, data, values[0], values[1], _INT32, 4), align=1)
        return word if sys.byteorder == "little" else builder.bswap(word)

    return types.uint32(data, types.int64), generate


@intrinsic
def to_half(typing: Any, value: Any) -> Any:
    """The bits of the nearest float16, which Numba has no CPU type for."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate


@intrinsic
def from_half(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(values[0], ir.HalfType()), _FLOAT)

    return types.float32(types.uint16), generate


@intrinsic
def prefetch(typing: Any, values: Any, index: Any) -> Any:
    """On the GPU, start to fetch `values[index]` into the cache. Elsewhere, nothing."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        if builder.module.triple.startswith("nvptx"):
            address = builder.ptrtoint(_pointer(context, builder, values, given[0], given[1], _INT32, 1), _INT64)
            builder.asm(ir.FunctionType(ir.VoidType(), [_INT64]), "prefetch.global.L1 [$0];", "l", [address], True)
        return context.get_dummy_value()

    return types.void(values, types.int64), generate


@intrinsic
def prefetch_bytes(typing: Any, address: Any, count: Any) -> Any:
    """On the CPU, start to fetch some memory into the cache. Any address will do: this never faults."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pointer = cgutils.voidptr_t
        prototype = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        with cgutils.for_range_slice(builder, given[0], builder.add(*given), _INT64(_CACHE_LINE)) as (line, _):
            builder.call(function, [builder.inttoptr(line, pointer), _INT32(0), _INT32(2), _INT32(1)])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@intrinsic
def aligned_quad(typing: Any, values: Any, index: Any) -> Any:
    """The four float32 from `values[index]` on, which must lie on a 16-byte boundary, in one load."""
    result = types.UniTuple(types.float32, 4)

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        quad = builder.load(_pointer(context, builder, values, given[0], given[1], _QUAD, 4), align=16)
        return context.make_tuple(builder, result, [builder.extract_element(quad, _INT32(n)) for n in range(4)])

    return result(values, types.int64), generate


def _array(context: Any, builder: Any, array_type: Any, address: Any, length: Any) -> Any:
    array = context.make_array(array_type)(context, builder)
    itemsize = _INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=[length], strides=[itemsize], itemsize=itemsize, meminfo=None)
    return array._getvalue()


def _pointer(context: Any, builder: Any, array_type: Any, value: Any, index: Any, pointee: Any, elements: int) -> Any:
    """A pointer to several elements of a contiguous array at once, which `NUMBA_BOUNDSCHECK` checks as usual."""
    array = context.make_array(array_type)(context, builder, value)
    if context.enable_boundscheck:
        for end in (index, builder.add(index, _INT64(elements - 1))):
            cgutils.do_boundscheck(context, builder, end, array.nitems)
    return builder.bitcast(builder.gep(array.data, [index]), pointee.as_pointer())
