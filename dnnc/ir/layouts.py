"""oneDNN's format tags, parsed by rule."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from string import ascii_lowercase

from dnnc.errors import Error, unknown
from dnnc.ir import limits
from dnnc.ir.expr import Shape, ceildiv

_TAG = re.compile(r"([a-zA-Z]+)((?:[1-9][0-9]{0,5}[a-z])*)")
_LOGICAL_ORDERS = ("ncdhw", "tnc", "goidhw", "ldigo")
_COMMON_TAGS = (
    *("ab", "ba", "abc", "abcd", "acdb", "nc", "ncw", "nwc", "nchw", "nhwc", "chwn", "ncdhw", "ndhwc", "tnc", "ntc"),
    *("oihw", "hwio", "goihw", "ldigo", "ldgoi", "nChw8c", "nChw16c", "OIhw16i16o"),
)


@dataclass(frozen=True)
class Layout:
    tag: str
    order: tuple[int, ...]
    """The logical dims, from the outermost in memory to the innermost."""
    blocks: tuple[tuple[int, int], ...] = ()
    """The inner blocks as (dim, size), likewise."""

    def block_size(self, dim: int) -> int:
        return math.prod(size for blocked, size in self.blocks if blocked == dim)

    def physical_shape(self, shape: Shape) -> Shape:
        """The shape of the contiguous tensor that holds a blocked value."""
        outer = (ceildiv(shape[dim], self.block_size(dim)) for dim in self.order)
        return (*outer, *(size for _, size in self.blocks))


def parse_layout(tag: str) -> Layout:
    parts = _TAG.fullmatch(tag)
    letters = parts[1].lower() if parts else ""
    alphabets = (ascii_lowercase[: len(letters)], *_LOGICAL_ORDERS)
    alphabet = next((a for a in alphabets if len(set(letters) & set(a)) == len(letters)), None)
    if parts is None or alphabet is None:
        raise unknown("layout", tag, _COMMON_TAGS)
    logical = sorted(letters, key=alphabet.index)
    blocks = re.findall(r"([0-9]+)([a-z])", parts[2])
    limits.BLOCKS.check(len(blocks))
    if {letter.lower() for letter in parts[1] if letter.isupper()} != {letter for _, letter in blocks}:
        raise Error(f"in layout {tag!r}, the capitals must be exactly the dims that have a block, as in 'nChw16c'")
    return Layout(
        tag, tuple(map(logical.index, letters)), tuple((logical.index(letter), int(size)) for size, letter in blocks)
    )
