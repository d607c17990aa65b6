"""Rewrites valid PTX that NVIDIA's assembler is known to get wrong."""

from __future__ import annotations

import re

_PACKED_INTEGER_OP = re.compile(r"\b(\w+\.[su]16)x2\s+(%\w+), (%\w+), (%\w+);")
_HALF_BY_HALF = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \3; mov.b32 {b0, b1}, \4; "
    r"\1 a0, a0, b0; \1 a1, a1, b1; mov.b32 \2, {a0, a1}; }"
)


def avoid_miscompiles(ptx: str) -> str:
    """LLVM packs narrow integer arithmetic, indices too, into pairs such as `add.s16x2`.

    Where only half of the result is used, ptxas 12.8 and 12.9 can lose a constant operand:
    https://github.com/triton-lang/triton/issues/11581
    """
    return _PACKED_INTEGER_OP.sub(_HALF_BY_HALF, ptx)
