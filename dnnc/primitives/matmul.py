"""Matrix products, of floats or of integers of up to 8 bits. A bias is a post-op: `|> add(%bias)`."""

from __future__ import annotations

from dnnc.errors import Error
from dnnc.ir.expr import product
from dnnc.ir.graph import Node
from dnnc.ir.products import FpMath, matrix_product, transposed
from dnnc.ir.views import reshape
from dnnc.primitives.registry import primitive


@primitive
def matmul(a: Node, b: Node, fpmath: FpMath = "f32") -> Node:
    """As in NumPy: leading dims broadcast, and a vector is a row on the left and a column on the right.

    `fpmath` allows f32 operands to be rounded to that type first.
    """
    left, right = reshape(a, (1, *a.shape)) if a.rank == 1 else a, reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    y = matrix_product(left, right, fpmath)
    return reshape(y, y.shape[:-2] + a.shape[-2:-1] + b.shape[1:][-1:])


@primitive
def inner_product(x: Node, w: Node, fpmath: FpMath = "f32") -> Node:
    """`x[N, C, ...]` with `w[O, C, ...]`, summed over all but the first dims: `[N, O]`."""
    if x.rank < 2 or x.shape[1:] != w.shape[1:]:
        raise Error(f"inner_product takes x[N, C, ...] and w[O, C, ...], not {list(x.shape)} and {list(w.shape)}")
    depth = product(x.shape[1:])
    return matrix_product(reshape(x, (x.shape[0], depth)), transposed(reshape(w, (w.shape[0], depth))), fpmath)
