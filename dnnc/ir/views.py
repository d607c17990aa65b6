"""Builds views: nodes that only move elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from dnnc.errors import Error
from dnnc.ir.expr import Shape, Size, flatten, of, open_conditions, product, range_conditions, unflatten
from dnnc.ir.graph import Const, Node, Number, View, axes_of
from dnnc.ir.maps import as_node, cast, common_dtype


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
    wide = common_dtype(x, as_node(fill))
    fill = float(fill) if wide.is_float else fill
    if -1 in conditions:
        filled: Node = Const(wide, shape, (), fill)
    else:
        filled = View(wide, shape, (cast(x, wide),), source, conditions, fill)
    return cast(filled, x.dtype) if fill == 0 else filled


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for a tensor of {rank} dims")
    return axis % rank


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


def windows(x: Node, axes: Sequence[int], before: int, after: int) -> Node:
    """The zero-padded neighbourhood of each element, in one new last dim for each of `axes`."""

    def index(i: Shape) -> Iterable[Size]:
        offsets = dict(zip(axes, i[x.rank :], strict=True))
        return (i[dim] + offsets[dim] - before if dim in offsets else i[dim] for dim in range(x.rank))

    return view(x, x.shape + (before + after + 1,) * len(axes), index)
