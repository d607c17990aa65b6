"""Pooling, with a convolution's geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from dnnc.ir.dtypes import F32, S32, U8
from dnnc.ir.expr import Shape, ceildiv, flatten
from dnnc.ir.graph import Const, Custom, Iota, Node, Reduce, Window
from dnnc.ir.maps import apply, as_node, cast, where, with_sources
from dnnc.ir.reductions import identity, over_windows, reduce, reduce_state
from dnnc.ir.views import own_index, replaced, reshape, view
from dnnc.primitives.eltwise import save
from dnnc.primitives.geometry import Slide, neighbourhoods, slides_of, spatial
from dnnc.primitives.registry import primitive


@primitive
def pool(
    x: Node,
    kind: Literal["max", "avg_include_padding", "avg_exclude_padding"],
    kernel: Sequence[int],
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    padding_after: Sequence[int] | None = None,
    dilation: Sequence[int] = (1,),
) -> Node:
    """The greatest or the mean of each window of `x[N, C, ...]`. The first of equal maxima gets the gradient."""
    slides = slides_of(x, kernel, stride, padding, padding_after, dilation)
    places = tuple(map(Slide.places, slides, spatial(x)))
    shape, taps = (*x.shape[:2], *places), range(x.rank, x.rank + len(slides))
    # A window that does not move is a row like any other.
    over = Reduce if set(places) == {1} else Window
    if kind == "max":
        neighbours = neighbourhoods(x, slides, places, identity("max", x.dtype))
        return with_sources(reshape(_greatest(neighbours, slides, over), shape), x)
    total = with_sources(reshape(reduce("add", neighbourhoods(x, slides, places), taps, over), shape), x)
    if kind == "avg_include_padding":
        return total / math.prod(slide.kernel for slide in slides)
    return total / _inside(slides, spatial(x), places)


def _greatest(neighbours: Node, slides: Sequence[Slide], over: type[Reduce]) -> Node:
    taps = range(2 + len(slides), neighbours.rank)
    y, window = reduce("max", neighbours, taps, over), neighbours.shape[taps.start :]
    if not y.dtype.is_float:
        return y
    place = reduce_state("argmax", neighbours, taps, over)[1]
    if any(slide.before > 0 for slide in slides):  # padding ties with -inf
        place = apply("max", place, _first_inside(slides, y.shape[2:]))
    winner = save(cast(place, U8 if math.prod(map(int, window)) <= 256 else S32))
    tap = Iota(S32, window, (), flatten(own_index(window), window))
    return Custom(
        y.dtype, y.shape, (y, neighbours, winner), lambda dy, _, __, winner: where(apply("eq", winner, tap), dy, 0)
    )


def _first_inside(slides: Sequence[Slide], shape: Shape) -> Node:
    """The first tap of each window that lies past the leading padding."""
    first = as_node(0)
    for slide, place in zip(slides, own_index(shape), strict=False):
        outside = -slide.position(place, 0)
        skipped = view(Iota(S32, shape, (), ceildiv(outside, slide.dilation)), shape, lambda i: i, guards=[outside - 1])
        first = first * slide.kernel + replace(skipped, reach=abs(slide.before))
    return first


def _inside(slides: Sequence[Slide], extents: Shape, places: Shape) -> Node:
    """How many of each window's taps are no padding."""
    count: Node = Const(F32, (), (), 1.0)
    for dim, (slide, extent) in enumerate(zip(slides, extents, strict=True)):
        ones = neighbourhoods(Const(F32, (1, 1, extent), (), 1.0), [slide], places[dim : dim + 1])
        count = count * reshape(over_windows("add", ones, 1), replaced((1,) * len(places), dim, places[dim]))
    return count
