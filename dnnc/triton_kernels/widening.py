"""Conversions for kernels that are bound by their instructions."""

import triton
import triton.language as tl


@triton.jit
def widen_bf16(x):
    """As a shift, which takes one instruction for either half of a word. A cast takes two for the upper one."""
    return tl.cast(tl.cast(tl.cast(x, tl.uint16, bitcast=True), tl.uint32) << 16, tl.float32, bitcast=True)


@triton.jit
def round_as_bf16(x):
    """It stays an f32. Two casts would take the unit that exponentials need."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
