"""The loop nest that the row and the column schedule share.

A block takes a tile of rows. Reductions that do not depend on each other form a stage and share a pass over the
rows; a last pass writes the results. A row that fits in one step stays in registers through all of them.

A long row is cut into pieces. Either each stage is a kernel that leaves partial results to the next, or, lagged,
one kernel measures a piece and then finishes an earlier one, which is still in the L2 cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dnnc.ir import expr
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Size, locate
from dnnc.ir.graph import Node
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.emitter import Point
from dnnc.lowering.kernel import Kernel
from dnnc.lowering.monoids import Partial, State
from dnnc.lowering.region import Band, Region
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.cover import Cover, divides_each_element
from dnnc.lowering.schedules.walk import Chunk, Walk, ragged_start
from dnnc.lowering.target import GUESSES_FIRST_AXIS, Buffer, next_power_of_two

_MERGE_TILE = 4096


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


def build(region: Region, config: Config) -> list[Kernel]:
    if config.lag:
        return [_lagged(region, config)]
    if config.pieces > 1:
        return list(_split(region, config))
    block = _Block(region, config)
    rows = block.rows(block.builder.block_id(block.tiles))
    for stage in stages(region):
        block.emitter.reduced |= block.measure(stage, rows)
    block.finish(rows)
    return [block.builder.finish(f"{region.name}_{config.schedule}", block.tiles, config.warps)]


def _split(region: Region, config: Config) -> Iterator[Kernel]:
    shape, order = (region.extent(region.kept), config.pieces), (1, 0) if config.schedule == "column" else (0, 1)
    partials: dict[Element, list[Buffer]] = {}
    earlier: list[list[Element]] = []
    for stage in [*stages(region), None]:
        is_only_merging = stage is None and not writes_rows(region)
        own = _merging_config(config) if is_only_merging else config
        block = _Block(region, own)
        builder, blocks = block.builder, block.tiles * own.pieces
        grid = (block.tiles, own.pieces)
        position = expr.unflatten(builder.block_id(blocks), [grid[dim] for dim in order])
        rows = block.rows(position[order.index(0)], position[order.index(1)], own.pieces)
        for element in (element for done in earlier for element in done):
            block.emitter.reduced[element] = block.merge(element, partials[element], rows)
        if stage is None:
            block.finish(rows)
        else:
            for element, state in block.measure(stage, rows).items():
                partials[element] = [Buffer.dense("partial", part.dtype, shape, order) for part in state]
                for buffer, part in zip(partials[element], state, strict=True):
                    builder.store(builder.address(buffer, (rows.index, rows.piece)), part)
            earlier.append(stage)
        yield builder.finish(f"{region.name}_{config.schedule}_{'partial' if stage else 'finish'}", blocks, own.warps)


def _merging_config(config: Config) -> Config:
    """Few rows a block, so that the partial results are read in one step by many blocks."""
    rows = min(config.lanes[0], max(_MERGE_TILE // 2 // next_power_of_two(config.pieces), 8))
    return Config(config.schedule, 4, (rows, 1), (1,))


def _lagged(region: Region, config: Config) -> Kernel:
    (stage,) = stages(region)
    block = _Block(region, config)
    builder, emitter = block.builder, block.emitter
    pieces = expr.ceildiv(
        max((cover.tiles for cover in block.covers.values()), key=region.buckets.most), config.unroll[0]
    )
    total, lag = block.tiles * pieces, pieces + config.lag
    width = next_power_of_two(state_size(stage))
    scratch = replace(Buffer.dense("partial", S32, (total + 1, width)), zeroed=True)
    ticket = builder.block_id(total + lag, builder.address(scratch, (total, 0)))
    early, late = (builder.variable(name, at, total) for name, at in (("early", ticket), ("late", ticket - lag)))
    measured, finished = (block.rows(at // pieces, at % pieces, pieces) for at in (early, late))

    for rows, eviction in ((measured, "evict_last"), (finished, "evict_first")):
        builder.eviction = eviction
        block.prefetch(rows)
    builder.eviction = ""
    parts = [part for state in block.measure(stage, measured).values() for part in state]
    builder.publish(builder.address(scratch, (early, 0)), parts + parts[:1] * (width - len(parts)))

    # A tile with fewer lanes than threads is copied across warps. Each would poll by itself, and only one be heard.
    axis = builder.axis(max(next_power_of_two(region.buckets.most(pieces)), config.threads))
    peer = builder.variable("peer", builder.lanes(axis), pieces)
    address = builder.address(scratch, (late // pieces * pieces + peer, 0), builder.validity(late))
    for element, state in monoids.deal(stage, builder.receive(address, width)):
        partial = Partial(state, builder.valid(peer), axis)
        emitter.reduced[element] = monoids.combine(builder, element.reduce, [partial])
    builder.eviction = "evict_first"
    block.finish(finished, builder.validity(late))
    return builder.finish(f"{region.name}_row_lagged", total + lag, config.warps)


@dataclass(frozen=True)
class _Rows:
    """A tile of rows, and which of their pieces a block has."""

    index: Size
    piece: Size
    pieces: Size


class _Block:
    def __init__(self, region: Region, config: Config) -> None:
        self.region, self.config = region, config
        self.emitter = region.emitter()
        self.builder = builder = self.emitter.builder
        self.row_cover, self.covers = covers(region, config)
        self.tiles = self.row_cover.tiles
        # The axis that memory runs along comes last, unless Triton cannot see that and would guess the first.
        is_swapped = GUESSES_FIRST_AXIS and not shows_contiguity(region, config)
        self.row_axis = builder.axis(config.lanes[0], tier=(config.schedule == "column") != is_swapped)
        self.axes = {band: builder.axis(cover.lanes) for band, cover in self.covers.items()}
        self.edge_axis = builder.axis(Walk.edge_lanes(region))

    def rows(self, tile: Size, piece: Size = 0, pieces: Size = 1) -> _Rows:
        return _Rows(self.row_cover.position(self.builder, "row", tile, self.row_axis), piece, pieces)

    def measure(self, stage: Sequence[Element], rows: _Rows) -> dict[Element, State]:
        """The states of a stage's reductions over this block's piece."""
        states: dict[Element, State] = {}
        for space, band in self.region.spaces.items():
            elements = [element for element in stage if self.region.group.space_of(element) == space]

            def lift(element: Element, position: Size, band: Band = band) -> State:
                group, node, point = self.region.group, element.reduce, self._point(rows, band, position)
                x = self.emitter.value(group.reduced_element(element), point)
                return monoids.lift(
                    self.builder, node, x, expr.flatten(locate(group.reduced_index(node), point), node.extents)
                )

            if elements:
                states |= self._walk(rows, band).accumulate(elements, self.builder.index(rows.index).axes, lift)
        return states

    def merge(self, element: Element, partials: Sequence[Buffer], rows: _Rows) -> State:
        builder, pieces = self.builder, int(partials[0].shape[1])
        cover = Cover(min(next_power_of_two(pieces), max(_MERGE_TILE // self.config.lanes[0], 1)), pieces)

        def load(_: Element, piece: Size) -> State:
            return tuple(builder.load(builder.address(buffer, (rows.index, piece))) for buffer in partials)

        return Walk(builder, cover, builder.axis(cover.lanes)).accumulate(
            [element], builder.index(rows.index).axes, load
        )[element]

    def prefetch(self, rows: _Rows) -> None:
        """Starts the loads of a piece, so that they are in flight during whatever comes before their use."""
        for space, band in self.region.spaces.items():
            walk = self._walk(rows, band)
            for position, _ in walk.chunks(0) + walk.edges():
                for read in self.region.group.reads:
                    axes = expr.indices(*read.at)
                    if axes == {*self.region.group.kept, *space}:
                        self.emitter.value(read, self._point(rows, band, position))

    def finish(self, rows: _Rows, conditions: Sequence[Size] = ()) -> None:
        region, builder = self.region, self.builder
        conditions = (*conditions, *builder.validity(rows.index))

        def write(space: Band, chunks: Sequence[Chunk]) -> None:
            points = [self._point(rows, region.spaces[space], at) for at, _ in chunks]
            self.emitter.write(region.writes(space, points), conditions)

        for space, band in region.spaces.items():
            if space and any(region.group.space_of(write) == space for write in region.group.writes):
                walk = self._walk(rows, band)
                if walk.is_resident:
                    write(space, walk.chunks(0) + walk.edges())
                    continue
                with builder.loop(walk.steps) as (step, _):
                    write(space, walk.chunks(step))
                write(space, walk.edges())
        once_a_row = region.writes((), [region.point_at(region.kept, rows.index)])
        self.emitter.write(once_a_row, (*conditions, *expr.open_conditions([-rows.piece])))

    def _walk(self, rows: _Rows, band: Band) -> Walk:
        start = ragged_start(self.region, band) if self.config.lanes[0] == 1 and self.axes[band] else None
        if start is not None:
            (start,) = locate((start,), self.region.positions(self.region.kept, rows.index))
        edge = None if start is None else (start, self.edge_axis)
        return Walk(
            self.builder, self.covers[band], self.axes[band], self.config.unroll[0], rows.piece, rows.pieces, edge
        )

    def _point(self, rows: _Rows, band: Band, position: Size) -> Point:
        return {**self.region.point_at(self.region.kept, rows.index), **self.region.point_at(band, position)}
