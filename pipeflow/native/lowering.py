"""The terms of elementwise expressions, and their LLVM IR for both devices.

The IR is built directly: Numba would widen every integer to 64 bits, and compile each step as a function of its own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()
COMPARISONS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!="}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "quotient": "fdiv"}
_INTEGER_INSTRUCTIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and_", "or": "or_", "xor": "xor"}
_VECTORISED = ("sqrt", "floor", "ceil", "fabs")  # LLVM has instructions for these; the others are the C library's


class Operand(NamedTuple):
    number: int
    dtype: np.dtype[Any]


class Call(NamedTuple):
    """A function of terms that are first converted to `working`, as C would."""

    function: str
    terms: tuple["Operand | Call", ...]
    working: np.dtype[Any]
    dtype: np.dtype[Any]


def register_type(dtype: np.dtype[Any]) -> Any:
    """A value's type in registers and memory. A bool is a byte, 0 or 1, and a float16 its bits."""
    return {"f4": _FLOAT, "f8": _DOUBLE}.get(dtype.str[1:], ir.IntType(8 * dtype.itemsize))


class Lowering:
    def __init__(self, builder: Any, load: Callable[[Operand], Any]) -> None:
        self.builder, self.load = builder, load
        self.on_gpu = "nvptx" in builder.module.triple
        self.known: dict[Call, Any] = {}

    def term(self, term: Operand | Call) -> Any:
        if isinstance(term, Operand):
            return self.load(term)
        if term not in self.known:
            self.known[term] = self.call(term)
        return self.known[term]

    def call(self, call: Call) -> Any:
        b, name = self.builder, call.function
        dtype = np.dtype(np.float32) if call.working == np.float16 else call.working
        if name == "where":
            chosen, *sides = call.terms
            values = [self.converted(self.term(side), side.dtype, call.dtype) for side in sides]
            return b.select(b.trunc(self.term(chosen), ir.IntType(1)), *values)
        values = [self.converted(self.term(term), term.dtype, call.working) for term in call.terms]
        values = [self.converted(value, call.working, dtype) for value in values]
        if name == "cast":
            return self.saturated(values[0], dtype, call.dtype)
        if name in COMPARISONS:
            return b.zext(self.compare(COMPARISONS[name], *values, dtype=dtype), register_type(call.dtype))
        if name in ("min", "max"):
            result = b.select(self.compare("<" if name == "min" else ">", *values, dtype=dtype), *values)
        else:
            result = self.on_floats(name, values) if dtype.kind == "f" else self.on_integers(name, values, dtype)
        return self.converted(result, dtype, call.dtype)

    def compare(self, symbol: str, left: Any, right: Any, *, dtype: np.dtype[Any]) -> Any:
        b = self.builder
        right = right if isinstance(right, ir.Value) else left.type(right)
        if dtype.kind == "f":
            return (b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered)(symbol, left, right)
        return (b.icmp_signed if dtype.kind == "i" else b.icmp_unsigned)(symbol, left, right)

    def on_floats(self, name: str, values: Sequence[Any]) -> Any:
        b, kind = self.builder, values[0].type
        if name in _FLOAT_INSTRUCTIONS:
            # Numba would let bare ones contract, and fusing would then change values. This flag means nothing here.
            flags = ["afn"] * (name in ("add", "subtract", "multiply") and not self.on_gpu)
            return getattr(b, _FLOAT_INSTRUCTIONS[name])(*values, flags=flags)
        if name == "negative":
            return b.fsub(kind(-0.0), values[0])
        if name == "exp" and kind == _FLOAT and not self.on_gpu:
            return self.exp(values[0])
        name = {"abs": "fabs", "remainder": "fmod"}.get(name, name)
        if name in _VECTORISED and not self.on_gpu:
            symbol = f"llvm.{name}.{kind.intrinsic_name}"
        else:
            symbol = "__nv_" * self.on_gpu + name + "f" * (kind == _FLOAT)
        return b.call(
            cgutils.get_or_insert_function(b.module, ir.FunctionType(kind, [kind] * len(values)), symbol), values
        )

    def exp(self, x: Any) -> Any:
        """2**n * exp(r) with a small r, to one unit in the last place. Unlike the C library's, it vectorises."""
        b, word = self.builder, ir.IntType(32)
        bounded = b.select(b.fcmp_ordered(">", x, _FLOAT(-105)), x, _FLOAT(-105))
        bounded = b.select(b.fcmp_ordered("<", bounded, _FLOAT(90)), bounded, _FLOAT(90))
        n = self.on_floats("floor", [b.fadd(b.fmul(bounded, _FLOAT(1 / math.log(2))), _FLOAT(0.5))])
        coarse = 355 / 512  # so close to log(2), and so short, that its multiples are exact
        r = b.fsub(b.fsub(bounded, b.fmul(n, _FLOAT(coarse))), b.fmul(n, _FLOAT(math.log(2) - coarse)))
        result = _FLOAT(1 / math.factorial(7))
        for power in range(6, -1, -1):
            result = b.fadd(b.fmul(result, r), _FLOAT(1 / math.factorial(power)))
        half = b.ashr(whole := b.fptosi(n, word), word(1))
        for part in (half, b.sub(whole, half)):  # 2**n itself may be no float
            result = b.fmul(result, b.bitcast(b.shl(b.add(part, word(127)), word(23)), _FLOAT))
        return b.select(b.fcmp_unordered("uno", x, x), x, result)

    def on_integers(self, name: str, values: Sequence[Any], dtype: np.dtype[Any]) -> Any:
        b, first, last, kind = self.builder, values[0], values[-1], values[0].type
        if name in _INTEGER_INSTRUCTIONS:
            return getattr(b, _INTEGER_INSTRUCTIONS[name])(*values)
        if name == "invert":
            return b.xor(first, kind(1 if dtype.kind == "b" else -1))
        if name in ("negative", "abs"):
            negated = b.neg(first)
            return b.select(self.compare("<", first, 0, dtype=dtype), negated, first) if name == "abs" else negated
        if name in ("quotient", "remainder"):
            quotient = self.quotient(first, last, dtype)
            result = quotient if name == "quotient" else b.sub(first, b.mul(quotient, last))
            return b.select(self.compare("==", last, 0, dtype=dtype), kind(0), result)
        if name == "pow":
            result = kind(1)
            for bit in range(kind.width):
                result = b.select(b.trunc(b.lshr(last, kind(bit)), ir.IntType(1)), b.mul(result, first), result)
                first = b.mul(first, first)
            return b.select(self.compare("<", last, 0, dtype=dtype), kind(0), result)
        within = b.icmp_unsigned("<", last, kind(kind.width))
        count = b.select(within, last, kind(kind.width - 1))
        if name == "right_shift" and dtype.kind == "i":
            return b.ashr(first, count)
        return b.select(within, {"left_shift": b.shl, "right_shift": b.lshr}[name](first, count), kind(0))

    def quotient(self, dividend: Any, divisor: Any, dtype: np.dtype[Any]) -> Any:
        """Rounded towards zero. The processor would trap on a divisor of 0, and of -1 for the lowest number."""
        b, signed = self.builder, dtype.kind == "i"
        negates = self.compare("==", divisor, -1, dtype=dtype) if signed else cgutils.false_bit
        divisor = b.select(b.or_(negates, self.compare("==", divisor, 0, dtype=dtype)), divisor.type(1), divisor)
        if self.on_gpu or dtype.itemsize > 4:
            result = (b.sdiv if signed else b.udiv)(dividend, divisor)
        else:  # exact, and CPUs have vector division only for floats
            wide = np.dtype("f8" if dtype.itemsize > 2 else "f4")
            ratio = b.fdiv(self.converted(dividend, dtype, wide), self.converted(divisor, dtype, wide))
            result = self.converted(ratio, wide, dtype)
        return b.select(negates, b.neg(dividend), result)

    def converted(self, value: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
        b, kind, single = self.builder, register_type(target), np.dtype(np.float32)
        if source == target:
            return value
        if source == np.float16:
            return self.converted(b.fpext(b.bitcast(value, ir.HalfType()), _FLOAT), single, target)
        if target == np.float16:
            return b.bitcast(b.fptrunc(self.converted(value, source, single), ir.HalfType()), kind)
        widens = target.itemsize > source.itemsize
        if source.kind == "f" and target.kind == "f":
            return (b.fpext if widens else b.fptrunc)(value, kind)
        if source.kind == "f" and target.itemsize < 4:
            return b.trunc(b.fptosi(value, ir.IntType(32)), kind)
        if source.kind == "f":
            return (b.fptosi if target.kind == "i" else b.fptoui)(value, kind)
        if target.kind == "f":
            return (b.sitofp if source.kind == "i" else b.uitofp)(value, kind)
        return (b.trunc if not widens else b.sext if source.kind == "i" else b.zext)(value, kind)

    def saturated(self, value: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
        """As `tables.saturated` gives it."""
        b, test = self.builder, functools.partial(self.compare, dtype=source)
        if target.kind == "f" or source.kind == "b":
            return self.converted(value, source, target)
        if target.kind == "b":
            zero = test("<", self.on_floats("abs", [value]), 0.5) if source.kind == "f" else test("==", value, 0)
            return b.zext(b.not_(zero), register_type(target))
        low, high = np.iinfo(target).min, np.iinfo(target).max
        if source.kind == "f":
            half = float(np.nextafter(source.type(0.5), source.type(0)))
            value = b.fadd(
                value, b.select(test("<", value, 0), value.type(-half), value.type(half)) if low else value.type(half)
            )
        else:
            low, high = max(low, np.iinfo(source).min), min(high, np.iinfo(source).max)
        value = b.select(test(">", value, low), value, value.type(low))
        below = test("<", value, high)
        if source.kind != "f" or target.itemsize < 4:
            return self.converted(b.select(below, value, value.type(high)), source, target)
        # The largest integer is no float, so it is put in afterwards.
        return b.select(
            below, self.converted(b.select(below, value, value.type(0)), source, target), register_type(target)(high)
        )


def value_of(term: Call, builder: Any, load: Callable[[Operand], Any]) -> Any:
    """A function, unlike a class, makes this file part of the kernel cache's keys."""
    return Lowering(builder, load).term(term)
