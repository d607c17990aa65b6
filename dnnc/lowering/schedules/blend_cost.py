"""The blend schedule's legal configs, and their times."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from dnnc.ir import expr
from dnnc.ir.graph import Dot
from dnnc.lowering.products import LEAST_TILE, LOADED_BYTES_PER_US, flops_per_microsecond, is_plain, least_depth
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config, Estimates, powers_of_two
from dnnc.lowering.schedules.factors import is_zero_filled
from dnnc.lowering.schedules.product_cost import WGMMA_ROWS
from dnnc.lowering.target import next_power_of_two
from dnnc.passes.uses import Use, is_once_a_column

_MOST_TILE = 256
_MOST_PIECES = 64
_SHORTEST_PIECE = 256
_REGISTERS = 1 << 16
_LAVISHNESS = 1.35
"""How many times the registers that it needs the assembler takes."""
_SCORES_PER_US = 1.6e4
_DRAWS_PER_US = 3e3
_DRAW_REGISTERS = 2.5
_STEP_US = 0.25
_BLOCK_US = 2.0
_LAUNCH_US = 2.5


@dataclass(frozen=True)
class Sweeping(Config):
    """`lanes` are the rows, the sweep and the columns."""

    registers: int = 0
    """If not 0, the most that a thread may have. One block then multiplies while another exponentiates."""

    def __str__(self) -> str:
        return super().__str__() + f" registers={self.registers}" * (self.registers > 0)


def depth_tiles(scores: Dot) -> list[int]:
    """80 is 64 and 16."""
    least = least_depth(scores)
    whole, rest = divmod(math.ceil(int(scores.operands[0].shape[-1]) / least) * least, _MOST_TILE)
    return [_MOST_TILE] * whole + [lanes for lanes in powers_of_two(1, _MOST_TILE)[::-1] if rest & lanes]


def matrices_at_once(region: Region, config: Config) -> int:
    """As many as can keep what their sweeps read in the L2 cache."""
    problem = _Problem(region)
    swept = problem.loaded_bytes(config) / config.lanes[1] * problem.length
    return max(min(int(region.target.l2_bytes / 3 / max(swept, 1)), problem.stack), 1)


def configs(region: Region) -> Estimates:
    problem = _Problem(region)
    heights, steps, widths = (
        powers_of_two(LEAST_TILE, min(max(next_power_of_two(n), LEAST_TILE), most))
        for n, most in ((problem.rows, 128), (problem.length, 128), (problem.columns, _MOST_TILE))
    )
    choices = itertools.product(heights, steps, widths, (4, 8), (1, 2, 3, 4))
    for position, (height, step, width, warps, stages) in enumerate(choices):
        config = Sweeping("blend", warps, (height, step, width), stages=stages)
        fits = problem.shared_bytes(config) <= region.target.shared_bytes and problem.registers(config) <= 255
        if position == 0 or (fits and warps * 16 <= max(height, WGMMA_ROWS)):
            most = min(problem.length // _SHORTEST_PIECE, _MOST_PIECES)
            fills = (n * region.target.multiprocessors // problem.tiles(config) for n in (0, 1, 2, 4))
            splits = {max(min(fill, most), 1) for fill in fills}
            for pieces, registers in itertools.product(splits, (0, *problem.register_caps(config))):
                chosen = replace(config, pieces=pieces, registers=registers)
                yield chosen, problem.microseconds(chosen)


class _Problem:
    def __init__(self, region: Region) -> None:
        group = region.group
        assert group.sweep is not None
        self.region, self.length = region, region.buckets.most(group.sweep.extent)
        self.stack, self.rows, self.columns = map(region.most, region.matrix)
        dots = [element.dot for element in (*group.products, *group.scores)]
        self.is_plain, self.itemsize = any(map(is_plain, dots)), max(x.operands[0].dtype.itemsize for x in dots)
        self.rate = min(map(flops_per_microsecond, dots)) / (1 if region.target.has_wide_products else 2)
        self.depths = {axis: sum(depth_tiles(scores.dot)) for scores, axis in group.scores.items()}
        self.both_ways = {x.node for x in group.reads if expr.indices(*x.at) & self.depths.keys()}
        self.both_ways &= {x.node for x in group.reads if expr.indices(*x.at).intersection(group.matrix[2])}
        """The buffers that are factors of the scores and of the blends."""
        factors = [*(group.factors(x)[1] for x in group.products), *(y for x in group.scores for y in group.factors(x))]
        loaded = {read.node for read in group.reads}
        self.is_direct = self.itemsize == 2 and all(is_zero_filled(factor.node, loaded) for factor in factors)
        """Whether the factors go from memory straight to the tensor cores."""
        self.vectors = sum(is_once_a_column(Use(group, read.at)) for read in group.reads)
        """How many reads have an element for each column of the scores."""
        self.words = max(x.dtype.itemsize for x in dots) // 4

    def is_wgmma(self, config: Config) -> bool:
        return config.lanes[0] >= WGMMA_ROWS and not self.is_plain and self.region.target.has_wide_products

    def tiles(self, config: Config) -> int:
        return self.stack * math.ceil(self.rows / config.lanes[0]) * math.ceil(self.columns / config.lanes[2])

    def loaded_bytes(self, config: Config) -> int:
        """In a step."""
        group, (height, step, width), tiles = self.region.group, config.lanes, dict[object, int]()
        for read in group.reads:
            if group.sweep in (axes := expr.indices(*read.at)):
                sides = (
                    n for n, side in zip((height, width), group.matrix[1:], strict=True) if axes.intersection(side)
                )
                lanes = math.prod((*sides, *(depth for axis, depth in self.depths.items() if axis in axes)))
                is_shared = lanes == width >= self.columns and read.node in self.both_ways
                tiles[read.node if is_shared else read] = lanes * step * read.node.dtype.itemsize
        return sum(tiles.values())

    def shared_bytes(self, config: Config) -> int:
        """An upper estimate: the rows' factors, the steps in flight, and the factors that pass through registers."""
        (height, step, width), depth = config.lanes, sum(self.depths.values())
        operands = step * (depth + len(self.region.group.products) * width) * self.itemsize
        loaded = self.loaded_bytes(config)
        passing = operands * (not self.is_direct) + height * step * self.itemsize * (not self.is_wgmma(config))
        return max(height * depth * self.itemsize + loaded * config.stages + passing, height * width * 4) + 1024

    def registers(self, config: Config) -> float:
        (height, step, width), group = config.lanes, self.region.group
        tiles = len(group.products) * width + (len(group.scores) + 0.25 + _DRAW_REGISTERS * self.region.draws) * step
        held = 0 if self.is_wgmma(config) else sum(self.depths.values()) * self.itemsize / 4
        return (
            height * (tiles * self.words + held) * (2 if self.is_plain else 1) / config.threads
            + 30
            + self.vectors * step / 8
        )

    def register_caps(self, config: Config) -> list[int]:
        """Those that let one more block fit than the assembler's own choice would, at the cost of few spills."""
        needed, fitting = self.registers(config), self.region.target.shared_bytes // self.shared_bytes(config)
        caps = (_REGISTERS // (blocks * config.threads) // 8 * 8 for blocks in range(2, min(fitting, 4) + 1))
        return [cap for cap in caps if self.is_wgmma(config) and 0.9 * needed <= cap < min(_LAVISHNESS * needed, 255)]

    def microseconds(self, config: Sweeping) -> float:
        (height, step, width), group, target = config.lanes, self.region.group, self.region.target
        speed = 1.3 if height >= WGMMA_ROWS else 0.8
        flops = 2 * height * step * (sum(self.depths.values()) + len(group.products) * width)
        multiplying, loading = flops / self.rate / speed, self.loaded_bytes(config) / LOADED_BYTES_PER_US
        elementwise = height * (step + width / 8) / _SCORES_PER_US + height * step * self.region.draws / _DRAWS_PER_US
        blocks = self.tiles(config) * config.pieces
        turns = math.ceil(blocks / target.multiprocessors)
        fitting = (
            target.shared_bytes // self.shared_bytes(config),
            _REGISTERS // (config.registers or min(_LAVISHNESS * self.registers(config), 255)) // config.threads,
        )
        resident = max(min(*fitting, turns), 1)
        # Groups of four warps take turns at the tensor cores.
        teams = resident * config.warps / 4
        waiting = _STEP_US + (loading + 0.5) * {1: 1, 2: 0.1}.get(config.stages, 0)
        busy = max(multiplying, loading, elementwise) + min(multiplying, elementwise) / teams + waiting / resident
        working = turns * (math.ceil(self.length / step / config.pieces) * busy + _BLOCK_US / resident)
        moved = sum(access.bytes for access in self.region.accesses) / target.bytes_per_us
        return float((working**6 + moved**6) ** (1 / 6)) + _LAUNCH_US * (config.pieces > 1)
