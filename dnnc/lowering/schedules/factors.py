"""Computes a tile of a product's factor, with loads that Triton can start several steps ahead.

Those move at least four bytes a thread. Any other load in the loop waits behind all that are in flight.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnc.ir import expr
from dnnc.ir.dtypes import BF16, F16, S8, S32, U8
from dnnc.ir.expr import Index, Size, locate
from dnnc.ir.graph import Iota, Map, Node, View, at, guards_at, operand_index
from dnnc.ir.groups import Element, Group
from dnnc.ir.products import parts_of
from dnnc.lowering.emitter import Emitter, Point
from dnnc.lowering.kernel import Axis, Literal, Operand, Value, joint_axes

WORD_BYTES = 4


class Side(NamedTuple):
    """Of a tile: `position` is a variable for `start` plus the lanes of `axis`."""

    position: Size
    start: Size
    axis: Axis


def factor_tile(emitter: Emitter, factor: Element, point: Point, line: Side, depth: Side) -> Operand:
    for element in parts_of(factor, emitter.buffers):
        if element.node in emitter.buffers:
            value = _from_word(emitter, element, point, depth)
        elif isinstance(element.node, View):
            value = _padded(emitter, element, point) if element is factor else None
        else:
            value = _from_bytes(emitter, element, point, (line, depth))
        if value is not None and element is factor:
            return value
        if value is not None:
            emitter.reduced[element] = (value,)
    tile = emitter.value(factor, point)
    emitter.reduced.clear()
    return tile


def is_zero_filled(node: Node, loaded: Container[Node]) -> bool:
    """Whether it is only views of a buffer, with zeros for padding."""
    while isinstance(node, View) and node not in loaded and node.fill == 0:
        (node,) = node.operands
    return node in loaded


def are_one_sum(group: Group) -> bool:
    """Whether its products, of plain 16-bit factors, are only added to each other. They can then share their total."""
    nodes, loaded, dots = group.nodes(), {x.node for x in group.reads}, {x.node for x in group.products}
    factors = [factor.node for product in group.products for factor in group.factors(product)]
    is_plain = all(x.dtype.bits == 16 and is_zero_filled(x, loaded) for x in factors)
    if not is_plain or not 1 < len(dots) == len(group.products):
        return False
    readers = Counter(
        [*(x for node in nodes if node not in loaded for x in node.operands), *(x.node for x in group.writes)]
    )
    terms = {dot: {dot} for dot in dots}
    for node in nodes:
        if (isinstance(node, View) and not node.guards) or (isinstance(node, Map) and node.op == "add"):
            terms[node] = set().union(*(terms.get(x, ()) for x in node.operands if readers[x] == 1))
    return dots in terms.values()


def slides(factor: Element, loaded: Container[Node], depth: Index) -> bool:
    """Whether its depth runs over the taps of a window."""
    reads = (part.at for part in parts_of(factor, loaded) if part.node in loaded)
    return any({depth} < expr.indices(i) for index in reads for i in index)


def _padded(emitter: Emitter, factor: Element, point: Point) -> Operand | None:
    """All the guards become the load's mask, so that the tile need not pass through registers."""
    node, index, guards = factor.node, locate(factor.at, point), list[Size]()
    if not is_zero_filled(node, emitter.buffers):
        return None
    while isinstance(node, View) and node not in emitter.buffers:
        guards += guards_at(node, index)
        node, index = node.operands[0], operand_index(node, node.operands[0], index)
    if not guards:
        return None
    tile = emitter.builder.load(emitter.builder.address(emitter.buffers[node], index, guards))
    return tile if emitter.builder.load_as_zero(tile, guards) else None


def _from_word(emitter: Emitter, read: Element, point: Point, depth: Side) -> Operand | None:
    """What is the same all along a step, such as a group's scale, is loaded once; if narrow, in the word around it."""
    builder, buffer, index = emitter.builder, emitter.buffers[read.node], locate(read.at, point)
    lane = builder.lanes(depth.axis)
    shared = locate(index, dict.fromkeys(expr.indices(depth.position), depth.start + lane))
    if shared == index or expr.indices(lane) & expr.indices(*shared):
        return None
    address, together = builder.address(buffer, shared), WORD_BYTES // buffer.dtype.itemsize
    if buffer.dtype not in (F16, BF16, S8, U8) or not buffer.aligned or address.alignment % together:
        return builder.load(address)
    place = address.displacement % together
    word = replace(address, displacement=address.displacement - place)
    like = Value(buffer.name, buffer.dtype, joint_axes(address.operands))
    return builder.call("load_from_word", word, address.mask, place, like=[like])[0]


def _from_bytes(emitter: Emitter, element: Element, point: Point, sides: Sequence[Side]) -> Operand | None:
    """Neighbouring 4-bit values come from a tile of bytes that is half as long."""
    builder, (node, index) = emitter.builder, element
    match node:
        case Map(op="shift_right", operands=(stored, Iota() as shift)):
            (bits,) = locate(at([shift.value], shift, operand_index(node, shift, index)), point)
            source = Element(stored, operand_index(node, stored, index))
        case _:
            return None
    for position, start, axis in sides:
        if bits == position % 2 * 4 and isinstance(variable := expr.only_atom(position), Index):
            half = replace(axis, size=axis.size // 2)
            pair = builder.variable("pair", start // 2 + builder.lanes(half), expr.ceildiv(variable.extent, 2))
            even, odd = ({a: expr.substitute(i, {variable: 2 * pair + n}) for a, i in point.items()} for n in (0, 1))
            if locate(source.at, even) == locate(source.at, odd) and half in (low := emitter.value(source, even)).axes:
                high = builder.apply("shift_right", low, Literal.of(4, S32), name="high")
                like = Value("nibbles", S32, tuple(axis if other == half else other for other in low.axes))
                return builder.call("interleave", low, high, low.axes.index(half), like=[like])[0]
    return None
