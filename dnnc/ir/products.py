"""Builds matrix products."""

from __future__ import annotations

from collections.abc import Container
from typing import Literal

from dnnc.errors import Error
from dnnc.ir.dtypes import BF16, F16, F32, F64, S8, S32, U8, DType
from dnnc.ir.expr import product
from dnnc.ir.graph import Const, Custom, Dot, Map, Node, Pick, Reduce, View, operand_index
from dnnc.ir.groups import Element
from dnnc.ir.maps import broadcast_shapes, cast, to_float
from dnnc.ir.quantized import Quantized
from dnnc.ir.reductions import sum_to
from dnnc.ir.views import permute, reshape

FpMath = Literal["f32", "tf32", "bf16", "f16"]

_MOST_INTEGER_DEPTH = 2**17 - 1
"""So many products of two bytes cannot overflow a tensor core's 32-bit sum."""


def matrix_product(a: Node, b: Node, fpmath: FpMath = "f32") -> Node:
    """Of two stacks of matrices, with broadcasting, in the narrowest type that holds both exactly."""
    if a.rank < 2 or b.rank < 2 or a.shape[-1] != b.shape[-2]:
        raise Error(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if product(b.shape[:-2]) == 1:
        # One matrix serves the whole stack, so its gradient is one product too.
        a, b = reshape(a, (product(a.shape[:-1]), a.shape[-1])), reshape(b, b.shape[-2:])
    return reshape(stacked_product(a, b, fpmath), shape)


def stacked_product(a: Node, b: Node, fpmath: FpMath, is_gradient: bool = False) -> Node:
    """A product for each matrix of the stack."""
    if not a.dtype.is_float and not b.dtype.is_float:
        return _integer_product(a, b)
    left, right = Quantized.behind(a, -1), Quantized.behind(b, -2)
    if left and right and int(a.shape[-1]) <= _MOST_INTEGER_DEPTH:
        return _quantized_product(a, b, left, right)
    dtype = operand_dtype(a.dtype, b.dtype, fpmath)
    return dot(cast(a, dtype), cast(b, dtype), "tf32" if dtype is F32 and fpmath == "tf32" else "full", is_gradient)


def dot(a: Node, b: Node, precision: str = "full", is_gradient: bool = False, kind: type[Dot] = Dot) -> Node:
    """Of operands that have one dtype."""
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    reach = None if a.dtype.is_float else 2**14 * int(a.shape[-1])
    return kind(a.dtype.arithmetic, shape, (a, b), precision, is_gradient, reach=reach)


def transposed(x: Node) -> Node:
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def running_softmax(node: Dot) -> Reduce | None:
    """The reduction whose maximum a blend's weights are relative to. One sweep then finds both."""
    weights = node.operands[0]
    while isinstance(weights, Map) and weights.op in ("cast", "mul"):
        weights = weights.operands[0]
    match weights:
        case Map(op="fast_exp", operands=(Map(op="sub", operands=(scores, Pick(operands=(Reduce() as found,)))),)):
            return found if (found.monoid, found.operands) == ("softmax", (scores,)) else None
    return None


def parts_of(factor: Element, leaves: Container[Node]) -> list[Element]:
    """The elements that a factor is made from by maps and views, looking no further than `leaves`. It comes first."""
    parts, seen = [factor], {factor}
    for node, index in parts:
        for operand in node.operands if isinstance(node, Map | View) and node not in leaves else ():
            if (part := Element(operand, operand_index(node, operand, index))) not in seen:
                seen.add(part)
                parts.append(part)
    return parts


def operand_dtype(a: DType, b: DType, fpmath: FpMath) -> DType:
    """Both 16-bit floats hold every 8-bit value. Tensor cores sum fp8 in less than f32, so that is widened too."""
    wider = {dtype for dtype in (a, b) if dtype.bits > 8}
    narrowest = F64 if F64 in wider else BF16 if wider == {BF16} else F16 if wider <= {F16} else F32
    return {"bf16": BF16, "f16": F16}.get(fpmath, F32) if narrowest is F32 else narrowest


def _quantized_product(a: Node, b: Node, left: Quantized, right: Quantized) -> Node:
    """Sums the stored values, and scales afterwards. The gradient is that of the product as it was written."""
    total = _integer_product(left.codes, right.codes)
    if right.zero_point:
        total -= _integer_product(left.codes, right.present) * right.zero_point
    if left.zero_point:
        sums = _integer_product(left.present, right.codes)
        if right.zero_point:
            sums -= _integer_product(left.present, right.present) * right.zero_point
        total -= sums * left.zero_point
    y = to_float(total) * (left.scale * right.scale)

    def gradient(dy: Node, _: Node, a: Node, b: Node) -> tuple[Node, Node]:
        dy = cast(dy, F32)
        factors = (dy, transposed(to_float(b))), (transposed(to_float(a)), dy)
        return sum_to(dot(*factors[0], is_gradient=True), a.shape), sum_to(dot(*factors[1], is_gradient=True), b.shape)

    return Custom(y.dtype, y.shape, (y, a, b), gradient)


def _integer_product(a: Node, b: Node) -> Node:
    if max(a.dtype.bits, b.dtype.bits) > 8:
        raise Error(f"a product of integers takes at most 8 bits, not {a.dtype} and {b.dtype}")
    if int(a.shape[-1]) > _MOST_INTEGER_DEPTH:
        raise Error(f"a product of integers sums at most {_MOST_INTEGER_DEPTH} terms, not {a.shape[-1]}")
    # Triton multiplies only signed bytes, and u = (u - 128) + 128.
    if a.dtype is U8:
        return _integer_product(cast(a - 128, S8), b) + 128 * _integer_product(Const(S8, a.shape, (), 1), b)
    if b.dtype is U8:
        return _integer_product(a, cast(b - 128, S8)) + 128 * _integer_product(a, Const(S8, b.shape, (), 1))
    return cast(dot(cast(a, S8), cast(b, S8)), S32)
