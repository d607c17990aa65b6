"""Builds views: nodes that only move elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from dnnc.errors import Error
from dnnc.ir.dtypes import S32, S64, DType
from dnnc.ir.expr import (
    Shape,
    Size,
    flatten,
    is_nonnegative,
    of,
    open_conditions,
    product,
    range_conditions,
    total,
    unflatten,
)
from dnnc.ir.graph import Const, Iota, Node, Number, View, axes_of
from dnnc.ir.maps import cast, size_as_node, unify, where


def own_index(shape: Shape) -> Shape:
    return tuple(map(of, axes_of(shape)))


def view(
    x: Node, shape: Shape, index: Callable[[Shape], Iterable[Size]], fill: Number = 0, guards: Iterable[Size] = ()
) -> Node:
    """`x` read at `index(i)` for every `i` in `shape`; `fill` outside of `x`, and where a guard is negative."""
    if 0 in shape:
        return Const(x.dtype, shape, (), 0)
    source = (-1,) * x.rank if x.is_empty else tuple(index(own_index(shape)))
    conditions = range_conditions(source, x.shape) + open_conditions(guards)
    source = tuple(0 if extent == 1 else i for i, extent in zip(source, x.shape, strict=True))
    if not conditions:
        return x if (shape, source) == (x.shape, own_index(x.shape)) else View(x.dtype, shape, (x,), source)
    dtype = x.dtype if fill == 0 else unify((x, fill), only_picks=True)[0]
    fill = float(fill) if dtype.is_float else int(fill)
    if -1 in conditions:
        return Const(dtype, shape, (), fill)
    return View(dtype, shape, (cast(x, dtype),), source, conditions, fill)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for a tensor of {rank} dims")
    return axis % rank


def checked_shape(shape: Sequence[Size]) -> Shape:
    if not all(map(is_nonnegative, shape)):
        raise Error(f"a shape has dims from 0 up, not {list(shape)}")
    return tuple(shape)


def replaced(shape: Shape, axis: int, *extents: Size) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def reshape_index(index: Shape, shape: Shape, source: Shape) -> Shape:
    """Where a reshape to `shape` reads a tensor of shape `source`. Dims that it leaves alone stay undivided."""
    result: list[Size] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        count = product(shape[start:stop])
        for end in range(len(result), len(source) + 1):
            if product(source[len(result) : end]) == count:
                result += unflatten(flatten(index[start:stop], shape[start:stop]), source[len(result) : end])
                start = stop
                break
    return (*result, *[0] * (len(source) - len(result)))


def reshape(x: Node, shape: Shape) -> Node:
    if x.is_empty:
        return Const(x.dtype, shape, (), 0)
    return x if shape == x.shape else View(x.dtype, shape, (x,), reshape_index(own_index(shape), shape, x.shape))


def is_reshape(node: View) -> bool:
    source = node.operands[0].shape
    has_all = product(source) == product(node.shape) and not node.guards
    return has_all and node.index == reshape_index(own_index(node.shape), node.shape, source)


def permute(x: Node, order: Sequence[int]) -> Node:
    return view(x, tuple(x.shape[dim] for dim in order), lambda i: (i[order.index(dim)] for dim in range(x.rank)))


def expand(x: Node, shape: Shape) -> Node:
    """Broadcasts `x` to `shape`."""
    extra = len(shape) - x.rank
    return view(x, shape, lambda i: (0 if n == 1 else i[extra + dim] for dim, n in enumerate(x.shape)))


def strided(x: Node, axis: int, start: Size, count: Size, step: int = 1) -> Node:
    return view(x, replaced(x.shape, axis, count), lambda i: replaced(i, axis, start + i[axis] * step))


def padded(x: Node, before: Sequence[Size], shape: Shape, fill: Number = 0) -> Node:
    return view(x, shape, lambda index: (i - n for i, n in zip(index, before, strict=True)), fill)


def positions(shape: Shape, axis: int, dtype: DType = S32) -> Node:
    """0, 1, 2, ... along `axis`."""
    return Iota(dtype, shape, (), own_index(shape)[axis])


def concat(parts: Sequence[Node], axis: int) -> Node:
    """Of tensors that have one dtype, and one shape but along `axis`."""
    result, *others = parts
    shape, start = replaced(result.shape, axis, total(part.shape[axis] for part in parts)), result.shape[axis]
    position = positions(shape, axis, S64)
    result = padded(result, [0] * result.rank, shape)
    for part in others:
        placed = padded(part, replaced((0,) * part.rank, axis, start), shape)
        result, start = where(position < size_as_node(start), result, placed), start + part.shape[axis]
    return cast(result, parts[0].dtype)


def windows(x: Node, axes: Sequence[int], before: int, after: int) -> Node:
    """The zero-padded neighbourhood of each element, in one new last dim for each of `axes`."""

    def index(i: Shape) -> Iterable[Size]:
        offsets = dict(zip(axes, i[x.rank :], strict=True))
        return (i[dim] + offsets[dim] - before if dim in offsets else i[dim] for dim in range(x.rank))

    return view(x, x.shape + (before + after + 1,) * len(axes), index)
