"""Copies between dtypes, layouts and engines. The result type of the statement says where to."""

from __future__ import annotations

from dnnc.errors import Error
from dnnc.ir.dtypes import F32
from dnnc.ir.graph import Node
from dnnc.ir.views import expand, replaced, reshape
from dnnc.primitives.registry import primitive, primitive_of_type


@primitive
def reorder(x: Node) -> Node:
    """A copy into the result's dtype, layout and engine."""
    return x


@primitive
def quantize(x: Node, scale: Node, zero_point: Node | None = None) -> Node:
    """`x / scale + zero_point`. The two broadcast, and a dim that divides `x`'s makes groups."""
    scaled = x / _per_element(scale, x, "scale")
    return scaled if zero_point is None else scaled + _per_element(zero_point, x, "zero point")


@primitive_of_type(lambda *_: F32)
def dequantize(x: Node, scale: Node, zero_point: Node | None = None) -> Node:
    """`(x - zero_point) * scale`. The two broadcast, and a dim that divides `x`'s makes groups."""
    centred = x if zero_point is None else x - _per_element(zero_point, x, "zero point")
    return centred * _per_element(scale, x, "scale")


def _per_element(parameter: Node, x: Node, what: str) -> Node:
    """Repeats each group's parameter over the group."""
    given = list(parameter.shape)
    for axis in range(max(0, parameter.rank - x.rank), parameter.rank):
        groups, extent = parameter.shape[axis], x.shape[axis - parameter.rank]
        if groups not in (1, extent) and extent != 1:
            if int(groups) == 0 or int(extent) % int(groups):
                raise Error(f"the {what}'s shape {given} neither broadcasts to {list(x.shape)} nor divides it")
            single = reshape(parameter, replaced(parameter.shape, axis, groups, 1))
            repeated = expand(single, replaced(parameter.shape, axis, groups, extent // groups))
            parameter = reshape(repeated, replaced(parameter.shape, axis, extent))
    return parameter
