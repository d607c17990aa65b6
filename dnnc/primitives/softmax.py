"""Softmax and its logarithm."""

from __future__ import annotations

from dnnc.ir.graph import Custom, Node
from dnnc.ir.maps import apply, broadcast_shapes, to_float, where
from dnnc.ir.reductions import reduce, reduce_state
from dnnc.ir.views import expand, normalize_axis
from dnnc.primitives.registry import primitive


@primitive
def softmax(x: Node, axis: int, inf_as_zero: bool = False) -> Node:
    """`exp(x)` over its sum along `axis`. A row of `-inf` gives NaN, or zeros with `inf_as_zero`."""
    x = to_float(x)
    top, total = reduce_state("softmax", x, [normalize_axis(axis, x.rank)])
    y = apply("fast_exp", x - top) * normalizer(total, inf_as_zero)
    return Custom(y.dtype, y.shape, (y, x), lambda dy, y, _: softmax_backward(y, dy, axis))


def normalizer(total: Node, inf_as_zero: bool) -> Node:
    return where(total <= 0, 0, 1 / total) if inf_as_zero else 1 / total


@primitive
def log_softmax(x: Node, axis: int) -> Node:
    """`x` less the logarithm of the sum of `exp(x)` along `axis`."""
    x = to_float(x)
    top, total = reduce_state("softmax", x, [normalize_axis(axis, x.rank)])
    y = x - top - apply("log", total)
    return Custom(y.dtype, y.shape, (y, x), lambda dy, y, _: log_softmax_backward(y, dy, axis))


@primitive
def softmax_backward(y: Node, dy: Node, axis: int) -> Node:
    """The gradient of `softmax`'s input, from its result `y` and that result's gradient."""
    weighted = y * dy
    return y * (dy - reduce("add", weighted, [normalize_axis(axis, weighted.rank)]))


@primitive
def log_softmax_backward(y: Node, dy: Node, axis: int) -> Node:
    """The gradient of `log_softmax`'s input, from its result `y` and that result's gradient."""
    dy = expand(dy, broadcast_shapes(y.shape, dy.shape))
    return dy - apply("fast_exp", y) * reduce("add", dy, [normalize_axis(axis, dy.rank)])
