"""Random numbers, from Philox. The same seed and `stream` give the same draw; in a cell, each step has its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dnnc.errors import Error
from dnnc.ir.dtypes import F32, S64
from dnnc.ir.expr import Size, flatten, product
from dnnc.ir.graph import Iota, Map, Node
from dnnc.ir.maps import as_node, broadcast_shapes, cast, is_draw, where
from dnnc.ir.views import checked_shape, own_index, reshape
from dnnc.primitives.registry import primitive, primitive_of_type


@primitive_of_type(lambda *_: F32)
def random(seed: Node, shape: Sequence[Size] = (), like: Node | None = None, stream: int = 0) -> Node:
    """Uniform in [0, 1), in steps of `2 ** -24`. `shape` broadcasts with that of `like`, whose values are not read."""
    if seed.dtype.is_float or product(seed.shape) != 1:
        raise Error(f"a seed is one integer, not {seed.dtype}{list(seed.shape)}")
    if not 0 <= stream < 2**31:
        raise Error(f"stream must be from 0 up and below 2^31, not {stream}")
    dims = broadcast_shapes(checked_shape(shape), like.shape if like else ())
    position = Iota(S64, dims, (), flatten(own_index(dims), dims))
    return Map(F32, dims, (cast(reshape(seed, ()), S64), position, as_node(0), as_node(stream)), "uniform")


@primitive
def dropout(x: Node, seed: Node, p: float, stream: int = 0) -> Node:
    """0 where `random` is below `p`, else `x / (1 - p)`."""
    if not 0 <= p <= 1:
        raise Error(f"p must be from 0 to 1, not {p}")
    return where(random(seed, x.shape, stream=stream) < p, 0, x * (1 / (1 - p) if p < 1 else 0))


def at_step(node: Node, step: Node) -> Node:
    """If the node is a draw, the one for this step of a scan."""
    if not is_draw(node):
        return node
    seed, position, _, stream = node.operands
    return replace(node, operands=(seed, position, step, stream))
