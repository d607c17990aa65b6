"""Whether a node can be computed at the indices at which a group wants it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnc.ir import expr
from dnnc.ir.expr import Digit, Index, Shape, Size, has_digits, indices, is_nonnegative, of, product
from dnnc.ir.graph import Blend, Dot, Node, Reduce, Window
from dnnc.ir.groups import Group
from dnnc.ir.products import running_softmax

MOST_REPEATS = 4
_MOST_PRODUCTS = 4
_MOST_COPIES = 16
_LONGEST_HELD_ROW = 1 << 16
_LIKELY_DIM = 128


class Use(NamedTuple):
    group: Group
    at: Shape


def can_multiply(node: Node, use: Use) -> bool:
    """Whether the group wants no element of the node twice, and has no rows to reduce."""
    axes = set(use.group.axes).difference(use.group.copies)
    spans_group = not use.group.spaces and indices(*use.at) == axes
    return spans_group and is_nonnegative(product(node.shape) - product(axis.extent for axis in axes))


def agree_on_a_matrix(node: Dot, uses: Sequence[Use]) -> bool:
    group = uses[0].group
    matrix = group.matrix or matrix_axes(uses[0])
    is_partition = sum(map(len, matrix)) + len(group.copies) == len(group.axes)
    if isinstance(node, Blend) and group.products:
        is_alike = group.sweep and group.sweep.extent == node.operands[0].shape[-1] and not running_softmax(node)
        is_alike = is_alike and not any(running_softmax(other.dot) for other in group.products)
    else:
        is_alike = not group.sweep and not (isinstance(node, Blend) and (uses[1:] or group.copies))
    has_room = len(uses) <= MOST_REPEATS and len(group.products) < _MOST_PRODUCTS
    return bool(is_partition and is_alike and has_room) and all(matrix_axes(use) == matrix for use in uses)


def matrix_axes(use: Use) -> tuple[tuple[Index, ...], ...]:
    """The group's axes that are a product's stack, its rows and its columns."""
    parts = indices(*use.at[:-2]), indices(use.at[-2]), indices(use.at[-1])
    return tuple(tuple(axis for axis in use.group.axes if axis in part) for part in parts)


def is_once_a_column(use: Use) -> bool:
    """Of a blend's scores."""
    group, axes = use.group, indices(*use.at)
    return group.sweep in axes and axes <= {group.sweep, *group.matrix[0]}


def is_a_tile_of_scores(use: Use) -> bool:
    """Whether a blend wants a product with one side along its rows, and the other along its sweep."""
    (stack, rows, _), sides = use.group.matrix, (indices(use.at[-2]), indices(use.at[-1]))
    swept, other = sides if use.group.sweep in sides[0] else sides[::-1]
    return swept == {use.group.sweep} and other <= {*stack, *rows} and indices(*use.at[:-2]) <= set(stack)


def keep_only(use: Use) -> None:
    """The first value that a group needs once a row says what its rows are."""
    group, used = use.group, indices(*use.at)
    if not group.spaces and not group.matrix and (inner := tuple(axis for axis in group.axes if axis not in used)):
        group.kept = tuple(axis for axis in group.axes if axis in used)
        group.spaces[tuple(axis.extent for axis in inner)] = inner


def are_once_a_row(node: Reduce, uses: Sequence[Use]) -> bool:
    """Of one group."""
    group, used = uses[0].group, indices(*uses[0].at)
    if group.sweep:
        return len(uses) == 1 and running_softmax(group.products[0].dot) is node
    spans_rows = used == set(group.kept) if group.spaces else used <= set(group.axes)
    is_whole = product(axis.extent for axis in used) == product(node.shape)
    are_alike = all(indices(*use.at) == used and (is_whole or not has_digits(*use.at)) for use in uses)
    return spans_rows and are_alike and not group.matrix and not group.scatters


def visits_once(node: Node, use: Use, may_set_rows: bool) -> bool:
    """Whether the group computes every element of the node, each in one place, so that it can store it in passing."""
    group, axes = use.group, indices(*use.at)
    if not is_one_to_one(node, use.at) or group.scatters:
        return False
    if group.sweep and isinstance(node, Reduce) and not isinstance(node, Window):
        return True
    if may_set_rows and axes <= set(group.axes):
        keep_only(use)
    return any(axes == {*group.kept, *space} for space in [(), *group.spaces.values()])


def is_one_to_one(node: Node, index: Shape) -> bool:
    """Whether the axes in the index are the digits of the node's row-major position."""
    if expr.range_conditions(index, node.shape):
        return False
    position, axes, step = expr.flatten(index, node.shape), indices(*index), product(())
    while axes:
        moves = (axis for axis in axes if axis not in indices(position - step * of(axis)))
        if (axis := next(moves, None)) is None:
            return False
        position, axes, step = position - step * of(axis), axes - {axis}, step * axis.extent
    return position == 0 and step == product(node.shape)


def is_walked_twice(use: Use) -> bool:
    """Whether it lies along rows that are measured and then written, and are too long to stay in registers."""
    group, used = use.group, indices(*use.at)
    space = group.space_of(group.writes[0])
    is_long = likely_size(axis.extent for axis in space) > _LONGEST_HELD_ROW
    return bool(group.reductions) and used.issuperset(space) and is_long


def likely_size(extents: Iterable[Size]) -> int:
    """The passes do not know a call's sizes."""
    size = product(extents)
    return expr.evaluate(size, dict.fromkeys(expr.symbols(size), _LIKELY_DIM))


def window_repeats(use: Use) -> int:
    return int(product(axis.extent for axis in indices(*use.at) if axis in use.group.windows))


def factored(uses: Sequence[Use], may_overshoot: bool) -> tuple[dict[Index, Size], list[Use]]:
    """Cuts each axis that the uses divide in two. Gives the former axes by the new, and the uses of a new group."""
    group, sizes = uses[0].group, dict[Index, Size]()
    for digit in (atom for use in uses for i in use.at for atoms in expr.terms(i) for atom in atoms):
        if isinstance(digit, Digit) and isinstance(axis := expr.only_atom(digit.base), Index) and axis in group.axes:
            size = digit.divisor if digit.divisor != 1 else digit.modulus or 1
            if may_overshoot or expr.exact_quotient(axis.extent, size):
                sizes.setdefault(axis, size)
    parts = {
        axis: (Index(f"{axis.name}h", expr.ceildiv(axis.extent, size)), Index(f"{axis.name}l", size))
        for axis, size in sizes.items()
    }
    bindings = {axis: of(high) * low.extent + of(low) for axis, (high, low) in parts.items()}
    axes = tuple(part for axis in group.axes for part in parts.get(axis, [axis]) if part.extent != 1)
    places = [expr.locate(use.at, bindings) for use in uses]
    copies = tuple(low for _, low in parts.values() if may_overshoot and low not in indices(*places[0]))
    is_few = isinstance(count := product(axis.extent for axis in copies), int) and count <= _MOST_COPIES
    trial = replace(group, axes=axes, kept=axes, copies=copies if is_few else ())
    return bindings, [Use(trial, at) for at in places]
