"""The values that shape a graph, such as axes. Older ops have them as attributes, and newer ones as inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

from dnnc.frontends.onnx.folding import Element, Ratio, Unfolded
from dnnc.frontends.onnx.values import Value
from dnnc.ir import limits
from dnnc.ir.expr import Size, Unresolved, product

Constant: TypeAlias = Value | Sequence[int] | Sequence[float] | float


def elements(x: Constant, may_assume: bool = True) -> Sequence[Element]:
    if not isinstance(x, Value):
        return x if isinstance(x, Sequence) else [x]
    if x.inputs:
        inputs = " and ".join(map(repr, sorted(x.inputs)))
        raise Unfolded(f"it needs {x.name!r} to be a constant, but that depends on the values of {inputs}", x.inputs)
    if int(product(n for n in x.shape if isinstance(n, int))) > limits.FOLDED_ELEMENTS.most:
        raise Unfolded(f"{x.name!r} has too many elements: {limits.FOLDED_ELEMENTS}")
    return x.builder.folder.elements(x.node, x.builder.assume if may_assume else None)


def sizes(x: Constant) -> list[Size]:
    """Integers, or arithmetic on named dims."""
    found = elements(x)
    if any(isinstance(n, Ratio) for n in found):
        raise Unfolded("it needs a quotient of named dims to be whole; fix those dims")
    return [int(n) if isinstance(n, int | float) else n for n in found if not isinstance(n, Ratio)]


def integers(x: Constant) -> list[int]:
    return list(map(int, sizes(x)))


def floats(x: Constant) -> list[float]:
    return [
        float(int(n[0]) / int(n[1]) if isinstance(n, Ratio) else n if isinstance(n, float) else int(n))
        for n in elements(x)
    ]


def number(x: Constant) -> float | None:
    """Its only element, if that is known before the call."""
    with contextlib.suppress(Unfolded, Unresolved):
        match elements(x, may_assume=False) if not isinstance(x, Value) or product(x.shape) == 1 else ():
            case [int() | float() as only]:
                return only
    return None
