"""The legal teams of the resident form, and their costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from dnnc.ir.expr import Size, ceildiv, product
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.schedules.recurrence.boxes import MATRIX_ROWS, Box
from dnnc.lowering.schedules.recurrence.cell import Cell
from dnnc.lowering.schedules.recurrence.demands import Demands
from dnnc.lowering.schedules.recurrence.residency import Residency

_SLICES = (8, 16, 24, 32, 40, 48, 56, 64, 96, 128, 192, 256)
_SPLITS = (1, 2, 4, 8, 16)
_MOST_ROWS = 64
_MOST_RUN = 16
_MOST_SPILLED = 16
_REGISTER_BYTES = 200 << 10
_CYCLES_PER_US = 1900
_PIECE_LOADING_US = 0.3
_USUAL_STEPS = 256
"""In place of the real number, so that one kernel serves all. Short sequences lose a few microseconds."""


def configs(region: Region) -> Estimates:
    """Estimates are for one step."""
    first, *others = (Demands(Cell(region, scan)) for scan in region.group.scans)
    if not all(demands.are_met for demands in (first, *others)):
        return
    for config in _candidates(region, first):
        layouts = [Residency.of(demands, config, region.target) for demands in (first, *others)]
        if all(map(_fits, layouts)):
            yield config, _microseconds(region, layouts[0])


def team_count(region: Region, config: Config, batch: Size) -> Size:
    """For each scan. Blocks that wait for others outside their cluster must all be running, so those take turns."""
    tiles, room = ceildiv(batch, config.lanes[0]), _room(region, config.pieces, config.cluster)
    return room if config.cluster < config.pieces and region.buckets.most(tiles) > room else tiles


def _room(region: Region, pieces: int, cluster: int) -> int:
    """How many teams run at once, for each scan."""
    return region.target.clusters_at_once(cluster) * cluster // pieces // len(region.group.scans)


def _candidates(region: Region, demands: Demands) -> Iterator[Config]:
    batch, widest = region.buckets.most(demands.cell.batch), max(int(demands.cell.unit(x)) for x in demands.cell.states)
    teams: dict[tuple[int, int, int], None] = {}
    for pieces in (math.ceil(widest / lanes) for lanes in _SLICES):
        teams |= {(pieces, pieces, split): None for split in (1, pieces)}
        teams |= {(math.ceil(pieces / n) * n, 1, n): None for n in (*_SPLITS, pieces) if n <= pieces}
    weights = sum(int(product(x.operands[1].shape)) * x.operands[1].dtype.itemsize for x in demands.cell.products)
    for pieces, cluster, split in teams:
        if (room := _room(region, pieces, cluster)) and weights / pieces < _REGISTER_BYTES + region.target.shared_bytes:
            fewest = math.ceil(batch / room / _MOST_ROWS)
            even = [math.ceil(batch / room / waves) for waves in range(fewest, fewest + 3)]
            heights = {*even, *(math.ceil(rows / MATRIX_ROWS) * MATRIX_ROWS for rows in (1, 9, *even))}
            for rows, warps in itertools.product(sorted({min(rows, batch) for rows in heights}), (8, 4)):
                config = Config("recurrence", warps, (rows,), pieces=pieces, cluster=cluster, split=split)
                yield config
                if rows > MATRIX_ROWS and warps == 8 and region.target.capability == 90:
                    yield replace(config, warpgroups=True)


def _fits(layout: Residency) -> bool:
    return (
        all(layout.run(int(unit)) <= _MOST_RUN for unit in layout.demands.units)
        and all(layout.run(int(width * size)) <= size for width, size in layout.demands.groups.items())
        and layout.room_for_pieces >= 0
        and layout.spilled_pieces <= _MOST_SPILLED
        and layout.mail_bytes <= layout.room
    )


def _microseconds(region: Region, layout: Residency) -> float:
    """The constants are cycles, fitted to some 500 timings of LSTMs on an H100."""
    cell, config, most = layout.cell, layout.config, region.buckets.most
    cycles = 240 + 0.58 * config.warps * layout.registers(layout.demands.instructions)
    cycles += sum(map(layout.multiplying_cycles, layout.splits.values()))
    cycles += sum(_delivery_cycles(box, config.warps) for box in layout.boxes)
    cycles += (4 * layout.stored_pieces + 60 * layout.spilled_pieces) * config.warps
    waves = math.ceil(math.ceil(most(cell.batch) / layout.rows) / _room(region, config.pieces, config.cluster))
    return waves * (cycles / _CYCLES_PER_US + layout.pieces * _PIECE_LOADING_US / _USUAL_STEPS)


def _delivery_cycles(box: Box, warps: int) -> float:
    if box.is_relayed:
        return 1130 + box.sent_bytes * 0.27 / warps + box.scatters * (box.sent_bytes * 0.06 + 8 * box.peers)
    return 430 + box.sent_bytes * (0.024 + 0.0035 * box.peers) if box.is_sent else 0.019 * box.sent_bytes
