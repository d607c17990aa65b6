"""The forms that take the steps in order: one persistent kernel, with the time loop inside and the states in registers.

A team of `pieces` blocks takes a tile of batch rows through all the steps.
"""

from __future__ import annotations

from dataclasses import replace

from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.ir.graph import topological, width_of
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Kernel, ThreadLayout
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.recurrence.cell import Cell
from dnnc.lowering.schedules.recurrence.demands import Demands
from dnnc.lowering.schedules.recurrence.residency import Residency
from dnnc.lowering.schedules.recurrence.resident import ResidentBlock
from dnnc.lowering.schedules.recurrence.sharding import Sharding
from dnnc.lowering.schedules.recurrence.step import Block
from dnnc.lowering.schedules.recurrence.teams import team_count
from dnnc.lowering.schedules.recurrence.threads import Threads
from dnnc.lowering.schedules.recurrence.tiled import TiledBlock
from dnnc.lowering.target import Buffer


def build(region: Region, config: Config) -> list[Kernel]:
    return [(_resident if config.cluster else _tiled)(region, config, f"{region.name}_recurrence")]


def replaces_state(region: Region, output: Buffer, source: Buffer) -> bool:
    """Whether the two are one state's last and first values. A thread reads and writes only its own share of those."""
    cells = [Cell(region, scan) for scan in region.group.scans]
    operands = [
        (x, operand) for cell in cells for x, operand in zip(cell.scan.body.inputs, cell.scan.operands, strict=True)
    ]
    readers = [(x, y) for x, y in operands if source in map(region.buffers.get, topological([y], region.buffers))]
    finals = {state: final for cell in cells for state, final in zip(cell.states, cell.finals, strict=True)}
    state, first = readers[0]
    # Every block of a team reads a state of width 1.
    is_own = len(readers) == 1 and region.buffers.get(first) is source and width_of(state) != 1
    return is_own and finals.get(state) is output and output.strides == source.strides


def _tiled(region: Region, config: Config, name: str) -> Kernel:
    sharding, builder = Sharding(region, Cell(region), config), Builder(region.buckets)
    grid = sharding.teams, config.pieces
    team, piece = expr.unflatten(builder.block_id(expr.product(grid)), grid)
    _take_tiles(TiledBlock(sharding, builder, team, piece), config, team, sharding.teams)
    return replace(builder.finish(name, expr.product(grid), config.warps), is_cooperative=sharding.must_meet)


def _resident(region: Region, config: Config, name: str) -> Kernel:
    """Of two scans, the first teams take one and the last the other."""
    builder = Builder(region.buckets)
    layouts = [Residency.of(Demands(Cell(region, scan)), config, region.target) for scan in region.group.scans]
    axis, teams = builder.tile_axis(config.threads), team_count(region, config, layouts[0].cell.batch)
    blocks = teams * config.pieces
    number = builder.block_id(len(layouts) * blocks)

    def run(is_second: bool) -> None:
        team, piece = expr.unflatten(builder.local(number - is_second * blocks, blocks), (teams, config.pieces))
        block = ResidentBlock(region, layouts[is_second], Threads(builder, axis), team, teams, piece)
        _take_tiles(block, config, team, teams)
        block.close()

    if len(layouts) == 1:
        run(False)
    else:
        builder.branch(number - blocks, run)
    layout = ThreadLayout(axis, max(layout.shared_bytes for layout in layouts), config.cluster)
    kernel = builder.finish(name, len(layouts) * blocks, config.warps, layout)
    return replace(kernel, is_cooperative=config.cluster < config.pieces)


def _take_tiles(block: Block, config: Config, team: Size, teams: Size) -> None:
    tiles = expr.ceildiv(block.cell.batch, config.lanes[0])
    if teams == tiles:
        block.run(team, 0)
    else:
        with block.builder.loop(expr.ceildiv(tiles, teams), stages=1) as (turn, _):
            block.run(turn * teams + team, turn)
