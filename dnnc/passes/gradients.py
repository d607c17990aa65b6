"""The gradient of each core op: from a node and its cotangent, the cotangent of one operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from dnnc.ir.expr import Index, Size, has_digits, indices, of, product, substitute, terms
from dnnc.ir.graph import (
    Blend,
    Const,
    Custom,
    Dot,
    Gather,
    Map,
    Node,
    Pick,
    Reduce,
    Scores,
    View,
    at,
    axes_of,
    stated_gradients,
)
from dnnc.ir.lookups import scatter_add
from dnnc.ir.maps import apply, cast, size_as_node, where
from dnnc.ir.products import dot, transposed
from dnnc.ir.reductions import over_windows, reduce, sum_to
from dnnc.ir.views import expand, is_reshape, own_index, reshape, view


def _share(g: Node, y: Node, own: Node, other: Node) -> Node:
    """min and max: a tie splits the gradient evenly."""
    return where(apply("eq", own, other), g * 0.5, where(apply("eq", own, y), g, 0))


def _power(op: str) -> Callable[..., Node]:
    def rule(g: Node, y: Node, x: Node, exponent: Const) -> Node:
        return g * exponent * apply(op, x, exponent.value - 1 if exponent.value else 0)

    return rule


# One rule for each operand, of the cotangent, the result and the operands. An op that is absent is a step function.
_MAP_RULES: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "cast": (lambda g, y, x: g,),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "min": (_share, lambda g, y, a, b: _share(g, y, b, a)),
    "max": (_share, lambda g, y, a, b: _share(g, y, b, a)),
    "select": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    "abs": (lambda g, y, x: where(x > 0, g, where(x < 0, -g, 0)),),
    "exp": (lambda g, y, x: g * y,),
    "fast_exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * apply("exp", x),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sqrt": (lambda g, y, x: g / (2 * y),),
    "pow": (_power("pow"), None),
    "fast_pow": (_power("fast_pow"), None),
    "tensor_pow": (
        lambda g, y, a, b: where(apply("eq", b, 0), 0, g * b * apply("tensor_pow", a, b - 1)),
        lambda g, y, a, b: where(apply("eq", a, 0) & (b >= 0), 0, g * y * apply("log", a)),
    ),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "logistic": (lambda g, y, x: g * (y * (1 - y)),),
    "softplus": (lambda g, y, x: g * apply("logistic", x),),
    "normal_cdf": (lambda g, y, x: g * (1 / math.sqrt(2 * math.pi)) * apply("exp", -0.5 * x * x),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * apply("exp", -x * x),),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: -g * apply("sin", x),),
}


def pull_back(node: Node, cotangent: Node, position: int) -> Node | None:
    """None where no gradient flows to that operand."""
    match node:
        case Map() if is_rectifier(node):
            return where(node <= 0, 0, cotangent) if position == 2 else None
        case Map():
            rule = _MAP_RULES[node.op][position] if node.op in _MAP_RULES else None
            return rule and sum_to(rule(cotangent, node, *node.operands), node.operands[position].shape)
        case View():
            return _fold(node, cotangent)
        case Gather(operands=(x, index)):
            return scatter_add(cotangent, index, node.axis, x.shape)
        case Custom():
            stated = stated_gradients(node.rule, cotangent, node, *node.operands[1:]) if node.rule else ()
            return dict(enumerate(stated, 1)).get(position)
        case Pick(operands=(Reduce() as reduction,)):
            return _spread(reduction, node, cotangent)
    assert isinstance(node, Dot)
    a, b = node.operands
    cotangent = cast(cotangent, a.dtype)
    if isinstance(node, Scores):
        left, right = (transposed(cotangent), a) if position else (cotangent, transposed(b))
        gradient = dot(left, right, node.precision, is_gradient=True, kind=Blend)
        gradient = transposed(gradient) if position else gradient
    else:
        left, right = (transposed(a), cotangent) if position else (cotangent, transposed(b))
        gradient = dot(left, right, node.precision, is_gradient=True)
    return sum_to(gradient, node.operands[position].shape)


def is_rectifier(node: Node) -> bool:
    """ReLU's gradient needs only its result."""
    match node:
        case Map(op="select", operands=(Map(op="le", operands=(x, Const(value=0))), Const(value=0), same)):
            return x is same
    return False


def _spread(node: Reduce, result: Pick, cotangent: Node) -> Node:
    (x,) = node.operands
    if node.monoid == "add":
        return expand(cotangent, x.shape)
    if node.monoid == "moments":
        mean = replace(result, which=0, name="")
        shared = cotangent / size_as_node(product(node.extents))
        return (x - mean) * (2 * cotangent) if result.which else expand(shared, x.shape)
    if node.monoid == "mul":
        is_zero = apply("eq", x, 0)
        nonzero = where(is_zero, 1, x)
        other_zeros = reduce("add", where(is_zero, 1.0, 0.0), node.axes) - is_zero
        return where(other_zeros > 0, 0, cotangent * reduce("mul", nonzero, node.axes) / nonzero)
    assert node.monoid in ("min", "max"), "the primitives that use other monoids state their own gradients"
    wins = where(apply("eq", x, result), 1.0, 0.0)
    return wins * (cotangent / reduce("add", wins, node.axes))


def _fold(node: View, cotangent: Node) -> Node:
    """The transpose of a view, as a view and a sum: no atomics, so it is repeatable.

    Each dim of the source is solved for the first axis in its index; the axes left over are summed.
    """
    (x,) = node.operands
    if is_reshape(node):
        return reshape(cotangent, x.shape)
    assert not has_digits(*node.index), "every other view is affine"
    axes = axes_of(node.shape)
    pivots = [min(indices(i), key=axes.index, default=None) for i in node.index]
    summed = [axis for axis in axes if axis not in pivots and axis.extent != 1]
    shape = (*x.shape, *(axis.extent for axis in summed))
    here = own_index(shape)
    solved: dict[Index, Size] = dict(zip(summed, here[x.rank :], strict=True))
    guards: list[Size] = []
    for target, source, pivot in zip(here, node.index, pivots, strict=False):
        step = terms(source)[(pivot,)] if pivot else 0
        distance = target - substitute(source - (step * of(pivot) if pivot else 0), {a: solved[a] for a in summed})
        if pivot:
            solved[pivot] = distance // step
        guards += [-(distance % abs(step))] if pivot else [distance, -distance]
    index = tuple(solved.get(axis, 0) for axis in axes)
    gathered = view(cotangent, shape, lambda _: index, guards=[*guards, *at(node.guards, node, index)])
    if any(len(indices(i)) > 1 for i in node.index):
        return over_windows("add", gathered, len(summed))
    return reshape(reduce("add", gathered, range(x.rank, len(shape))) if summed else gathered, x.shape)
