"""Ops that join several tensors, or pick from one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from dnnc.errors import Error
from dnnc.ir import lookups, views
from dnnc.ir.graph import Node
from dnnc.ir.maps import cast, unify, with_sources
from dnnc.primitives.registry import primitive


@primitive
def concat(*parts: Node, axis: int) -> Node:
    """One after another along `axis`. Their other dims are equal."""
    axis = views.normalize_axis(axis, parts[0].rank)
    if len({(x.rank, views.replaced(x.shape, axis)) for x in parts}) > 1:
        raise Error(f"shapes {' and '.join(str(list(x.shape)) for x in parts)} differ in a dim other than {axis}")
    dtype = parts[0].dtype if len({x.dtype for x in parts}) == 1 else unify(parts, only_picks=True)[0]
    parts = tuple(cast(x, dtype) for x in parts)
    return with_sources(views.concat(parts, axis), *parts)


@primitive
def sum_(*parts: Node, scales: Sequence[float] | None = None) -> Node:
    """The sum of the tensors, each times its scale. They broadcast."""
    if scales is not None and len(scales) != len(parts):
        raise Error(f"{len(parts)} tensors need as many scales, not {len(scales)}")
    return functools.reduce(operator.add, parts if scales is None else map(operator.mul, parts, scales))


@primitive
def shuffle(x: Node, axis: int, group_size: int) -> Node:
    """Takes `axis` as `[n / group_size, group_size]`, and transposes that."""
    axis = views.normalize_axis(axis, x.rank)
    extent = int(x.shape[axis])
    if group_size < 1 or extent % group_size:
        raise Error(f"group_size must divide the axis's {extent} elements, unlike {group_size}")
    split = views.reshape(x, views.replaced(x.shape, axis, extent // group_size, group_size))
    return views.reshape(views.permute(split, [*range(axis), axis + 1, axis, *range(axis + 2, split.rank)]), x.shape)


@primitive
def gather(x: Node, index: Node, axis: int) -> Node:
    """PyTorch's `take_along_dim`: the other dims broadcast. An index out of range gives 0, and reads nothing."""
    return with_sources(lookups.gather(x, index, views.normalize_axis(axis, x.rank)), x)
