"""Rows in three phases: many blocks measure pieces, a few merge what they found, and many write the pieces.

It serves rows whose results are too many for every block to merge, as when lanes lie along the channels of a batch
norm. Inner axes that lie among the kept ones, as a group's channels do, count as kept until the merge. That leaves one
value for each lane, so a writing block does no more than load a few.

Each phase is a kernel; or, lagged, a job in one kernel, which writes a cohort of rows while that is still in L2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dnnc.ir import expr
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Index, Size
from dnnc.ir.graph import Const, operand_index
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.kernel import Kernel, joint_axes
from dnnc.lowering.monoids import Partial, State
from dnnc.lowering.region import Access, Band, Region
from dnnc.lowering.schedules.block import MERGE_TILE, Block, RowTile, covers, lift, stages, writes_last
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.handover import Handover
from dnnc.lowering.target import Buffer, next_power_of_two

_MOST_INNER = 256
_LINE_WORDS = 32


@dataclass(frozen=True)
class Phased(Config):
    """`pieces` counts for measuring alone, and `lag` is in cohorts."""

    merged: int = 1
    """How many rows a merging block takes."""

    def __str__(self) -> str:
        return f"{super().__str__()} merged={self.merged}"


class _Lanes(Region):
    def _may_divide(self, access: Access) -> bool:
        return access.elements * 4 <= max(other.elements for other in self.accesses)


class Phases:
    """How a region falls into them."""

    def __init__(self, region: Region, inner: Band) -> None:
        group, self.region, self.inner = region.group, region, inner
        self.space = tuple(axis for axis in max(group.spaces.values(), key=len) if axis not in inner)
        wide = [write for write in group.writes if expr.indices(*write.at).intersection(self.space)]
        self.narrow = [write for write in group.writes if write not in wide]
        spaces = {tuple(axis.extent for axis in self.space): self.space}
        own = replace(group, kept=group.kept + inner, spaces=spaces, writes=wide, reductions=[], parts=(), guest=None)
        self.lanes = _Lanes(region.name, own, region.buffers, region.buckets, region.target)
        """The region as the first and the last phase walk it."""
        self.axes = self.lanes.unmerged[self.lanes.kept]
        self.width = region.most(inner)

    @staticmethod
    def of(region: Region) -> Phases | None:
        group = region.group
        if group.windows or group.lookups or not writes_last(region) or not group.kept:
            return None
        space = max(group.spaces.values(), key=len)
        if group.guest:
            inner = tuple(axis for axis in space if axis in group.guest.kept)
        elif len(group.spaces) == 1 and len(stages(region)) == 1:
            # The innermost axis of the row, if a kept one comes next in memory.
            band = region.spaces[space]
            *outer, kept, last = (region.stride(region.leader, x) for x in (*band[-2:-1], region.kept[-1], *band[-1:]))
            is_among = bool(outer) and last < kept < outer[0] and region.most(band[-1:]) <= _MOST_INNER
            inner = tuple(region.point_at(band[-1:], 0)) if is_among else ()
        else:
            return None
        return Phases(region, inner) if len(inner) < len(space) and region.most(inner) <= MERGE_TILE else None

    def steps(self, config: Config) -> Size:
        (cover,) = covers(self.lanes, config)[1].values()
        return expr.ceildiv(cover.tiles, config.unroll[0])

    def cohort(self, config: Config) -> int | None:
        """The fewest consecutive lanes that are both whole tiles and whole rows, if there are such."""
        are_last = set(self.axes[len(self.axes) - len(self.inner) :]) == set(self.inner)
        is_regular = are_last and covers(self.lanes, config)[0].lines == 1
        is_fixed = isinstance(self.region.extent(self.inner), int)
        return math.lcm(self.width, config.lanes[0]) if is_regular and is_fixed else None


def build(region: Region, config: Phased) -> list[Kernel]:
    phases = Phases.of(region)
    assert phases is not None
    nest = _Nest(phases, config)
    return [nest.lagged()] if config.lag else nest.in_turn()


class _Nest:
    def __init__(self, phases: Phases, config: Phased) -> None:
        self.phases, self.config, self.region = phases, config, phases.region
        self.steps = phases.steps(config)
        self.partials = Handover("partial", phases.axes, self.steps if config.lag else config.pieces)
        self.factors = Handover("factor", phases.axes)
        self.name = f"{self.region.name}_{config.schedule}"

    def in_turn(self) -> list[Kernel]:
        """Blocks follow memory, and write in the opposite order, to begin with what is still in the cache."""
        config, lanes = self.config, self.phases.lanes
        first, second, third = (self._block() for _ in range(3))
        abreast = expr.ceildiv(lanes.extent(lanes.kept[-1:]), config.lanes[0]) if config.schedule == "column" else 1

        def tile(block: Block, pieces: Size, is_reversed: bool) -> tuple[RowTile, Size]:
            grid = expr.ceildiv(block.tiles, abreast), pieces, abreast
            place = block.builder.block_id(count := expr.product(grid))
            outer, piece, inner = expr.unflatten(count - 1 - place if is_reversed else place, grid)
            return block.rows(outer * abreast + inner, piece, pieces), count

        rows, measuring = tile(first, config.pieces, False)
        self._measure(first, rows)
        merging = expr.ceildiv(self.region.extent(self.region.kept), config.merged)
        self._merge(second, second.builder.block_id(merging) * config.merged)
        rows, writing = tile(third, self.steps, True)
        self._write(third, rows)
        kernels = (first, "partial", measuring), (second, "merge", merging), (third, "finish", writing)
        return [block.builder.finish(f"{self.name}_{job}", count, config.warps) for block, job, count in kernels]

    def lagged(self) -> Kernel:
        """A turn's tickets measure a cohort, write an earlier one, and merge the first. Each waits for lower ones."""
        config, block = self.config, self._block()
        builder, span = block.builder, self.phases.cohort(config)
        assert span is not None
        tiles, rows = span // config.lanes[0], span // self.phases.width
        pieces, merging = tiles * self.steps, rows // config.merged
        turns, jobs = expr.ceildiv(block.tiles, tiles) + config.lag, 2 * pieces + merging
        # Each has a cache line to itself, so that polls do not hold up other counters.
        counters = Buffer("counter", S32, (turns + config.lag + 1, 2), (2 * _LINE_WORDS, _LINE_WORDS), zeroed=True)
        ticket = builder.block_id(turns * jobs, builder.address(counters, (turns + config.lag, 0)))

        def tile(cohort: Size, job: Size) -> RowTile:
            piece, inner = expr.unflatten(job, (self.steps, tiles))
            return block.rows(cohort * tiles + inner, piece, self.steps)

        def measure(turn: Size, job: Size) -> None:
            builder.eviction = "evict_last"
            block.prefetch(own := tile(turn, job))
            builder.eviction = ""
            self._measure(block, own)
            builder.call("arrive", builder.address(counters, (turn, 0)))

        def merge(turn: Size, job: Size) -> None:
            builder.call("await_arrivals", builder.address(counters, (turn, 0)), builder.index(pieces))
            self._merge(block, turn * rows + job * config.merged)
            builder.call("arrive", builder.address(counters, (turn + config.lag, 1)))

        def write(turn: Size, job: Size) -> None:
            builder.eviction = "evict_first"
            block.prefetch(own := tile(turn - config.lag, job))
            arrivals = builder.select(builder.mask([turn - config.lag]), builder.index(merging), 0)
            builder.call("await_arrivals", builder.address(counters, (turn, 1)), arrivals)
            self._write(block, own)

        def dispatch(job: Size, kinds: Sequence[tuple[Callable[[Size, Size], None], Size]]) -> None:
            (run, count), *others = kinds

            def side(is_first: bool) -> None:
                if is_first:
                    run(builder.local(ticket // jobs, turns, "turn"), builder.local(job, count, "job"))
                else:
                    dispatch(job - count, others)

            if others:
                builder.branch(count - 1 - job, side)
            else:
                side(True)

        dispatch(ticket % jobs, [(measure, pieces), (merge, merging), (write, pieces)])
        return builder.finish(f"{self.name}_lagged", turns * jobs, config.warps)

    def _block(self) -> Block:
        """Moments are not walked as ragged rows, whose pieces' counts would depend on where they start."""
        reductions = (self.region.group.guest or self.region.group).reductions
        return Block(self.phases.lanes, self.config, all(x.reduce.monoid != "moments" for x in reductions))

    def _measure(self, block: Block, rows: RowTile) -> None:
        group, lanes = self.region.group.guest or self.region.group, self.phases.lanes
        states = block.accumulate(group, group.reductions, rows, self.phases.space)
        states = {x: state[: len(state) - len(self._count(block, x, rows.piece))] for x, state in states.items()}
        self.partials.put(block.builder, states, lanes.point_at(lanes.kept, rows.index), rows.piece)

    def _count(self, block: Block, reduction: Element, piece: Size) -> State:
        """That of a piece's moments need not go through memory, if a formula gives it."""
        (band,) = self.phases.lanes.spaces.values()
        count = block.walk(RowTile(0, piece, self.partials.pieces), band).count(reduction.reduce)
        return (count,) if count else ()

    def _merge(self, block: Block, first: Size) -> None:
        region, phases, builder, emitter = self.region, self.phases, block.builder, block.emitter
        group, width = region.group, next_power_of_two(phases.width)
        most = next_power_of_two(region.buckets.most(self.partials.pieces))
        piece_axis = builder.axis(min(most, max(MERGE_TILE // (width * self.config.merged), 1)))
        row_axis, inner_axis = builder.axis(self.config.merged), builder.axis(width)
        row = builder.variable("row", first + builder.lanes(row_axis), region.extent(region.kept))
        inner = builder.variable("inner", builder.lanes(inner_axis), region.extent(phases.inner))
        point = region.positions(tuple(axis for axis in phases.axes if axis in group.kept), row)
        for band in (phases.inner, *(space for space in group.spaces.values() if len(space) == len(phases.inner))):
            point |= region.positions(band, inner)

        def across(element: Element, state: State) -> State:
            lanes = Partial(state, builder.valid(inner), inner_axis)
            return monoids.combine(builder, element.reduce, [lanes]) if phases.inner else state

        tile = joint_axes(map(builder.index, (row, inner)))
        states = self.partials.merged(builder, point, tile, piece_axis, partial(self._count, block))
        if guest := group.guest:
            emitter.reduced |= states
            results = {write.node: emitter.value(write, point) for write in guest.writes}
            emitter.reduced |= {read: (results[read.node],) for read in group.host.reads if read.node in results}
            for element in (element for stage in stages(region) for element in stage):
                emitter.reduced[element] = across(element, lift(emitter, group, element, point))
        else:
            emitter.reduced |= {element: across(element, state) for element, state in states.items()}
        factors = {x: (emitter.value(x, point),) for x in _factors(phases.lanes, set(phases.space))}
        emitter.write([(write, region.buffers[write.node], point) for write in phases.narrow], builder.validity(row))
        self.factors.put(builder, factors, point)

    def _write(self, block: Block, rows: RowTile) -> None:
        lanes = self.phases.lanes
        point = lanes.point_at(lanes.kept, rows.index)
        block.builder.eviction = ""
        block.emitter.reduced |= {x: self.factors.get(block.builder, x, point) for x in self.factors.buffers}
        block.builder.eviction = "evict_first"
        block.finish(rows)


def _factors(region: Region, walked: set[Index]) -> list[Element]:
    """The last values on the way to the writes that are the same all along a lane."""
    read, seen, stack = {read.node for read in region.group.reads}, dict[Element, None](), list(region.group.writes)
    while stack:
        if (element := stack.pop()) not in seen:
            seen[element], (node, at) = None, element
            if node not in read and walked & expr.indices(*at):
                stack += [Element(operand, operand_index(node, operand, at)) for operand in node.operands]
    return [x for x in seen if not (walked & expr.indices(*x.at) or isinstance(x.node, Const))]
