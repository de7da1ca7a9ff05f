"""Compiling with Numba, and the pointer and LLVM work that kernels need."""
