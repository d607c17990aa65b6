"""Gives every value that depends on the state the batch as its first dim.

`einsum` puts the heads first, and `matmul` merges the batch with other dims. This follows the batch through all that,
and leaves only products of `[batch, width]` by a matrix.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dnnc.errors import Error
from dnnc.ir.cells.places import Place
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Index, Shape, Size, of, product
from dnnc.ir.graph import (
    Custom,
    Dot,
    Gather,
    Input,
    Iota,
    Map,
    Node,
    Pick,
    Reduce,
    Rule,
    Scan,
    View,
    at,
    dependents,
    operand_index,
    rewrite,
    stated_gradients,
    topological,
)
from dnnc.ir.maps import apply, cast, where
from dnnc.ir.products import dot, transposed
from dnnc.ir.reductions import reduce
from dnnc.ir.views import expand, is_reshape, own_index, replaced, reshape

_KINDS: dict[type[Node], str] = {Dot: "a product", Reduce: "a reduction", View: "a view"}


class MixedRows(Error):
    """`values` names the value that is to blame, then those that come of it."""

    def __init__(self, message: str = "", values: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.values = values


class BatchMover:
    """`states` has, for each, the place of the batch in it, and the same value with the batch in front."""

    def __init__(self, states: Mapping[Node, tuple[Place, Node]]) -> None:
        self._places = {state: place for state, (place, _) in states.items()}
        self._moved = {state: moved for state, (_, moved) in states.items()}
        self._batch = next(iter(self._places.values())).batch

    def place_of(self, root: Node) -> Place | None:
        """None for a value that does not depend on the state."""
        nodes = topological([root], self._places)
        for node in nodes:
            if node not in self._places and any(operand in self._places for operand in node.operands):
                try:
                    self._places[node], self._moved[node] = self._move(node)
                except MixedRows as error:
                    kind, tainted = _KINDS.get(type(node), "an op"), dependents(nodes, [node])
                    values = tuple(x.name for x in nodes if x in tainted)
                    mixing = f"{kind} in a cell must keep the rows of the batch apart"
                    raise MixedRows(error.message if isinstance(node, Gather) else mixing, values) from None
        return self._places.get(root)

    def moved(self, node: Node, place: Place) -> Node:
        """The value, whose batch is to be at `place`, with it in front."""
        found = self.place_of(node)
        if found not in (None, place):
            raise MixedRows("a cell must keep the rows of the batch apart, and in their dim", (node.name,))
        return self._moved[node] if found else place.to_front(node)

    def _move(self, node: Node) -> tuple[Place, Node]:
        if isinstance(node, Scan):
            raise Error("a cell may not hold another scan")
        if isinstance(node, Gather):
            raise MixedRows("a cell may gather only from its inputs and weights, and by them; this reads the state")
        if isinstance(node, Dot) and (other := self._other_form(node)):
            place = self.place_of(other)
            assert place is not None
            return place, self._moved[other]
        place = self._find_place(node)
        shape, operands = place.moved_shape(node.shape), tuple(self._moved.get(x, x) for x in node.operands)
        is_settled = (place.axis, shape) == (0, node.shape) and all(map(self._has_batch_first, node.operands))
        match node:
            case Dot() if not is_settled or node.rank > 2:
                return place, reshape(self._block_product(node, place), shape)
            case Pick():
                return place, reshape(replace(node, shape=operands[0].shape, operands=operands), shape)
            case Custom(rule=rule) if not (is_settled and all(x in self._places for x in node.operands)):
                return place, replace(node, shape=shape, operands=operands, rule=rule and self._moved_rule(node, rule))
            case _ if is_settled:
                return place, replace(node, operands=operands)
            case Map():
                operands = tuple(self._broadcast(x, node.shape, place) for x in node.operands)
                return place, replace(node, shape=shape, operands=operands)
            case Reduce(operands=(source,)):
                axes = tuple(dim + (1 if dim < place.axis else operands[0].rank - source.rank) for dim in node.axes)
                kept = tuple(1 if dim in axes else extent for dim, extent in enumerate(operands[0].shape))
                return place, replace(node, shape=kept, operands=operands, axes=axes)
            case View(operands=(source,)) if not is_reshape(node):
                former = place.former_index(node.shape)
                index, guards = (at(part, node, former) for part in (node.index, node.guards))
                index = self._places[source].moved_index(index)
                return place, replace(node, shape=shape, operands=operands, index=index, guards=guards)
        return place, reshape(operands[0], shape)

    def _has_batch_first(self, node: Node) -> bool:
        return node not in self._places or (self._places[node].axis, self._moved[node].shape) == (0, node.shape)

    def _find_place(self, node: Node) -> Place:
        if self._batch == 1:
            return Place.along(0, node.shape, 1)
        is_stated = isinstance(node, Custom) and node.operands[0] in self._places
        rows = {self._row_read(node, x) for x in node.operands[: 1 if is_stated else None] if x in self._places}
        if len(rows) > 1 or not (place := Place.of(rows.pop(), node.shape, self._batch)):
            raise MixedRows
        return place

    def _row_read(self, node: Node, operand: Node) -> Size:
        """The row that each element of `node` reads. If it reads several, this is over an axis that `node` lacks."""
        reduced = tuple(own_index(operand.shape)[axis] for axis in node.axes) if isinstance(node, Reduce) else ()
        index = operand_index(node, operand, own_index(node.shape), reduced)
        if isinstance(node, Dot):
            index = (*index[:-1], of(Index("depth", operand.shape[-1])))
        return at([self._places[operand].row(operand.shape)], operand, index)[0]

    def _broadcast(self, operand: Node, shape: Shape, place: Place) -> Node:
        """An operand of a value of `shape`, made to have all of the dim that holds the batch, and then moved."""
        if not operand.rank and operand not in self._places:
            return operand
        aligned = (1,) * (len(shape) - operand.rank) + operand.shape
        return self.moved(expand(operand, replaced(aligned, place.axis, *shape[place.axis :][:1])), place)

    def _moved_rule(self, node: Node, rule: Rule) -> Rule:
        """A stated gradient knows its own axes, so it is stated over the former shapes and then moved."""
        formers = [(self._find_place(node), node)] * 2 + [(self._places.get(x), x) for x in node.operands[1:]]

        def moved_rule(*given: Node) -> tuple[Node, ...]:
            pairs = list(zip(formers, given, strict=True))
            stand_ins = [Input(x.dtype, former.shape, ()) if place else x for (place, former), x in pairs]
            placed = {own: (place, x) for own, ((place, _), x) in zip(stand_ins, pairs, strict=True) if place}
            # A weight's gradient is summed over the rows after the loop, so it may mix them.
            restored = {own: place.from_front(x, own.shape) for own, (place, x) in placed.items()}
            mover, gradients = BatchMover(placed), zip(stated_gradients(rule, *stand_ins), formers[2:], strict=False)
            return tuple(
                mover.moved(gradient, place) if place else rewrite([gradient], lambda x: x, restored)[0]
                for gradient, (place, _) in gradients
            )

        return moved_rule

    def _other_form(self, node: Dot) -> Node | None:
        """For a product that is not of the state by matrices that all rows share."""
        a, b = node.operands
        if a not in self._places:
            return transposed(dot(transposed(b), transposed(a), node.precision))
        if b not in self._places:
            axis = self._find_place(node).axis - node.rank
            is_shared = self._batch == 1 or axis == -2 or -axis > b.rank or b.shape[axis] == 1
            # Blocks of one column, as when a matrix state is read by a vector, would be nearly all zeros.
            if is_shared and (node.shape[-1] != 1 or product(node.shape) == self._batch):
                return None
        terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return cast(reshape(reduce("add", terms, [terms.rank - 2]), node.shape), node.dtype)

    def _block_product(self, node: Dot, place: Place) -> Node:
        """A stack of products as one, by a block-diagonal matrix."""
        (a, b), stack = node.operands, node.shape[:-1]
        depth, width = b.shape[-2:]
        blocks = replaced(stack, place.axis, place.outer * place.inner)
        count = product(blocks)
        left = reshape(self.moved(expand(a, (*stack, depth)), place), (self._batch, count * depth))
        shape = (count * depth, count * width)
        repeated = expand(reshape(b, (*b.shape[:-2], 1, depth, 1, width)), (*blocks, depth, count, width))
        row, column = own_index(shape)
        is_inside = apply("eq", Iota(S32, shape, (), row // depth - column // width), 0)
        matrix = reshape(b, shape) if count == 1 else cast(where(is_inside, reshape(repeated, shape), 0), b.dtype)
        return dot(left, matrix, node.precision)
