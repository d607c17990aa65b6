"""Elementwise ops of several tensors, all with NumPy broadcasting."""

from __future__ import annotations

from dnnc.ir.graph import Node
from dnnc.ir.maps import apply, where
from dnnc.primitives.registry import primitive

_MEANINGS = {
    "add": "`a + b`",
    "sub": "`a - b`",
    "mul": "`a * b`",
    "div": "`a / b`, a true division for integers too.",
    "min": "The lesser of the two; NaN if either is.",
    "max": "The greater of the two; NaN if either is.",
    "eq": "1 where `a == b`, else 0.",
    "ne": "1 where `a != b`, else 0.",
    "lt": "1 where `a < b`, else 0.",
    "le": "1 where `a <= b`, else 0.",
    "gt": "1 where `a > b`, else 0.",
    "ge": "1 where `a >= b`, else 0.",
}


def _define(op: str, meaning: str) -> None:
    def binary(a: Node, b: Node) -> Node:
        return apply(op, a, b)

    binary.__name__, binary.__doc__ = op, meaning
    primitive(binary)


for _op, _meaning in _MEANINGS.items():
    _define(_op, _meaning)


@primitive
def select(a: Node, b: Node, cond: Node) -> Node:
    """`a` where `cond` is not 0, else `b`."""
    return where(cond, a, b)


@primitive
def prelu(x: Node, slope: Node) -> Node:
    """`x` where it is positive, else `slope * x`."""
    return where(x > 0, x, x * slope)


@primitive
def accumulate(x: Node, old: Node, scale: float = 1, zero_point: float = 0) -> Node:
    """oneDNN's sum post-op: `x + scale * (old - zero_point)`. Pass `old` as `out=` to update it in place."""
    return x + (old - zero_point) * scale
