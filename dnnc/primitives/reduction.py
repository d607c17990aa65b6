"""Reductions over any axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from dnnc.errors import Error
from dnnc.ir import reductions
from dnnc.ir.dtypes import S64
from dnnc.ir.expr import product
from dnnc.ir.graph import Custom, Node
from dnnc.ir.maps import apply, size_as_node, to_float, where
from dnnc.ir.views import normalize_axis, reshape
from dnnc.primitives.eltwise import SHORTCUT_EXPONENTS, power
from dnnc.primitives.registry import primitive_of_type

Kind = Literal[
    "sum", "mean", "mul", "min", "max", "logsumexp", "argmax", "argmin",
    "norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum",
]  # fmt: skip


@primitive_of_type(lambda arguments, _: S64 if arguments["kind"].startswith("arg") else None)
def reduce(x: Node, kind: Kind, axes: Sequence[int], p: float = 2, eps: float = 0, keep_dims: bool = True) -> Node:
    """Combines the elements along `axes`.

    The norms start from the sum of `|x| ** p`. `_max` raises it to at least `eps` and `_sum` adds `eps`; then all but
    the `power_p` kinds take the `p`-th root. `argmax` and `argmin` count row-major over `axes`, and the first wins.
    """
    dims = [normalize_axis(axis, x.rank) for axis in axes]
    if len(set(dims)) < len(dims):
        raise Error(f"axes {list(axes)} name a dim twice")
    count = product(x.shape[dim] for dim in dims)
    if kind.startswith("norm"):
        result = _norm(x, kind, dims, p, eps)
    elif kind.startswith("arg"):
        if count == 0:
            raise Error(f"{kind} has no answer over an empty dim")
        result = reductions.reduce_state(kind, x, dims)[1]
    elif kind == "logsumexp":
        result = _logsumexp(to_float(x), dims)
    elif kind == "mean":
        result = reductions.reduce("add", x, dims) / size_as_node(count)
    else:
        result = reductions.reduce("add" if kind == "sum" else kind, x, dims)
    return result if keep_dims else reshape(result, tuple(n for dim, n in enumerate(x.shape) if dim not in dims))


def _norm(x: Node, kind: Kind, dims: Sequence[int], p: float, eps: float) -> Node:
    takes_root = "power_p" not in kind
    if not p > 0 or (p == math.inf and not takes_root):
        raise Error(f"p must be positive{'' if takes_root else ' and finite'}, not {p}")
    size = apply("abs", to_float(x))
    if p == math.inf:
        total = apply("max", reductions.reduce("max", size, dims), 0)
    else:
        # A term that the fast power flushes to 0 is below f32's normal range.
        is_general = p > 1 and p not in SHORTCUT_EXPONENTS
        total = reductions.reduce("add", apply("fast_pow", size, p) if is_general else power(size, p), dims)
    if eps:
        total = apply("max", total, eps) if kind.endswith("max") else total + eps
    if not takes_root or p in (1, math.inf):
        return total
    root = power(total, 1 / p)
    # The root's slope is infinite at 0, where PyTorch takes the subgradient 0.
    return Custom(
        root.dtype, root.shape, (root, total), lambda dy, y, total: where(total <= 0, 0, dy * y / (total * p))
    )


def _logsumexp(x: Node, dims: Sequence[int]) -> Node:
    top, total = reductions.reduce_state("softmax", x, dims)
    y = where(top >= math.inf, top, top + apply("log", total))
    return Custom(
        y.dtype, y.shape, (y, x, top, total), lambda dy, _, x, top, total: dy / total * apply("fast_exp", x - top)
    )
