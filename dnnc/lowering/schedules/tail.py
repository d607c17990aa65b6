"""The last block of a flat stretch of memory."""

from __future__ import annotations

from collections.abc import Callable

from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.lowering.builder import Builder
from dnnc.lowering.target import VECTOR_BYTES

_WORTH_A_BRANCH = 1 << 20


def with_tail(builder: Builder, size: Size, tile: int, compute: Callable[[Size, bool], None]) -> None:
    """Calls `compute` with the block's number, and whether its tile is known to be whole.

    A mask that may end inside a vector costs every block its wide accesses, so then only the last block gets it.
    """
    blocks = expr.ceildiv(size, tile)
    block = builder.block_id(blocks)
    if expr.content(size) % VECTOR_BYTES == 0 or builder.buckets.most(size) < _WORTH_A_BRANCH:
        compute(block, False)
    else:
        builder.branch(size - (block + 1) * tile, lambda is_whole: compute(builder.local(block, blocks), is_whole))
