"""Builds elementwise nodes: broadcasting, promotion, and integer arithmetic that cannot wrap."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

from dnnc.errors import Error
from dnnc.ir.dtypes import BOOL, F32, F64, S32, S64, DType
from dnnc.ir.expr import Shape, Size
from dnnc.ir.graph import Const, Custom, Iota, Map, Node, Operand, topological

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_BITWISE = frozenset({"and", "or", "shift_left", "shift_right"})
_EXACT_ON_INTEGERS = frozenset({"add", "sub", "mul", "abs", "min", "max"})


def as_node(operand: Operand) -> Node:
    """A number takes the precision of whatever it is combined with."""
    if isinstance(operand, Node):
        return operand
    if isinstance(operand, int) and abs(operand) < 2**63:
        return Const(S32 if abs(operand) < 2**31 else S64, (), (), int(operand))
    if isinstance(operand, int) and abs(operand) > sys.float_info.max:
        raise Error("a number is too large for any dtype")
    return Const(F32, (), (), float(operand))


def size_as_node(size: Size) -> Node:
    return as_node(size) if isinstance(size, int) else Iota(S64, (), (), size)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = set(extents) - {1}
        if len(distinct) > 1:
            raise Error(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))


def cast(x: Node, dtype: DType) -> Node:
    """To an integer: round half to even, saturate, NaN gives 0. To a float: round to nearest even."""
    if x.dtype is dtype:
        return x
    if isinstance(x, Const) and dtype.is_float and dtype.bits >= max(32, x.dtype.bits * x.dtype.is_float):
        return Const(dtype, x.shape, (), float(x.value))
    if isinstance(x, Const) and dtype.holds(x.dtype):
        return Const(dtype, x.shape, (), x.value)
    return Map(dtype, x.shape, (x,), "cast", reach=magnitude(x) if dtype.limits and dtype.holds(x.dtype) else None)


def is_draw(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "uniform"


def with_sources(y: Node, *sources: Node) -> Node:
    """`y`, which passes a gradient of zeros to those of the sources that it reads no element of."""
    read = set(topological([y], sources))
    unread = [x for x in sources if x not in read and x.dtype.is_float]
    return Custom(y.dtype, y.shape, (y, y, *unread), lambda dy, *_: dy) if unread and y.dtype.is_float else y


def is_widening(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "cast" and node.dtype.holds(node.operands[0].dtype)


def to_float(x: Node) -> Node:
    return cast(x, F64 if x.dtype is F64 else F32)


def apply(op: str, *operands: Operand) -> Node:
    """A scalar op, computed in f32 or better. Integer operands stay exact wherever the op allows."""
    dtype, nodes = unify(operands, only_picks=op in COMPARISONS or op in ("min", "max"))
    shape = broadcast_shapes(*(node.shape for node in nodes))
    if op in _BITWISE and all(node.dtype is BOOL for node in nodes):
        dtype = BOOL
    elif not dtype.is_float and op in _EXACT_ON_INTEGERS:
        sizes = [magnitude(node) for node in nodes]
        reach = math.prod(sizes) if op == "mul" else sum(sizes) if op in ("add", "sub") else max(sizes)
        if op in ("min", "max"):
            return Map(dtype, shape, tuple(cast(node, dtype) for node in nodes), op, reach=reach)
        return exact(lambda wide: Map(wide, shape, tuple(cast(node, wide) for node in nodes), op), reach, dtype)
    elif not dtype.is_float and op not in COMPARISONS | _BITWISE:
        dtype = F32
    return Map(BOOL if op in COMPARISONS else dtype, shape, tuple(cast(node, dtype) for node in nodes), op)


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    dtype, (a, b) = unify((chosen, otherwise), only_picks=True)
    shape = broadcast_shapes(a.shape, b.shape, condition.shape)
    result = Map(dtype, shape, (cast(condition, BOOL), cast(a, dtype), cast(b, dtype)), "select")
    return result if dtype.is_float else replace(result, reach=max(magnitude(a), magnitude(b)))


def magnitude(x: Node) -> int:
    """A bound on the absolute value of an integer node."""
    if isinstance(x, Const):
        return abs(int(x.value))
    assert x.dtype.limits is not None
    return max(map(abs, x.dtype.limits)) if x.reach is None else x.reach


def exact(compute: Callable[[DType], Node], reach: int, least: DType = S32) -> Node:
    """Integer work whose result may be as large as `reach`, in a type that holds it. Past 64 bits it saturates."""
    if reach < 2**63:
        return replace(compute(least if reach < 2**31 else S64), reach=reach)
    wrapped, rough = compute(S64), compute(F64)
    overflowed = apply("abs", rough - wrapped) > 2.0**62
    return where(overflowed, where(rough > 0, 2**63 - 1, Const(S64, (), (), -(2**63))), wrapped)


def unify(operands: Sequence[Operand], only_picks: bool) -> tuple[DType, list[Node]]:
    """The type to compute in. How a number is spelt must not cost integers their exactness.

    So beside them 2.0 is 2; and an op that `only_picks` among its operands takes f64 where f32 would round them.
    """
    nodes = [as_node(operand) for operand in operands]
    tensors = [node for node in nodes if not isinstance(node, Const)]
    beside_integers = bool(tensors) and not any(node.dtype.is_float for node in tensors)
    if beside_integers:
        nodes = [_as_integer(node) if isinstance(node, Const) else node for node in nodes]
    present = {node.dtype.arithmetic for node in nodes}
    dtype = next(dtype for dtype in (F64, F32, S64, S32) if dtype in present)
    is_too_narrow = dtype is F32 and only_picks and beside_integers and max(map(magnitude, tensors)) > 2**24
    return F64 if is_too_narrow else dtype, nodes


def _as_integer(number: Const) -> Node:
    is_whole = number.dtype.is_float and float(number.value).is_integer() and repr(number.value) != "-0.0"
    return replace(as_node(int(number.value)), shape=number.shape) if is_whole else number
