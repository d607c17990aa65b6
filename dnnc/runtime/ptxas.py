"""Rewrites valid PTX that NVIDIA's assembler is known to get wrong."""

from __future__ import annotations

import re

_PACKED_INTEGER_OP = re.compile(r"\b(\w+\.[su]16)x2\s+(%\w+), (%\w+), (%\w+);")
_HALF_BY_HALF = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \3; mov.b32 {b0, b1}, \4; "
    r"\1 a0, a0, b0; \1 a1, a1, b1; mov.b32 \2, {a0, a1}; }"
)
_ADDRESS = re.compile(r"(?:bfe\.u32|and\.b32)\s+(%\w+), %\w+, (?:4, 14|16383);")
_WIDENING = re.compile(r"cvt\.u64\.u32\s+(%\w+), (%\w+);")
_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+(%\w+), (%\w+), (-?\d{12,});")
_FLOAT_RESULT = re.compile(r"\.f(?:32|64)\s+(%rd?\d+),")
_STORE = re.compile(r"((?:@!?%\w+\s+)?\bst\.[\w.:]*\.[bus](8|16|32)\s+\[[^]]*\],)([^;]*);")


def avoid_miscompiles(ptx: str) -> str:
    return _narrow_stores_of_integers(_descriptors_by_words(_pairs_by_halves(ptx)))


def _narrow_stores_of_integers(ptx: str) -> str:
    """A store may take the low bits of a wider register, as it does after `round_to_byte`.

    Where float arithmetic wrote that register, ptxas 12.8 and 12.9 convert its value instead.
    """
    floats = set(_FLOAT_RESULT.findall(ptx))

    def of_integers(found: re.Match[str]) -> str:
        store, bits, operands = found.groups()
        wider, width = (r"%rd\d+", 32) if bits == "32" else (r"%rd?\d+", 16)
        if floats.isdisjoint(registers := dict.fromkeys(re.findall(wider, operands))):
            return found[0]
        cuts = (f".reg .b{width} {x}_low; cvt.u{width}.u{64 if 'd' in x else 32} {x}_low, {x};" for x in registers)
        return f"{{ {' '.join(cuts)} {store}{re.sub(wider, lambda x: f'{x[0]}_low', operands)}; }}"

    return _STORE.sub(of_integers, ptx)


def _descriptors_by_words(ptx: str) -> str:
    """wgmma's descriptors are a 14-bit address plus a constant, whose upper word has the swizzle.

    Where those words differ within a kernel, ptxas 12.8 can add the constant to a register that it never set.
    """
    short = set(_ADDRESS.findall(ptx))
    addresses = {wide: narrow for wide, narrow in _WIDENING.findall(ptx) if narrow in short}
    swizzles = {int(constant) >> 32 for _, base, constant in _DESCRIPTOR.findall(ptx) if base in addresses}

    def by_words(found: re.Match[str]) -> str:
        result, base, constant = found.groups()
        if base not in addresses:
            return found[0]
        high, low = divmod(int(constant) % 2**64, 2**32)
        return f"{{ .reg .b32 low; add.u32 low, {addresses[base]}, {low}; mov.b64 {result}, {{low, {high}}}; }}"

    return _DESCRIPTOR.sub(by_words, ptx) if len(swizzles) > 1 else ptx


def _pairs_by_halves(ptx: str) -> str:
    """LLVM packs narrow integer arithmetic, indices too, into pairs such as `add.s16x2`.

    Where only half of the result is used, ptxas 12.8 and 12.9 can lose a constant operand:
    https://github.com/triton-lang/triton/issues/11581
    """
    return _PACKED_INTEGER_OP.sub(_HALF_BY_HALF, ptx)
