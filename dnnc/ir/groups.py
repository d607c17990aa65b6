"""A fused group: the part of a graph that one loop nest computes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dnnc.ir.expr import Index, Shape, Size, indices, locate, of
from dnnc.ir.graph import Blend, Dot, Node, Reduce, Scan, Scatter, operand_index, topological


class Element(NamedTuple):
    """A node at an index over a group's axes."""

    node: Node
    at: Shape

    @property
    def reduce(self) -> Reduce:
        assert isinstance(self.node, Reduce)
        return self.node

    @property
    def dot(self) -> Dot:
        assert isinstance(self.node, Dot)
        return self.node


@dataclass(eq=False)
class Group:
    """The nest runs over the `kept` axes. Inside, each reduction and each write runs over at most one inner space.

    Inner spaces of equal shape are one space, which is how softmax's sum and its result come to share a row.
    """

    axes: tuple[Index, ...]
    """Those of the first write."""
    kept: tuple[Index, ...]
    spaces: dict[Shape, tuple[Index, ...]] = field(default_factory=dict)
    windows: list[Index] = field(default_factory=list)
    """The offsets of sliding reductions, which each element runs over by itself."""
    lookups: dict[Index, Shape] = field(default_factory=dict)
    """The positions that are data, each with the index at which it is read."""
    matrix: tuple[tuple[Index, ...], ...] = ()
    """If it has products, which of its axes are their stack, their rows and their columns. It then has no spaces."""
    copies: tuple[Index, ...] = ()
    """Short axes that its products do not depend on, so that a tile is written several times."""
    depths: dict[Size, Index] = field(default_factory=dict)
    """The axes that products sum over, by extent."""
    products: list[Element] = field(default_factory=list)
    scores: dict[Element, Index] = field(default_factory=dict)
    """The products inside its blends' left factors, with the axes that they sum over."""
    writes: list[Element] = field(default_factory=list)
    reductions: list[Element] = field(default_factory=list)
    reads: list[Element] = field(default_factory=list)
    parts: tuple[Group, ...] = ()
    """If it was joined from two for the sake of a read that they share: those, in an order in which they can run."""
    guest: Group | None = None
    """One of them, over the same axes, if it keeps other ones. Its reductions are not among `reductions`."""

    @property
    def host(self) -> Group:
        """What it is without its guest."""
        return next(part for part in self.parts if part is not self.guest) if self.guest else self

    @property
    def scans(self) -> list[Scan]:
        """Those that it runs: none, one, or two side by side."""
        return list({x: None for write in self.writes for x in write.node.operands if isinstance(x, Scan)})

    @property
    def sweep(self) -> Index | None:
        """The axis that its products sum over, if they are blends."""
        return next(iter(self.depths.values())) if self.products and isinstance(self.products[0].node, Blend) else None

    @property
    def scatters(self) -> bool:
        return bool(self.writes) and isinstance(self.writes[0].node, Scatter)

    def apart(self) -> list[Group]:
        """Its parts, or a group for each of its scans."""
        if self.parts:
            return list(self.parts)
        groups = [replace(self, writes=[w for w in self.writes if scan in w.node.operands]) for scan in self.scans]
        for group in groups:
            used = set(group.nodes())
            group.reads = [read for read in self.reads if read.node in used]
        return groups

    def renamed(self, names: Mapping[Index, Index]) -> Group:
        """One without products, windows or lookups, over other axes."""
        bindings = {old: of(new) for old, new in names.items()}

        def band(axes: Iterable[Index]) -> tuple[Index, ...]:
            return tuple(names[axis] for axis in axes)

        def moved(elements: Iterable[Element]) -> list[Element]:
            return [Element(node, locate(at, bindings)) for node, at in elements]

        return replace(
            self,
            axes=band(self.axes),
            kept=band(self.kept),
            spaces={shape: band(space) for shape, space in self.spaces.items()},
            writes=moved(self.writes),
            reductions=moved(self.reductions),
            reads=moved(self.reads),
        )

    def nodes(self) -> list[Node]:
        """What it reads and computes, operands first."""
        return topological((write.node for write in self.writes), {read.node for read in self.reads})

    def space_of(self, element: Element) -> tuple[Index, ...]:
        """The inner axes that a reduction or a write runs over."""
        if isinstance(element.node, Reduce):
            return self.spaces[without_ones(element.node.extents)]
        return next((space for space in self.spaces.values() if space and indices(*element.at) >= set(space)), ())

    def reduced_index(self, node: Reduce) -> Shape:
        return spread((self.sweep,) if self.sweep else self.spaces[without_ones(node.extents)], node.extents)

    def factors(self, product: Element) -> tuple[Element, Element]:
        (left, right), (*stack, row, column) = product.node.operands, product.at
        depth = of(self.scores.get(product) or self.depths[left.shape[-1]])
        return (
            Element(left, operand_index(product.node, left, (*stack, row, depth))),
            Element(right, operand_index(product.node, right, (*stack, depth, column))),
        )

    def reduced_element(self, reduction: Element) -> Element:
        """What a reduction reads, over its inner space."""
        node = reduction.reduce
        return Element(node.operands[0], operand_index(node, node.operands[0], reduction.at, self.reduced_index(node)))


def without_ones(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def spread(axes: tuple[Index, ...], shape: Shape) -> Shape:
    """An index into `shape` with one of the axes for each dim that is longer than 1."""
    remaining = iter(axes)
    return tuple(0 if extent == 1 else of(next(remaining)) for extent in shape)
