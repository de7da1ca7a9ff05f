"""Compiling with Numba, and the pointer and LLVM work that kernels need."""

import sys

if sys.platform == "win32":  # kernels call the POSIX C library
    raise ImportError("pipeflow does not run on Windows itself: install it under WSL 2, or in a Linux container")
