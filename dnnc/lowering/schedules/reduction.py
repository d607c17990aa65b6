"""The loop nest that the row and the column schedule share.

A block takes a tile of rows. Reductions that do not depend on each other form a stage and share a pass over the
rows; a last pass writes the results. A row that fits in one step stays in registers through all of them.

A long row is cut into pieces. Either each stage is a kernel that leaves partial results to the next, or, lagged,
one kernel measures a piece and then finishes an earlier one, which is still in the L2 cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dnnc.ir import expr
from dnnc.ir.dtypes import S32
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.kernel import Kernel
from dnnc.lowering.monoids import Partial
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import phased
from dnnc.lowering.schedules.block import (
    MERGE_TILE,
    Block,
    covers,
    lanes_are_kept,
    shows_contiguity,
    stages,
    state_size,
    writes_last,
    writes_rows,
)
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.target import Buffer, next_power_of_two

__all__ = ["build", "covers", "lanes_are_kept", "shows_contiguity", "stages", "state_size", "writes_rows"]


def build(region: Region, config: Config) -> list[Kernel]:
    if isinstance(config, phased.Phased):
        return phased.build(region, config)
    if config.lag:
        return [_lagged(region, config)]
    if config.pieces > 1:
        return list(_split(region, config))
    block = Block(region, config)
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
        is_only_merging = stage is None and not writes_last(region)
        own = _merging_config(config) if is_only_merging else config
        block = Block(region, own)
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
    rows = min(config.lanes[0], max(MERGE_TILE // 2 // next_power_of_two(config.pieces), 8))
    return Config(config.schedule, 4, (rows, 1), (1,))


def _lagged(region: Region, config: Config) -> Kernel:
    (stage,) = stages(region)
    block = Block(region, config)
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
    block.prefetch(finished, are_small=True)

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
