"""What a block does with a tile of rows: it measures them, merges the results of others, and writes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dnnc.ir import expr
from dnnc.ir.expr import Size, locate
from dnnc.ir.graph import Node, dependents
from dnnc.ir.groups import Element, Group
from dnnc.lowering import monoids
from dnnc.lowering.emitter import Emitter, Point
from dnnc.lowering.monoids import State
from dnnc.lowering.region import Band, Region
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.cover import Cover, divides_each_element
from dnnc.lowering.schedules.walk import Chunk, Walk, ragged_start
from dnnc.lowering.target import GUESSES_FIRST_AXIS, Buffer, next_power_of_two

MERGE_TILE = 4096


def lanes_are_kept(region: Region) -> bool:
    """Whether memory runs along a kept axis, as in a column sum, rather than along a reduced one."""
    return region.fastest(region.leader) in region.kept


def stages(region: Region) -> list[list[Element]]:
    reductions = {element.node for element in region.group.reductions}
    depth: dict[Node, int] = {}
    for node in region.group.nodes():
        depth[node] = max((depth.get(operand, 0) for operand in node.operands), default=0) + (node in reductions)
    levels = sorted({depth[node] for node in reductions})
    return [[element for element in region.group.reductions if depth[element.node] == level] for level in levels]


def writes_rows(region: Region) -> bool:
    return any(region.group.space_of(write) for write in region.group.writes)


def writes_last(region: Region) -> bool:
    """Whether rows take a pass of their own. Those that wait for no reduction are written as they are measured."""
    group = region.group
    if len(group.spaces) > 1 or len(stages(region)) != 1:
        return writes_rows(region)
    waiting = dependents(group.nodes(), (element.node for element in group.reductions))
    return any(group.space_of(write) and write.node in waiting for write in group.writes)


def covers(region: Region, config: Config) -> tuple[Cover, dict[Band, Cover]]:
    """Of the rows, and of each inner space."""
    is_column = config.schedule == "column"
    inner = {
        band: Cover.of(region, band, min(config.lanes[1], next_power_of_two(region.most(band))), not is_column)
        for band in region.spaces.values()
    }
    return Cover.of(region, region.kept, config.lanes[0], is_column), inner


def shows_contiguity(region: Region, config: Config) -> bool:
    """Whether the addresses along a tile's lanes are plainly consecutive."""
    rows, inner = covers(region, config)
    walked = [(region.kept, rows)] if config.schedule == "column" else inner.items()
    is_divided = any(divides_each_element(band) and cover.lines == 1 for band, cover in walked)
    axis = region.fastest(region.leader)
    return not is_divided and (axis is None or region.stride(region.leader, axis) == 1)


def state_size(reductions: Sequence[Element]) -> int:
    return sum(len(monoids.empty_state(element.reduce)) for element in reductions)


def lift(emitter: Emitter, group: Group, reduction: Element, point: Point) -> State:
    """The state of the one element that a reduction has at the point."""
    node, x = reduction.reduce, emitter.value(group.reduced_element(reduction), point)
    return monoids.lift(emitter.builder, node, x, expr.flatten(locate(group.reduced_index(node), point), node.extents))


@dataclass(frozen=True)
class RowTile:
    """A tile of rows, and which of their pieces a block has."""

    index: Size
    piece: Size
    pieces: Size


class Block:
    def __init__(self, region: Region, config: Config, may_be_ragged: bool = True) -> None:
        self.region, self.config, self.may_be_ragged = region, config, may_be_ragged and config.lanes[0] == 1
        self.writes_last = writes_last(region)
        self.emitter = region.emitter()
        self.builder = builder = self.emitter.builder
        self.row_cover, self.covers = covers(region, config)
        self.tiles = self.row_cover.tiles
        # The axis that memory runs along comes last, unless Triton cannot see that and would guess the first.
        is_swapped = GUESSES_FIRST_AXIS and not shows_contiguity(region, config)
        self.row_axis = builder.axis(config.lanes[0], tier=(config.schedule == "column") != is_swapped)
        self.axes = {band: builder.axis(cover.lanes) for band, cover in self.covers.items()}
        self.edge_axis = builder.axis(Walk.edge_lanes(region))

    def rows(self, tile: Size, piece: Size = 0, pieces: Size = 1) -> RowTile:
        return RowTile(self.row_cover.position(self.builder, "row", tile, self.row_axis), piece, pieces)

    def measure(self, stage: Sequence[Element], rows: RowTile) -> dict[Element, State]:
        """The states of a stage's reductions over this block's piece."""
        states: dict[Element, State] = {}
        for space in self.region.spaces:
            if elements := [element for element in stage if self.region.group.space_of(element) == space]:
                states |= self.accumulate(self.region.group, elements, rows, space)
        return states

    def accumulate(self, group: Group, elements: Sequence[Element], rows: RowTile, space: Band) -> dict[Element, State]:
        """Walks one space, for reductions of a group that has the same axes."""
        band = self.region.spaces[space]

        def state_at(element: Element, position: Size) -> State:
            return lift(self.emitter, group, element, self.point(rows, band, position))

        def visit(chunks: Sequence[Chunk]) -> None:
            if not self.writes_last:
                self._write(rows, space, chunks)

        return self.walk(rows, band).accumulate(elements, self.builder.index(rows.index).axes, state_at, True, visit)

    def merge(self, element: Element, partials: Sequence[Buffer], rows: RowTile) -> State:
        builder, pieces = self.builder, int(partials[0].shape[1])
        cover = Cover(min(next_power_of_two(pieces), max(MERGE_TILE // self.config.lanes[0], 1)), pieces)

        def load(_: Element, piece: Size) -> State:
            return tuple(builder.load(builder.address(buffer, (rows.index, piece))) for buffer in partials)

        return Walk(builder, cover, builder.axis(cover.lanes)).accumulate(
            [element], builder.index(rows.index).axes, load
        )[element]

    def prefetch(self, rows: RowTile, are_small: bool = False) -> None:
        """Starts the large loads of a piece, or the others, to be in flight during whatever comes before their use."""
        for space, band in self.region.spaces.items():
            walk = self.walk(rows, band)
            for position, _ in walk.chunks(0) + walk.edges():
                for read in self.region.group.reads:
                    axes, every = expr.indices(*read.at), {*self.region.group.kept, *space}
                    if axes < every if are_small else axes == every:
                        self.emitter.value(read, self.point(rows, band, position))

    def finish(self, rows: RowTile, conditions: Sequence[Size] = ()) -> None:
        region, builder = self.region, self.builder
        for space, band in region.spaces.items() if self.writes_last else ():
            if space and any(region.group.space_of(write) == space for write in region.group.writes):
                walk = self.walk(rows, band)
                if walk.is_resident:
                    self._write(rows, space, walk.chunks(0) + walk.edges(), conditions)
                    continue
                with builder.loop(walk.steps) as (step, _):
                    self._write(rows, space, walk.chunks(step), conditions)
                self._write(rows, space, walk.edges(), conditions)
        once_a_row = region.writes((), [region.point_at(region.kept, rows.index)])
        is_first = expr.open_conditions([-rows.piece])
        self.emitter.write(once_a_row, (*conditions, *builder.validity(rows.index), *is_first))

    def walk(self, rows: RowTile, band: Band) -> Walk:
        start = ragged_start(self.region, band) if self.may_be_ragged and self.axes[band] else None
        if start is not None:
            (start,) = locate((start,), self.region.positions(self.region.kept, rows.index))
        edge = None if start is None else (start, self.edge_axis)
        return Walk(
            self.builder, self.covers[band], self.axes[band], self.config.unroll[0], rows.piece, rows.pieces, edge
        )

    def point(self, rows: RowTile, band: Band, position: Size) -> Point:
        return {**self.region.point_at(self.region.kept, rows.index), **self.region.point_at(band, position)}

    def _write(self, rows: RowTile, space: Band, chunks: Sequence[Chunk], conditions: Sequence[Size] = ()) -> None:
        points = [self.point(rows, self.region.spaces[space], at) for at, _ in chunks]
        writes = self.region.writes(space, points) if space else []
        self.emitter.write(writes, (*conditions, *self.builder.validity(rows.index)))
