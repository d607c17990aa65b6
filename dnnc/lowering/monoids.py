"""Each monoid, written once as a function of plain folds.

The same function then combines unrolled elements, the lanes of a tile, a loop's accumulator with its next elements,
and the partial results of other blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dnnc.ir import reductions
from dnnc.ir.dtypes import BOOL
from dnnc.ir.expr import Size
from dnnc.ir.graph import Reduce
from dnnc.ir.groups import Element
from dnnc.ir.reductions import identity, state_dtypes
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Axes, Axis, Literal, Operand, Value
from dnnc.lowering.scalars import scalar_op

State: TypeAlias = tuple[Operand, ...]
Further: TypeAlias = Callable[[str, Operand], Operand]
"""Takes a fold of that op on, over other threads."""

_NAMES = {"add": "total", "mul": "product", "max": "top", "min": "bottom"}


@dataclass(frozen=True)
class Partial:
    """States to combine: those where `mask` is true, and if there is an `axis`, along it."""

    state: State
    mask: Operand | None = None
    axis: Axis | None = None


def empty_state(node: Reduce) -> State:
    return tuple(map(Literal.of, reductions.empty_state(node), state_dtypes(node)))


def accumulators(node: Reduce, axes: Axes, counted: Axes | None = None) -> list[Value]:
    """`counted` are the axes along which the count of moments differs, if not along all."""
    shapes = axes, axes, axes if counted is None else counted
    return [Value("running", dtype, shape) for dtype, shape in zip(state_dtypes(node), shapes, strict=False)]


def deal(elements: Sequence[Element], parts: Sequence[Operand]) -> Iterator[tuple[Element, State]]:
    """Deals out the parts of several states, which a loop or an exchange has as one list."""
    remaining = iter(parts)
    for element in elements:
        yield element, tuple(next(remaining) for _ in state_dtypes(element.reduce))


def lift(builder: Builder, node: Reduce, x: Operand, position: Size) -> State:
    """The state of a single element."""
    if node.monoid.startswith("arg"):
        return x, builder.apply("cast", builder.index(position), dtype=state_dtypes(node)[1], name="position")
    return x, *(Literal.of(n, x.dtype) for n in {"softmax": [1], "moments": [0, 1]}.get(node.monoid, []))


def combine(
    builder: Builder,
    node: Reduce,
    partials: Sequence[Partial],
    further: Further = lambda _, x: x,
    count: Operand | None = None,
) -> State:
    """Given the `count` of all their elements, moments need not fold theirs."""

    def fold(op: str, values: Sequence[Operand]) -> Operand:
        by_axis: dict[Axis | None, list[Operand]] = {}
        for value, partial in zip(values, partials, strict=True):
            by_axis.setdefault(partial.axis, []).append(builder.select(partial.mask, value, identity(op, value.dtype)))
        folded = ((axis, chain(op, tiles)) for axis, tiles in by_axis.items())
        collapsed = [builder.collapse(op, tile, axis, _NAMES[op]) if axis else tile for axis, tile in folded]
        return further(op, chain(op, collapsed))

    def chain(op: str, values: Sequence[Operand]) -> Operand:
        result = values[0]
        for value in values[1:]:
            result = builder.apply(op, result, value, name=_NAMES[op])
        return result

    values = [partial.state[0] for partial in partials]
    if node.monoid in _NAMES:
        return (fold(node.monoid, values),)
    seconds = [partial.state[1] for partial in partials]
    if node.monoid == "moments":
        counts = [partial.state[2] for partial in partials]
        count = count or fold("add", counts)
        weighted = fold("add", [builder.apply("mul", n, mean) for n, mean in zip(counts, values, strict=True)])
        mean = builder.apply("div", weighted, chain("max", [count, Literal.of(1, count.dtype)]), name="mean")
        offsets = (builder.apply("sub", own, mean, name="offset") for own in values)
        terms = [
            builder.apply("fma", builder.apply("mul", n, offset), offset, squares, name="squares")
            for n, offset, squares in zip(counts, offsets, seconds, strict=True)
        ]
        return mean, fold("add", terms), count
    if node.monoid == "softmax":
        top = chain("max", [fold("max", values), empty_state(node)[0]])
        terms = []
        for value, total in zip(values, seconds, strict=True):
            weight = scalar_op(
                builder, "fast_exp", (builder.apply("sub", value, top, name="shifted"),), top.dtype, "exp"
            )
            terms.append(weight if isinstance(total, Literal) else builder.apply("mul", total, weight))
        return top, fold("add", terms)
    best = fold(node.monoid.removeprefix("arg"), values)
    candidates = []
    for value, position in zip(values, seconds, strict=True):
        is_best, is_nan = builder.apply("eq", value, best, dtype=BOOL), builder.apply("ne", value, value, dtype=BOOL)
        candidates.append(
            builder.select(builder.apply("or", is_best, is_nan), position, identity("min", position.dtype))
        )
    return best, fold("min", candidates)
