"""The crossed schedule: sums along the rows and down the columns of one tensor, as in a layer norm's gradient.

A block loops over tiles of resident rows, and keeps the columns' states. A second kernel merges those of all blocks.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from dnnc.ir import expr
from dnnc.ir.groups import Element, Group
from dnnc.lowering import monoids
from dnnc.lowering.kernel import Kernel, in_order
from dnnc.lowering.monoids import Partial
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import column, cost, cut, phasing, pointwise, row
from dnnc.lowering.schedules.block import MERGE_TILE, Block, lanes_are_kept, lift, stages, state_size
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.schedules.handover import Handover
from dnnc.lowering.schedules.reducing import Rows
from dnnc.lowering.target import next_power_of_two

_MERGED_COLUMNS = 8
_BYTES_IN_FLIGHT = 48 << 10
"""What a multiprocessor must have asked for to keep memory busy."""
_REGISTERS = 1 << 16


def applies(region: Region) -> bool:
    """To any group that was joined from two, since they may be faster apart."""
    return bool(region.group.parts)


def configs(region: Region) -> Estimates:
    group = region.group
    if not group.guest:
        yield from _alone(region)
    elif set(group.kept).isdisjoint(group.guest.kept):
        yield from _looped(region, group.guest) if len(group.host.spaces) == 1 else ()
    else:
        yield from phasing.configs(region)
    parts = (configs(part) if applies(part) else _alone(part) for part in cut.parts(region, cut.APART))
    yield cut.APART, sum(min(time for _, time in estimates) for estimates in parts)


def _alone(region: Region) -> Estimates:
    if not region.spaces:
        return pointwise.configs(region)
    return column.configs(region) if lanes_are_kept(region) else row.configs(region)


def _looped(region: Region, guest: Group) -> Estimates:
    """All the blocks run at once, each with some steps' loads on their way into shared memory."""
    host, target = region.part(region.group.host), region.target
    rows, states = Rows(host), state_size(guest.reductions)
    for (lanes, unroll), warps in itertools.product(rows.whole_rows(), (1, 2, 4, 8, 16)):
        for count in rows.row_counts(lanes, unroll, warps, (4, 32)):
            tile = Config("crossed", warps, (count, lanes), (unroll,))
            elements, steps = count * lanes * unroll, math.ceil(rows.count / count)
            per_thread = elements / tile.threads
            columns = per_thread / count if _rows_lie_in_threads(host, tile) else per_thread
            registers = 40 + 2 * per_thread + (states + 2) * columns
            for resident, depth in itertools.product((1, 2, 3, 4, 6, 8), (1, 3, 4)):
                in_flight = resident * max(depth - 1, 1) * elements * region.bytes_read
                is_too_many = resident > 1 and resident * tile.threads * registers > _REGISTERS
                if is_too_many or (depth > 1 and in_flight > 0.8 * target.shared_bytes):
                    continue
                blocks = min(target.multiprocessors * resident, steps)
                share = min(_BYTES_IN_FLIGHT, rows.bytes / target.multiprocessors / 4) / in_flight
                overhead = 0.3 * max(share - 1, 0) + 0.02 * max(-math.log2(share) - 0.5, 0) + 0.1 * (depth == 1)
                overhead += 2 * blocks * rows.length * states * 4 / rows.bytes + 0.4 / columns + 0.01 * (unroll - 1)
                overhead += 0.1 * max(8 / (resident * warps) - 1, 0) + 0.1 * (registers > 200) + 0.02 * (resident == 1)
                footprint = cost.Footprint(
                    reach=cost.reach(host, [(host.kept, count), (rows.band, lanes * unroll)], {}),
                    elements=elements,
                    padding=1 + (lanes * unroll / rows.length - 1) / 4,
                    kernels=2,
                    overhead=overhead,
                )
                config = replace(tile, pieces=target.multiprocessors * resident, stages=depth)
                yield config, cost.estimate(host, config, footprint)


def _rows_lie_in_threads(host: Region, config: Config) -> bool:
    """Whether each thread has a part of every row of a tile."""
    (band,) = host.spaces.values()
    return config.lanes[1] >= config.threads * cost.vector_width(host, host.leader, band[-1])


def build(region: Region, config: Config) -> list[Kernel]:
    assert region.group.guest
    guest, host = region.part(region.group.guest), region.part(region.group.host)
    block = Block(host, replace(config, schedule="row"), may_be_ragged=False)
    block.emitter.buffers = region.emitter().buffers
    builder, elements, (band,) = block.builder, guest.group.reductions, host.spaces.values()
    blocks = min(config.pieces, region.buckets.most(block.tiles))
    partials, own = Handover("partial", guest.unmerged[guest.kept], blocks), builder.block_id(blocks)
    columns = [at for at, _ in block.walk(block.rows(own), band).chunks(0)]

    # Rows that lie in one thread are folded at each step. Those in several wait for the end of the loop.
    early, late = (block.row_axis, None) if _rows_lie_in_threads(host, config) else (None, block.row_axis)
    axes = in_order(axis for axis in (late, block.axes[band]) if axis)
    every: list[Element] = elements * len(columns)
    initial = [part for element in every for part in monoids.empty_state(element.reduce)]
    carried = [value for element in every for value in monoids.accumulators(element.reduce, axes)]
    steps, most = expr.ceildiv(block.tiles - own + blocks, blocks) - 1, expr.ceildiv(block.tiles, blocks)
    with builder.loop(steps, initial, carried, config.stages, most=most) as (step, loop):
        rows = block.rows(step * blocks + own)
        for stage in stages(host):
            block.emitter.reduced |= block.measure(stage, rows)
        for at, (element, running) in enumerate(monoids.deal(every, loop.carried)):
            state = lift(block.emitter, guest.group, element, block.point(rows, band, columns[at // len(elements)]))
            fresh = Partial(state, builder.valid(rows.index), early)
            loop.following += monoids.combine(builder, element.reduce, [Partial(running), fresh])
        block.finish(rows)
    results = monoids.deal(every, builder.results(loop))
    for position in columns:
        states = {
            element: monoids.combine(builder, element.reduce, [Partial(state, None, late)])
            for element, state in itertools.islice(results, len(elements))
        }
        partials.put(builder, states, host.point_at(band, position), own)
    return [builder.finish(f"{region.name}_crossed", blocks, config.warps), _merge(guest, partials)]


def _merge(guest: Region, partials: Handover) -> Kernel:
    emitter, length = guest.emitter(), guest.extent(guest.kept)
    builder, blocks = emitter.builder, expr.ceildiv(length, _MERGED_COLUMNS)
    piece_axis = builder.axis(min(next_power_of_two(int(partials.pieces)), 2 * MERGE_TILE // _MERGED_COLUMNS))
    axis = builder.tile_axis(_MERGED_COLUMNS)
    position = builder.variable("col", builder.block_id(blocks) * axis.size + builder.lanes(axis), length)
    point = guest.point_at(guest.kept, position)
    emitter.reduced |= partials.merged(builder, point, (axis,), piece_axis)
    emitter.write(guest.writes((), [point]))
    return builder.finish(f"{guest.name}_crossed_merge", blocks, 8)
