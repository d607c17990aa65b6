"""Attention."""

from __future__ import annotations

import math

from dnnc.errors import Error
from dnnc.ir.dtypes import BOOL
from dnnc.ir.expr import Shape
from dnnc.ir.graph import Node
from dnnc.ir.maps import broadcast_shapes, cast, to_float
from dnnc.ir.products import FpMath, operand_dtype, stacked_product, transposed
from dnnc.ir.views import own_index, reshape, view
from dnnc.primitives.registry import primitive
from dnnc.primitives.softmax import softmax


@primitive
def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    scale: Node | None = None,
    causal: bool = False,
    inf_as_zero: bool = False,
    fpmath: FpMath = "f32",
) -> Node:
    """`softmax(scale * q @ k.T + mask) @ v`, of `[B, heads, S, D]`. `scale` is `D ** -0.5` unless it is given.

    `k` and `v` may have fewer heads, each of which then serves a run of `q`'s. With `causal`, query `i` sees the keys
    up to `i`. A query that sees none gives NaN, or zeros with `inf_as_zero`. Memory is linear in the lengths.
    """
    shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
    if {q.rank, k.rank, v.rank} != {4} or k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != k.shape[::3]:
        raise Error(f"attention takes q[B, heads, S, D], k[B, groups, T, D] and v[B, groups, T, E], not {shapes}")
    batch, heads, length, width = q.shape
    groups = k.shape[1]
    if heads != groups and (int(groups) == 0 or int(heads) % int(groups)):
        raise Error(f"the heads of k and v must divide those of q, unlike in {shapes}")
    run = 1 if heads == groups else int(heads) // int(groups)
    # The heads of a group are further rows, unless a tile's rows must be neighbours in time.
    stack, rows = ((batch, groups, run), length) if causal else ((batch, groups, 1), run * length)
    k, v = (reshape(x, (batch, groups, 1, *x.shape[2:])) for x in (k, v))
    products = stacked_product(reshape(q, (*stack, rows, width)), transposed(k), fpmath)
    shape = (batch, heads, length, k.shape[-2])
    scores = to_float(reshape(products, shape)) * (scale or max(int(width), 1) ** -0.5)
    if mask:
        _check_mask(mask, shape)
        scores = scores + mask
    if scores.shape != shape:
        raise Error(f"scale must broadcast to the scores' {list(shape)}")
    if causal:
        *_, query, key = own_index(shape)
        scores = view(scores, shape, lambda index: index, -math.inf, [query - key])
    weights = cast(softmax(scores, -1, inf_as_zero), operand_dtype(v.dtype, v.dtype, fpmath))
    y = stacked_product(reshape(weights, products.shape), v, fpmath)
    return reshape(y, (batch, heads, length, v.shape[-1]))


def _check_mask(mask: Node, shape: Shape) -> None:
    if mask.dtype is BOOL:
        raise Error("mask is added to the scores, so it cannot be bool; use select(0, -inf, mask)")
    if broadcast_shapes(mask.shape, shape) != shape:
        raise Error(f"mask must broadcast to the scores' {list(shape)}, unlike {list(mask.shape)}")
