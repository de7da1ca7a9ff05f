"""Two ways to run a GPU kernel on the host. Both take what production code passes to CuPy."""

import ctypes
import functools
import itertools
import re
import threading

import llvmlite.binding as llvm
import numba
import numpy as np

from pipeflow.cuda import compiler
from pipeflow.native.jit import array_of, compiled

FIELDS_PER_ARRAY = 7
_REGISTERS_IN_USE = threading.Lock()  # a closed pipeline's lane may still be running the same kernel


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def run_body(kernel, grid, parameters):
    """The body under Numba's CPU compiler, for every thread of the grid, overhang included."""
    rows = np.array(parameters).reshape(-1, FIELDS_PER_ARRAY).tolist()
    arrays = [bytes_at(row[4], row[2] * row[3]).view(dtype) for row, dtype in zip(rows, kernel.dtypes, strict=True)]
    _grid_loop(kernel)(grid[2], grid[1] * kernel.block[0], grid[0] * kernel.block[1], tuple(arrays))


@functools.cache
def _grid_loop(kernel):
    body, arrays = kernel.body, numba.types.Tuple([array_of(dtype, writable=True) for dtype in kernel.dtypes])

    @compiled(numba.int64, numba.int64, numba.int64, arrays)
    def grid_loop(samples, height, width, arrays):
        # Backwards, so that nothing can come to rely on the order of threads.
        for sample in range(samples - 1, -1, -1):
            for y in range(height - 1, -1, -1):
                for x in range(width - 1, -1, -1):
                    body(sample, y, x, *arrays)

    return grid_loop


def run_ir(kernel, grid, parameters):
    """The LLVM IR that numba-cuda gives to NVVM, compiled for the host and called once per thread."""
    entry, registers, _ = _host_build(kernel)
    assert len(parameters) == len(entry.argtypes), "the packer and the kernel disagree on the parameter list"
    assert all(type(value) is np.int64 for value in parameters)
    values = [int(value) for value in parameters]
    block = kernel.block[1], kernel.block[0], 1
    with _REGISTERS_IN_USE:
        registers[6:9] = block
        for registers[3:6] in itertools.product(*map(range, grid)):
            for registers[0:3] in itertools.product(*map(range, block)):
                entry(*values)


@functools.cache
def _host_build(kernel):
    with compiler.compiling(kernel, (8, 0)) as (_, function, signature):
        from numba.cuda.compiler import _compile_pyfunc_with_fixup

        library, _ = _compile_pyfunc_with_fixup(function, signature, device=False, abi="numba", cc=(8, 0))
        sources, name = list(library.llvm_strs), library._entry_name
    module = llvm.parse_assembly(_special_registers())
    for source in dict.fromkeys(sources):
        source = re.sub(r"^(target (triple|datalayout)|!nvvm).*$", "", source, flags=re.MULTILINE)
        source = re.sub(r"addrspace\(\d\)", "addrspace(0)", source.replace("llvm.nvvm.read.ptx.sreg.", "sreg."))
        source = re.sub(r'(?m)^.* asm sideeffect "prefetch.*$', "", source.replace("addrspacecast", "bitcast"))
        module.link_in(llvm.parse_assembly(re.sub(r"__nv_(\w+)", r"\1", source)))
    parameters = list(module.get_function(name).arguments)
    assert all(str(parameter.type) in ("i64", "ptr") or "*" in str(parameter.type) for parameter in parameters)
    host = llvm.Target.from_default_triple()
    machine = host.create_target_machine(cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten())
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(parameters))(engine.get_function_address(name))
    return entry, (ctypes.c_int32 * 9).from_address(engine.get_global_value_address("registers")), engine


def _special_registers():
    lines = ["@registers = global [9 x i32] zeroinitializer"]
    for n, (register, axis) in enumerate(itertools.product(("tid", "ctaid", "ntid"), "xyz")):
        load = f"%value = load i32, ptr getelementptr (i32, ptr @registers, i32 {n})"
        lines.append(f'define i32 @"sreg.{register}.{axis}"() {{\n{load}\nret i32 %value\n}}')
    return "\n".join(lines)
