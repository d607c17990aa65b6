"""Builds reductions."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from dnnc.ir.dtypes import S32, S64, DType
from dnnc.ir.expr import Shape, product
from dnnc.ir.graph import Const, Map, Node, Number, Pick, Reduce, Window
from dnnc.ir.maps import cast, exact, magnitude, to_float
from dnnc.ir.views import reshape

_MOST_ELEMENTS = 2**40


def identity(op: str, dtype: DType) -> Number:
    low, high = dtype.limits or (-math.inf, math.inf)
    return {"add": 0, "mul": 1, "max": low, "min": high}[op]


def state_dtypes(node: Reduce) -> tuple[DType, ...]:
    """`softmax` holds the maximum and the sum of `exp(x - maximum)`; `argmax` and `argmin` a value and its position.

    `moments` holds the mean, the sum of the squared deviations from it, and the count.
    """
    if node.monoid.startswith("arg"):
        count = product(node.extents)
        return node.dtype, S32 if isinstance(count, int) and count < 2**31 else S64
    return (node.dtype,) * {"softmax": 2, "moments": 3}.get(node.monoid, 1)


def empty_state(node: Reduce) -> tuple[Number, ...]:
    """The state over no elements. Softmax's maximum is never -inf, so that a row of -inf sums to 0."""
    if node.monoid == "softmax":
        return torch.finfo(node.dtype.storage).min, 0
    if node.monoid == "moments":
        return 0, 0, 0
    return tuple(map(identity, (node.monoid.removeprefix("arg"), "min"), state_dtypes(node)))


def reduce_state(monoid: str, x: Node, axes: Iterable[int], kind: type[Reduce] = Reduce) -> tuple[Node, ...]:
    """Every part of the monoid's state, with the reduced dims kept."""
    axes = tuple(sorted(axes))
    x = to_float(x) if monoid in ("softmax", "moments") else cast(x, x.dtype.arithmetic)
    shape = tuple(1 if dim in axes else extent for dim, extent in enumerate(x.shape))
    node = kind(x.dtype, shape, (x,), monoid, axes)
    return tuple(Pick(dtype, shape, (node,), which) for which, dtype in enumerate(state_dtypes(node)))


def reduce(monoid: str, x: Node, axes: Iterable[int], kind: type[Reduce] = Reduce) -> Node:
    """`add`, `mul`, `min` or `max`, with the reduced dims kept. Exact on integers."""
    axes = tuple(axes)
    count = product(x.shape[axis] for axis in axes)
    if count == 0 and not x.dtype.is_float:
        return Const(x.dtype, reduce_state(monoid, x, axes)[0].shape, (), identity(monoid, x.dtype))
    if x.dtype.is_float or monoid in ("min", "max"):
        return reduce_state(monoid, x, axes, kind)[0]
    count = count if isinstance(count, int) else _MOST_ELEMENTS
    reach = magnitude(x) * count if monoid == "add" else magnitude(x) ** min(count, 64)
    return exact(lambda dtype: reduce_state(monoid, cast(x, dtype), axes, kind)[0], reach, x.dtype.arithmetic)


def over_windows(monoid: str, neighbours: Node, dims: int) -> Node:
    """Reduces the last `dims` dims, which are offsets in a sliding window, and drops them."""
    rank = neighbours.rank - dims
    return reshape(reduce(monoid, neighbours, range(rank, neighbours.rank), Window), neighbours.shape[:rank])


def sum_to(x: Node, shape: Shape) -> Node:
    """The transpose of broadcasting a tensor of `shape` to `x`'s."""
    aligned = (1,) * (x.rank - len(shape)) + shape
    axes = [dim for dim, extent in enumerate(aligned) if extent != x.shape[dim]]
    return reshape(_sum_of_factors(x, axes) if axes else x, shape)


def _sum_of_factors(x: Node, axes: list[int]) -> Node:
    """Factors that are the same for all the terms come after the sum. Sums that differ only by them are then one."""
    if isinstance(x, Map) and x.op == "mul" and x.dtype.is_float:
        for terms, factor in (x.operands, x.operands[::-1]):
            sizes = (1,) * (x.rank - factor.rank) + factor.shape
            if terms.shape == x.shape and all(sizes[axis] == 1 for axis in axes):
                return _sum_of_factors(terms, axes) * factor
    return reduce("add", x, axes)
