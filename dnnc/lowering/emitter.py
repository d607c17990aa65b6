"""Computes core nodes at an index. Every schedule lowers its prologues and post-ops through this."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Generator, Mapping, Sequence
from typing import TypeAlias

from dnnc.ir import expr
from dnnc.ir.dtypes import BOOL, S32
from dnnc.ir.expr import Index, Shape, Size, locate
from dnnc.ir.graph import Const, Gather, Iota, Map, Node, Pick, Scatter, View, at, guards_at, operand_index
from dnnc.ir.groups import Element
from dnnc.ir.views import replaced
from dnnc.lowering import monoids
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Literal, Operand, Value, joint_axes
from dnnc.lowering.monoids import Partial, State
from dnnc.lowering.scalars import convert, is_zero, masked, scalar_op
from dnnc.lowering.target import Buffer

Point: TypeAlias = Mapping[Index, Size]
"""Where a block is: each axis of the group as an expression over the kernel's variables."""

Steps: TypeAlias = Generator[Element, State, State]
"""A computation that yields for each operand. Chains of any length then need no Python recursion."""

MOST_UNROLLED_WINDOW = 64


class Emitter:
    def __init__(self, builder: Builder, buffers: Mapping[Node, Buffer]) -> None:
        self.builder = builder
        self.buffers = buffers
        """The nodes to load rather than compute."""
        self.reduced: dict[Element, State] = {}
        """The schedule's results for the group's reductions, at the current rows."""
        self.holding: Container[Size] = ()
        """Guards that the schedule knows to hold in the current loop."""
        self._known: dict[tuple[Element, int], State] = {}
        self._zero_with: dict[Operand, Operand] = {}
        """For a value, an earlier one whose zeros it keeps."""

    def value(self, element: Element, point: Point) -> Operand:
        placed: dict[Shape, Shape] = {}

        def place(element: Element) -> Element:
            if element.at not in placed:
                placed[element.at] = locate(element.at, point)
            return Element(element.node, placed[element.at])

        stack: list[tuple[tuple[Element, int], Steps]] = []
        request: Element | None = element
        reply: State | None = None
        while request is not None or stack:
            if request is not None:
                key = place(request), self.builder.scope
                reply = self.reduced.get(request) or self._known.get(key)
                if reply is None:
                    stack.append((key, self._steps(request, key[0].at)))
                request = None
                continue
            key, steps = stack[-1]
            try:
                request = next(steps) if reply is None else steps.send(reply)
            except StopIteration as stop:
                reply = self._known[key] = stop.value
                stack.pop()
        assert reply is not None
        return reply[0]

    def write(self, writes: Sequence[tuple[Element, Buffer, Point]], conditions: Sequence[Size] = ()) -> None:
        """Computes all the values before it stores one, so that a result may replace an input."""
        values = [self.value(element, point) for element, _, point in writes]
        for value, (element, buffer, point) in zip(values, writes, strict=True):
            index, joining = locate(element.at, point), ""
            if isinstance(node := element.node, Scatter):
                positions = node.operands[1]
                found = self.value(Element(positions, operand_index(node, positions, element.at)), point)
                place, mask = self._looked_up(found, node.shape[node.axis])
                index, joining = replaced(operand_index(node, node, index), node.axis, place), node.op
                value = self.builder.select(mask, value, 0)
            self.builder.store(self.builder.address(buffer, index, conditions), value, joining)

    def add_term(self, total: State, sum_: Element, taps: Shape, point: Point, conditions: Shape = ()) -> State:
        """Takes a sum one term further. The term counts only where the conditions hold."""
        factors = (self.value(factor, point) for factor in self._factors(sum_, taps))
        return self._added(total, [self._padded(factor, conditions, 0) for factor in factors])

    def sum_in_one_loop(self, window: Element, points: Sequence[Point], looped: int) -> None:
        """Sums a window at all the points, with a loop over its first axes in which they share their loads."""
        builder, node = self.builder, window.reduce
        places = [Element(node, locate(window.at, point)) for point in points]
        carried = [x for place in places for x in monoids.accumulators(node, builder.axes(*place.at))]
        outer, initial = node.extents[:looped], monoids.empty_state(node) * len(points)
        with builder.loop(expr.product(outer), initial, carried, is_rolled=True) as (step, loop):
            for point, running in zip(points, loop.carried, strict=True):
                total: State = (running,)
                for inner in itertools.product(*(range(int(extent)) for extent in node.extents[looped:])):
                    total = self.add_term(total, window, expr.unflatten(step, outer) + inner, point)
                loop.following += total
        self._known |= {(x, builder.scope): (total,) for x, total in zip(places, builder.results(loop), strict=True)}

    def _steps(self, element: Element, here: Shape) -> Steps:
        """`element` is in the group's axes, which is how reductions are looked up; `here` is it in the kernel's."""
        builder, (node, index) = self.builder, element
        if node in self.buffers:
            return (builder.load(builder.address(self.buffers[node], here)),)
        match node:
            case Const():
                return (convert(builder, Literal.of(node.value, node.dtype.arithmetic), node.dtype),)
            case Iota():
                position = builder.index(at([node.value], node, here)[0])
                return (builder.apply("cast", position, dtype=node.dtype, name="position"),)
            case Pick():
                return ((yield Element(node.operands[0], index))[node.which],)
            case Map():
                operands: State = ()
                for operand in node.operands:
                    operands += yield Element(operand, operand_index(node, operand, index))
                result = self._scalar(node, operands)
                if node.op == "cast" or (node.op == "select" and is_zero(operands[2])):
                    source = operands[node.op == "select"]
                    self._zero_with[result] = self._zero_with.get(source, source)
                return (result,)
            case View():
                guards = tuple(guard for guard in guards_at(node, here) if guard not in self.holding)
                if -1 in guards:
                    return (convert(builder, Literal.of(node.fill, node.dtype.arithmetic), node.dtype),)
                (value,) = yield Element(node.operands[0], operand_index(node, node.operands[0], index))
                return (self._padded(value, guards, node.fill),)
            case Gather(operands=(source, positions)):
                (found,) = yield Element(positions, operand_index(node, positions, index))
                place, is_inside = self._looked_up(found, source.shape[node.axis])
                (value,) = yield Element(source, replaced(operand_index(node, source, index), node.axis, place))
                return (masked(builder, is_inside, value, 0, node.name or "gathered"),)
            case Scatter():
                return (yield Element(node.operands[0], index))
        return (yield from self._contraction(element, here))

    def _padded(self, value: Operand, guards: Shape, fill: float) -> Operand:
        """`fill` where a guard is negative. A load that is masked there gives zeros for nothing."""
        source = self._zero_with.get(value, value)
        if not guards or (fill == 0 and (is_zero(source) or self.builder.load_as_zero(source, guards))):
            return value
        return masked(self.builder, self.builder.mask(guards), value, fill, "padded")

    def _looked_up(self, found: Operand, extent: Size) -> tuple[Size, Operand]:
        """A variable for a position that is data, and whether that is in range. If it is not, the variable is 0."""
        builder = self.builder
        found = convert(builder, found, found.dtype.arithmetic)
        ends = ("ge", Literal.of(0, found.dtype)), ("lt", builder.index(extent))
        is_inside = builder.apply(
            "and", *(builder.apply(op, found, end, dtype=BOOL) for op, end in ends), name="inside"
        )
        place = builder.apply("as_index", builder.select(is_inside, found, 0), dtype=S32, name="place")
        assert isinstance(place, Value)
        return builder.bind(place, extent), is_inside

    def _computes(self, node: Node) -> bool:
        """Whether its operands are at hand wherever it is."""
        return node not in self.buffers

    def _scalar(self, node: Map, operands: State) -> Operand:
        return scalar_op(self.builder, node.op, operands, node.dtype, node.name)

    def _contraction(self, element: Element, here: Shape) -> Steps:
        """A window. Its last axes are unrolled, so that neighbouring elements share what their windows share."""
        builder, node = self.builder, element.reduce
        extents = [int(extent) for extent in node.extents]
        looped = next(n for n in range(len(extents) + 1) if int(expr.product(extents[n:])) <= MOST_UNROLLED_WINDOW)

        def fold(outer: Shape, state: State) -> Steps:
            partials = [Partial(state)] if state else []
            for inner in itertools.product(*map(range, extents[looped:])):
                factors: State = ()
                for factor in self._factors(element, outer + inner):
                    factors += yield factor
                if len(factors) > 1:
                    total = self._added(partials.pop().state if partials else (), factors)
                    partials = [Partial(total)] if total else []
                elif not (is_zero(factors[0]) and node.monoid == "add"):
                    place = expr.flatten(outer + inner, extents)
                    partials.append(Partial(monoids.lift(builder, node, factors[0], place)))
            if node.monoid == "argmax" and not looped:
                return functools.reduce(self._first_greatest, (partial.state for partial in partials))
            return monoids.combine(builder, node, partials) if partials else monoids.empty_state(node)

        if not looped:
            return (yield from fold((), ()))
        tiles = [builder.index(i) for i in here]
        carried = monoids.accumulators(node, joint_axes(tiles))
        with builder.loop(expr.product(extents[:looped]), monoids.empty_state(node), carried) as (step, loop):
            loop.following = yield from fold(expr.unflatten(step, extents[:looped]), loop.carried)
        return builder.results(loop)

    def _factors(self, reduction: Element, taps: Shape) -> list[Element]:
        """A reduction's term at these taps: as two factors, if a multiply-add can take it."""
        node, (source,) = reduction.reduce, reduction.node.operands
        index = operand_index(node, source, reduction.at, taps)
        is_weighted = node.monoid == "add" and isinstance(source, Map) and source.op == "mul" and node.dtype.is_float
        if is_weighted and self._computes(source):
            return [Element(operand, operand_index(source, operand, index)) for operand in source.operands]
        return [Element(source, index)]

    def _added(self, total: State, factors: Sequence[Operand]) -> State:
        if is_zero(factors[0]):
            return total
        if len(factors) > 1:
            return (self.builder.apply("fma" if total else "mul", *factors, *total, name="total"),)
        return (self.builder.apply("add", *total, *factors, name="total"),) if total else (factors[0],)

    def _first_greatest(self, earlier: State, later: State) -> State:
        """Of two values with their positions. Knowing their order takes half the tests that the monoid needs."""
        apply, (top, place), (x, position) = self.builder.apply, earlier, later
        stays = apply("or", apply("le", x, top, dtype=BOOL), apply("ne", top, top, dtype=BOOL), name="stays")
        return apply("max", top, x, name="top"), apply("select", stays, place, position, name="place")
