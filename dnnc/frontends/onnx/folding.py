"""Finds the elements of small values that need no input: numbers, or arithmetic on named dims."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

import torch

from dnnc.errors import Error
from dnnc.ir import limits
from dnnc.ir.dtypes import BOOL, DType
from dnnc.ir.expr import Expr, Shape, Size, is_nonnegative, substitute, symbols, within_limits
from dnnc.ir.graph import Const, Custom, Gather, Graph, Iota, Map, Node, Output, Pick, Reduce, View, at, operand_index
from dnnc.ir.maps import COMPARISONS
from dnnc.ir.reductions import identity
from dnnc.ir.views import replaced
from dnnc.runtime.evaluator import evaluate

_LARGE_SIZES = (257, 1 << 20)
_FINEST_FRACTION = 1 << 10
"""A size times a finer one is rounded in f32, which arithmetic on names cannot follow."""
_DEEPEST = 40


class Unfolded(Error):
    """The graph's structure needs the values of these inputs; or, if there are none, the sizes of its named dims."""

    def __init__(self, message: str, inputs: Collection[str] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


class _TooDeep(Exception):
    """This element must be found first, from a fresh stack, since a chain of any length may lead to it."""


class Ratio(NamedTuple):
    """The denominator is positive."""

    numerator: Size
    denominator: Size


_ZERO = Ratio(0, 1)
Element: TypeAlias = int | float | Expr | Ratio


class Folder:
    def __init__(self) -> None:
        self.weights: dict[Node, torch.Tensor] = {}
        self._found: dict[tuple[Node, Shape], Element] = {}
        self._assume: Callable[[Size], None] | None = None
        self._depth = self._steps = 0

    def elements(self, node: Node, assume: Callable[[Size], None] | None) -> list[Element]:
        """A comparison that only small sizes could turn may be taken as for large ones.

        `assume` is then given what must not be negative.
        """
        self._assume, self._steps = assume, 0
        wanted = [(node, index) for index in itertools.product(*(range(int(n)) for n in node.shape))]
        pending = wanted[::-1]
        while pending:
            self._depth = 0
            try:
                self._element(*pending[-1])
                pending.pop()
            except _TooDeep as deeper:
                pending.append(deeper.args)
        return [self._found[key] for key in wanted]

    def _element(self, node: Node, index: Shape) -> Element:
        if (node, index) not in self._found:
            if self._depth == _DEEPEST:
                raise _TooDeep(node, index)
            self._spend(1)
            self._depth += 1
            self._found[node, index] = self._compute(node, index)
            self._depth -= 1
        return self._found[node, index]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > limits.FOLDING_STEPS.most:
            raise Unfolded(str(limits.FOLDING_STEPS))

    def _compute(self, node: Node, index: Shape) -> Element:
        def operand(which: int) -> Element:
            return self._element(node.operands[which], operand_index(node, node.operands[which], index))

        match node:
            case _ if node in self.weights:
                return self.weights[node][tuple(map(int, index))].item()
            case Const():
                return node.value
            case Iota():
                return at([node.value], node, index)[0]
            case View(operands=(source,)) if all(isinstance(extent, int) for extent in source.shape):
                return operand(0) if all(int(guard) >= 0 for guard in at(node.guards, node, index)) else node.fill
            case Gather(operands=(source, _)) if isinstance(position := operand(1), int):
                place = replaced(operand_index(node, source, index), node.axis, position)
                return self._element(source, place) if 0 <= position < int(source.shape[node.axis]) else 0
            case Custom():
                return operand(0)
            case Map(op="select"):
                return operand(1 if operand(0) else 2)
            case Map():
                return self._scalar(
                    node.op, node.dtype, node.operands[0].dtype, *map(operand, range(len(node.operands)))
                )
            case Pick(operands=(Reduce(monoid="add" | "mul" | "min" | "max", operands=(source,)) as over,)):
                self._spend(math.prod(map(int, over.extents)))
                places = itertools.product(*(range(int(extent)) for extent in over.extents))
                terms = [self._element(source, operand_index(over, source, index, place)) for place in places]
                combine = functools.partial(self._scalar, over.monoid, node.dtype, node.dtype)
                return functools.reduce(combine, terms) if terms else identity(over.monoid, node.dtype)
        raise Unfolded(f"it needs the value of {node.name!r}, which is more than arithmetic on shapes")

    def _scalar(self, op: str, dtype: DType, given: DType, *operands: Element) -> Element:
        if len(numbers := [x for x in operands if isinstance(x, int | float)]) == len(operands):
            scalar = Map(dtype, (), tuple(Const(given, (), (), x) for x in numbers), op)
            return evaluate(Graph("", (), (Output("", scalar),)), [], {}, in_f32=True)[0].item()
        if op == "cast" and dtype is BOOL:
            return self._scalar("ne", dtype, given, operands[0], 0)
        ratios = [ratio for x in operands if (ratio := _as_ratio(x))]
        found = self._symbolic(op, dtype, *ratios) if len(ratios) == len(operands) else None
        if found is None:
            shown = " and ".join(f"({x[0]}) / ({x[1]})" if isinstance(x, Ratio) else str(x) for x in operands)
            raise Unfolded(f"it needs `{op}` of {shown}, which depends on the sizes; fix those dims")
        found = Ratio(*map(within_limits, found)) if isinstance(found, Ratio) else found
        if isinstance(found, Ratio) and found.numerator // found.denominator * found.denominator == found.numerator:
            return found.numerator // found.denominator
        return found

    def _symbolic(self, op: str, dtype: DType, a: Ratio, b: Ratio = _ZERO) -> Element | None:
        left, right, common = a.numerator * b.denominator, b.numerator * a.denominator, a.denominator * b.denominator
        signs = _signs(left - right)
        match op:
            case "add" | "sub":
                return Ratio(getattr(operator, op)(left, right), common)
            case "mul":
                return Ratio(a.numerator * b.numerator, common)
            case "div" if self._compare("gt", right):
                return Ratio(left, right)
            case "floor":
                return a.numerator // a.denominator
            case "ceil":
                return (a.numerator + a.denominator - 1) // a.denominator
            case "cast" if dtype.bits >= 32 and (dtype.is_float or a.denominator == 1):
                return a
            case "abs" if -1 not in signs:
                return a
            case "min" | "max" if not {-1, 1} <= signs:
                return a if (1 in signs) == (op == "max") else b
            case "min" | "max" if is_nonnegative(left) and is_nonnegative(right):
                return Ratio(least(left, right) if op == "min" else left + right - least(left, right), common)
            case "min" | "max" if (is_less := self._compare("lt", left - right)) is not None:
                return a if is_less == (op == "min") else b
            case _ if op in COMPARISONS:
                return self._compare(op, left - right)
        return None

    def _compare(self, op: str, size: Size) -> bool | None:
        """With 0."""
        holds = {sign: bool(getattr(operator, op)(sign, 0)) for sign in _signs(size)}
        if len(answers := set(holds.values())) == 1:
            return answers.pop()
        names = list(symbols(size))
        corners = itertools.product(_LARGE_SIZES, repeat=len(names))
        found = {substitute(size, dict(zip(names, corner, strict=True))) for corner in corners}
        for sign in (1, -1):
            if self._assume and all(int(n) * sign > 0 for n in found):
                self._assume(size * sign - (holds.get(0) != holds[sign]))
                return holds[sign]
        return None


def least(a: Size, b: Size) -> Size:
    """Of two from 0 up, as a formula. Its last factor is 1 where `a <= b`, and else 0."""
    return a if is_nonnegative(b - a) else b + (a - b) * (1 // (1 + a // (b + 1)))


def _signs(size: Size) -> set[int]:
    """Those that it may have."""
    ruled_out = {-1: [size], 0: [size - 1, -size - 1], 1: [-size]}
    return {sign for sign, proofs in ruled_out.items() if not any(map(is_nonnegative, proofs))}


def _as_ratio(x: Element) -> Ratio | None:
    if not isinstance(x, float):
        return x if isinstance(x, Ratio) else Ratio(x, 1)
    return Ratio(*x.as_integer_ratio()) if (x * _FINEST_FRACTION).is_integer() else None
