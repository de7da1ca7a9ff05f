"""float16 on x86 processors without F16C, for which LLVM calls two functions that Numba does not provide."""

import functools
from typing import Any

import llvmlite.binding as llvm

# 0x3800_0000 is the difference between the two types' exponent biases, and 0x3880_0000 the smallest normal float16.
_CONVERSIONS = """
define float @widen(half %value) {
  %short = bitcast half %value to i16
  %bits = zext i16 %short to i32
  %size = and i32 %bits, u0x7FFF
  %moved = shl i32 %size, 13
  %normal = add i32 %moved, u0x38000000
  %special = or i32 %moved, u0x7F800000
  %units = sitofp i32 %size to float
  %scaled = fmul float %units, 0x3E70000000000000  ; 2**-24
  %tiny = bitcast float %scaled to i32
  %is_tiny = icmp ult i32 %size, u0x400
  %is_special = icmp uge i32 %size, u0x7C00
  %finite = select i1 %is_tiny, i32 %tiny, i32 %normal
  %unsigned = select i1 %is_special, i32 %special, i32 %finite
  %sign = xor i32 %bits, %size
  %moved_sign = shl i32 %sign, 16
  %signed = or i32 %unsigned, %moved_sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define half @narrow(float %value) {
  %bits = bitcast float %value to i32
  %size = and i32 %bits, u0x7FFFFFFF
  %magnitude = bitcast i32 %size to float
  %sum = fadd float %magnitude, 0.5  ; floats from 0.5 on are 2**-24 apart, as the tiny float16 are
  %sum_bits = bitcast float %sum to i32
  %tiny = sub i32 %sum_bits, u0x3F000000
  %kept = lshr i32 %size, 13
  %odd = and i32 %kept, 1
  %tie_to_even = add i32 %size, %odd
  %rounded = sub i32 %tie_to_even, u0x37FFF001  ; the biases, less almost half a unit
  %normal = lshr i32 %rounded, 13
  %is_tiny = icmp ult i32 %size, u0x38800000
  %is_huge = icmp uge i32 %size, u0x47800000
  %is_nan = icmp ugt i32 %size, u0x7F800000
  %finite = select i1 %is_tiny, i32 %tiny, i32 %normal
  %special = select i1 %is_nan, i32 u0x7E00, i32 u0x7C00
  %unsigned = select i1 %is_huge, i32 %special, i32 %finite
  %sign = xor i32 %bits, %size
  %moved_sign = lshr i32 %sign, 16
  %signed = or i32 %unsigned, %moved_sign
  %short = trunc i32 %signed to i16
  %result = bitcast i16 %short to half
  ret half %result
}
"""


@functools.cache
def provide_conversions() -> Any:
    """Returns the engine that holds their code, which the cache keeps alive."""
    if not (triple := llvm.get_process_triple()).startswith("x86"):
        return None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(triple).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_CONVERSIONS), machine)
    engine.finalize_object()
    for symbol, name in (("__extendhfsf2", "widen"), ("__truncsfhf2", "narrow")):
        llvm.add_symbol(symbol, engine.get_function_address(name))
    return engine
