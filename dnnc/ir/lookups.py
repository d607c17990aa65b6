"""Builds reads at positions that are data, and their transpose."""

from __future__ import annotations

import math

from dnnc.errors import Error
from dnnc.ir.dtypes import F64, S64
from dnnc.ir.expr import Shape, is_nonnegative, product
from dnnc.ir.graph import Const, Gather, Iota, Node, Scatter
from dnnc.ir.maps import apply, broadcast_shapes, cast, size_as_node, to_float, where
from dnnc.ir.reductions import reduce, sum_to
from dnnc.ir.views import own_index, positions, replaced, reshape

_MOST_COMPARED = 8


def gather(x: Node, index: Node, axis: int) -> Node:
    if index.dtype.is_float or index.rank != x.rank:
        raise Error(f"the index must be integers with {x.rank} dims, not {index.dtype}{list(index.shape)}")
    shape = broadcast_shapes(replaced(x.shape, axis, 1), index.shape)
    if x.is_empty:
        return Const(x.dtype, shape, (), 0)
    return Gather(x.dtype, shape, (x, index), axis)


def scatter_add(values: Node, index: Node, axis: int, shape: Shape) -> Node:
    """The transpose of a gather from a tensor of `shape`. The same inputs always give the same bits."""
    count, rows = values.shape[axis], shape[axis]
    if not any(isinstance(n, int) and n <= _MOST_COMPARED for n in (count, rows)):
        picks_rows = product(index.shape) == count and product(shape) != rows
        add = _into_used_rows if picks_rows and not is_nonnegative(count - rows) else _in_fixed_point
        return add(to_float(values), index, axis, shape)
    values, index = (reshape(x, replaced(x.shape, axis, 1, count)) for x in (values, index))
    places = positions(replaced((1,) * len(shape), axis, shape[axis], 1), axis, S64)
    hits = where(apply("eq", places, index), values, 0)
    summed = hits if count == 1 else reduce("add", hits, [axis + 1])
    return sum_to(reshape(summed, replaced(summed.shape, axis + 1)), shape)


def _into_used_rows(values: Node, index: Node, axis: int, shape: Shape) -> Node:
    """A step uses few of an embedding's rows. Each is summed at the place of its last use."""
    counted = Iota(S64, index.shape, (), own_index(index.shape)[axis] + 1)
    last = Scatter(S64, replaced(index.shape, axis, shape[axis]), (counted, index), axis, "max")
    places = gather(last, index, axis) - 1
    sums = _in_fixed_point(values, places, axis, replaced(shape, axis, values.shape[axis]))
    return gather(sums, last - 1, axis)


def _in_fixed_point(values: Node, index: Node, axis: int, shape: Shape) -> Node:
    """Sums of integers do not depend on their order. Each place's unit is a share of its largest term.

    Where that is infinite, the two halves of the sum count the infinite terms of each sign instead.
    """
    largest = Scatter(values.dtype, shape, (apply("abs", values), index), axis, "max")
    terms = product(n for dim, n in enumerate(values.shape) if dim == axis or n != shape[dim])
    steps, scale = 2.0**62 / cast(size_as_node(terms), F64), gather(largest, index, axis)
    infinities = where(values >= math.inf, 1, where(values <= -math.inf, 2**32, 0))
    shares = where(scale < math.inf, cast(cast(values, F64) / scale * steps, S64), infinities)
    total = Scatter(S64, shape, (shares, index), axis, "add")
    rising, falling = where(apply("and", total, 2**32 - 1) > 0, largest, 0), where(total >= 2**32, largest, 0)
    infinite = where(largest <= math.inf, rising - falling, largest)
    return where(largest < math.inf, cast(cast(total, F64) / steps * largest, values.dtype), infinite)
