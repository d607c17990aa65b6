"""The contraction schedule's legal configs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dnnc.lowering.products import LEAST_TILE, least_depth
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config, Estimates, powers_of_two
from dnnc.lowering.schedules.product_cost import WGMMA_ROWS, Block, Factor, Problem
from dnnc.lowering.target import next_power_of_two

_SHORTEST_PIECE = 128
_MOST_PIECES = 264


@dataclass(frozen=True)
class Tiling(Config):
    """`lanes` are the rows, the depth and the columns. `unroll` is how many such depths a step takes."""

    is_transposed: bool = False
    """Whether the right factor is the first operand of the tensor cores: the one that may come from registers."""
    packed: tuple[int, ...] = ()
    """The factors, 0 for the left and 1 for the right, that a kernel ahead writes as tensor cores take them."""
    reads_early: bool = False
    """Whether the post-ops' large operands are loaded ahead of the loop."""

    @property
    def run(self) -> int:
        return math.prod(self.unroll)

    def __str__(self) -> str:
        packed = [f"packed={','.join(('left', 'right')[side] for side in self.packed)}"] * bool(self.packed)
        return " ".join(
            [super().__str__(), *["transposed"] * self.is_transposed, *packed, *["early"] * self.reads_early]
        )


def configs(region: Region) -> Estimates:
    problem = Problem(region)
    for position, (lanes, warps, is_transposed, packed) in enumerate(_tiles(problem)):
        block = Block(problem, lanes, warps, is_transposed, packed)
        make = partial(Tiling, "contraction", warps, lanes, is_transposed=is_transposed, packed=packed)
        for run, stages in itertools.product(powers_of_two(1, block.longest_run), (3, 4, 2)):
            is_smallest = (position, run, stages) == (0, 1, 2)
            if is_smallest or block.shared_bytes(run, stages) <= region.target.shared_bytes:
                # As many pieces as fill every multiprocessor once, twice, and so on.
                most = min(problem.depth // max(_SHORTEST_PIECE, lanes[1] * run), _MOST_PIECES)
                fills = (n * region.target.multiprocessors // block.count for n in range(4))
                for pieces in {max(min(fill, most), 1) for fill in fills}:
                    config = make(unroll=(run,) * (run > 1), pieces=pieces, stages=stages)
                    yield config, (time := block.microseconds(run, stages, pieces))
                    if pieces == 1 and problem.post_bytes:
                        yield replace(config, reads_early=True), time * 1.01


def _tiles(problem: Problem) -> Iterator[tuple[tuple[int, int, int], int, bool, tuple[int, ...]]]:
    """The lanes, the warps and the form of each. The first is the smallest."""
    heights, widths = (
        powers_of_two(LEAST_TILE, min(max(next_power_of_two(n), LEAST_TILE), 256)) for n in problem.sides
    )
    least = max(map(least_depth, problem.dots))
    longest = max(min(next_power_of_two(problem.depth), 256 // problem.itemsize), least)
    depths = powers_of_two(max(least, 64 // problem.itemsize), longest)
    for position, (height, depth, width, warps) in enumerate(itertools.product(heights, depths, widths, (4, 8))):
        accumulated = height * width * len(problem.dots) / (32 * warps)
        if position == 0 or (0 if warps == 4 else 16) <= accumulated <= (32 if problem.is_plain else 128):
            yield (height, depth, width), warps, False, ()
            if not problem.is_plain:
                for is_transposed, packed in _other_forms(problem.factors(depth), height, width, problem.is_rounded):
                    yield (height, depth, width), warps, is_transposed, packed


def _other_forms(
    factors: Sequence[Factor], height: int, width: int, is_rounded: bool
) -> Iterator[tuple[bool, tuple[int, ...]]]:
    """Whether it is transposed, and what is packed."""
    if width >= WGMMA_ROWS and (height < WGMMA_ROWS or any(factor.ops or factor.is_crossed for factor in factors)):
        yield True, ()
    if min(height, width) >= WGMMA_ROWS:
        if is_rounded:
            yield from [(False, (1,)), (True, (0,)), (False, (0, 1))]
        elif crossed := {factor.side for factor in factors if factor.is_crossed}:
            yield False, tuple(sorted(crossed))
