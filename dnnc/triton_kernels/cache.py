"""Hints to the L2 cache."""

import triton
import triton.language as tl


@triton.jit
def fetch_into_l2(pointers, mask):
    """Nothing waits for it, and it takes no registers."""
    text: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    tl.inline_asm_elementwise(text, "=r,l,r", [pointers, tl.cast(mask, tl.int32)], tl.int32, is_pure=False, pack=1)
