"""Finds the stored integers behind a product's factor that `dequantize` made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dnnc.ir.dtypes import F32, S8, U8
from dnnc.ir.expr import Shape, indices
from dnnc.ir.graph import Const, Map, Node, View, operand_index
from dnnc.ir.maps import as_node, cast, is_widening
from dnnc.ir.views import own_index, replaced, view


@dataclass(frozen=True)
class Quantized:
    """`(codes - present * zero_point) * scale`, where the last two have size 1 along the depth."""

    codes: Node
    present: Node
    """1, but for padding. There the codes are 0 too."""
    zero_point: Node | None
    scale: Node

    @staticmethod
    def behind(factor: Node, depth: int) -> Quantized | None:
        """`depth` is the dim that the product sums over."""
        node, index, views = factor, own_index(factor.shape), list[View]()
        while (isinstance(node, View) and node.fill == 0) or _is_rounding(node):
            views += [node] if isinstance(node, View) else []
            node, index = node.operands[0], operand_index(node, node.operands[0], index)
        if not (parts := _parts(node)) or factor.is_empty:
            return None
        codes, *parameters = parts
        shape, along = replaced(factor.shape, depth % factor.rank, 1), indices(own_index(factor.shape)[depth])
        places = [x and _source(x, operand_index(node, x, index)) for x in parameters]
        if any(place and indices(*place[1]) & along for place in places):
            return None
        zero_point, scale = (place and _read(*place, shape) for place in places)
        assert scale is not None
        if codes.dtype is U8:
            codes, zero_point = cast(codes - 128, S8), zero_point - 128 if zero_point else as_node(-128)
        return Quantized(_through(views, codes), _through(views, Const(S8, node.shape, (), 1)), zero_point, scale)


def _is_rounding(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "cast" and 16 <= node.dtype.bits <= 32 and node.dtype.is_float


def _parts(node: Node) -> tuple[Node, Node | None, Node] | None:
    """The codes, the zero point and the scale."""
    match node:
        case Map(op="mul", operands=(Map(op="cast", operands=(centred,)), scale)) if node.dtype is F32:
            codes, zero_point = centred, None
        case _:
            return None
    match centred:
        case Map(op="sub", operands=(Map(op="cast", operands=(narrow,)), subtracted)) if not centred.dtype.is_float:
            codes, zero_point = narrow, subtracted
    is_stored = not codes.dtype.is_float and 4 <= codes.dtype.bits <= 8 and codes.shape == node.shape
    return (codes, zero_point, scale) if is_stored else None


def _source(node: Node, index: Shape) -> tuple[Node, Shape]:
    """Looks through the views that repeat a group's parameter, and through widenings."""
    while (isinstance(node, View) and not node.guards) or is_widening(node):
        node, index = node.operands[0], operand_index(node, node.operands[0], index)
    return node, index


def _read(node: Node, index: Shape, shape: Shape) -> Node:
    return view(node, shape, lambda _: index) if node.rank else node


def _through(views: Sequence[View], x: Node) -> Node:
    for outer in reversed(views):
        x = replace(outer, dtype=x.dtype, operands=(x,), fill=0, name="")
    return x
