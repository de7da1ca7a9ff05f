"""What kernels need to talk to C libraries and to the processor. A mistake here is a crash, not an exception."""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding
from numba import types

from pipeflow.native.intrinsics import address_of, big_endian, call, intrinsic, leading_zeros, setjmp
from pipeflow.native.jit import callback, once_compiled

__all__ = [
    "INT",
    "LONG",
    "POINTER",
    "VOID",
    "Library",
    "address_of",
    "big_endian",
    "c_function",
    "call",
    "callback",
    "intrinsic",
    "leading_zeros",
    "once_compiled",
    "setjmp",
]

INT, LONG, POINTER, VOID = types.int32, types.int64, types.int64, types.void


def c_function(symbol: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """A function of the C library. It is linked by name, so kernels that call it can be cached."""
    return cast(Callable[..., Any], types.ExternalFunction(symbol, result(*parameters)))


class Library:
    """Functions of a shared library that is found later. Call `bind` before loading a kernel that uses them."""

    def __init__(self) -> None:
        self.prototypes: dict[str, tuple[Any, ...]] = {}

    def function(self, symbol: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        self.prototypes[symbol] = (result, *parameters)
        return c_function(_private(symbol), result, *parameters)

    def bind(self, library: ctypes.CDLL) -> None:
        for symbol in self.prototypes:
            llvmlite.binding.add_symbol(_private(symbol), ctypes.cast(library[symbol], ctypes.c_void_p).value)


def _private(symbol: str) -> str:
    # The process may hold another copy of the library, such as torchvision's libjpeg.
    return f"pipeflow_{symbol}"
