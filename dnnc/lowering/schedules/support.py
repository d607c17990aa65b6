"""Which steps of a blend's sweep a tile of rows can skip, as causality lets it, and which need no masks."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cache

from dnnc.ir import expr
from dnnc.ir.expr import Index, Size
from dnnc.ir.graph import Const, Map, Node, View, guards_at, operand_index
from dnnc.ir.groups import Element, Group
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Value


def vanishing_guards(group: Group) -> list[Size]:
    """Where one of these is negative, nothing is added to any of the group's sums."""
    read = {element.node for element in group.reads}
    terms = [(group.reduced_element(x), -math.inf) for x in group.reductions]
    terms = terms or [(group.factors(x)[0], 0) for x in group.products]
    found = [{guard for guard, fill in _fills(x, read).items() if fill == nothing} for x, nothing in terms]
    return sorted(set.intersection(*found), key=str)


def _fills(root: Element, leaves: Container[Node]) -> dict[Size, float]:
    """By guard, what the element is wherever that fails, if that is 0 or minus infinity."""

    @cache
    def of(element: Element) -> dict[Size, float]:
        node, index = element
        if node in leaves or not isinstance(node, Map | View) or not node.dtype.is_float or node.dtype.bits < 16:
            return {}
        parts = [of(Element(x, operand_index(node, x, index))) for x in node.operands]
        if isinstance(node, View):
            own = dict.fromkeys(guards_at(node, index), float(node.fill))
            return {guard: fill for guard, fill in parts[0].items() if not own or fill == node.fill} | own
        guards = {guard for part in parts for guard in part}
        fills = ((guard, _through(node, [part.get(guard) for part in parts])) for guard in guards)
        return {guard: fill for guard, fill in fills if fill is not None}

    return of(root)


def _through(node: Map, fills: list[float | None]) -> float | None:
    match node.op, fills, node.operands:
        case ("cast", [fill], _) | ("mul" | "div", [fill, _], (_, Const())) if fill == 0 or _keeps_signs(node):
            return fill if fill in (0, -math.inf) else None
        case ("mul" | "div", [0, _], _) | ("mul", [_, 0], _):
            return 0
        case "fast_exp" | "exp", [fill], _:
            return 0 if fill == -math.inf else None
        case ("add", _, _) | ("sub", [_, None], _) | ("fma", [None, None, _], _) if -math.inf in fills:
            return -math.inf
    return None


def _keeps_signs(node: Map) -> bool:
    return all(x.value > 0 for x in node.operands[1:] if isinstance(x, Const))


@dataclass(frozen=True)
class Stretch:
    first: Size
    count: Size
    is_whole: bool
    """Whether the bounding guards hold all over its tiles, and those lie inside the sweep."""


class Support:
    """For a block's rows: `row` is a variable for `start` and the lanes after it."""

    def __init__(
        self, builder: Builder, sweep: Index, guards: Iterable[Size], row: Size, start: Size, lanes: int
    ) -> None:
        self._builder, self._sweep = builder, sweep
        self.guards: list[Size] = []
        """Those that bound the sweep."""
        self._firsts: list[tuple[Size, Size]] = []
        self._lasts: list[tuple[Size, Size]] = []
        """For each guard, the least and the greatest over the rows."""
        for guard in guards:
            sign, slope = (expr.terms(guard).get(next(iter(expr.terms(x)), ()), 0) for x in (expr.of(sweep), row))
            rest = guard - sign * expr.of(sweep) - slope * row
            if abs(sign) == 1 and sweep not in expr.indices(rest) and not builder.axes(rest):
                low, high = (rest + slope * (start + lane) for lane in (0, lanes - 1)[:: -1 if slope < 0 else 1])
                self.guards.append(guard)
                self._firsts += [(-high, -low)] * (sign > 0)
                self._lasts += [(low, high)] * (sign < 0)

    def stretches(self, lanes: int, first: Size, count: Size) -> list[Stretch]:
        """Of so many steps from the first."""
        length = self._sweep.extent
        is_even = expr.content(length) % lanes == 0
        start = self._best("max", first, *(least // lanes for least, _ in self._firsts))
        ends = (most // lanes + 1 for _, most in self._lasts)
        stop = self._best("min", first + count, expr.ceildiv(length, lanes), *ends)
        whole_start = self._best("max", start, *(expr.ceildiv(most, lanes) for _, most in self._firsts))
        whole_start = self._best("min", whole_start, stop) if self._firsts else start
        whole_stop = self._best(
            "min", stop, *[length // lanes] * (not is_even), *((least + 1) // lanes for least, _ in self._lasts)
        )
        whole_stop = self._best("max", whole_stop, whole_start) if whole_stop != stop else stop
        edges = (start, whole_start, False), (whole_start, whole_stop, True), (whole_stop, stop, False)
        return [Stretch(begin, end - begin, is_whole) for begin, end, is_whole in edges if begin != end]

    def _best(self, op: str, first: Size, *others: Size) -> Size:
        sign, builder = 1 if op == "max" else -1, self._builder
        for other in others:
            # A bound is taken not to be negative, as that of rows which see nothing would be.
            other = self._best("max", 0, other) if op == "min" else other
            if expr.is_nonnegative(sign * (other - first)):
                first = other
            elif not expr.is_nonnegative(sign * (first - other)):
                value = builder.apply(op, builder.index(first), builder.index(other), name="bound")
                assert isinstance(value, Value)
                first = builder.bind(value, self._sweep.extent + 1)
        return first
