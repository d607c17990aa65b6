"""Winners that ship with dnnc. One serves all regions of the same outline, whatever their post-ops and their names."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from dnnc.ir.graph import Reduce
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import Config, reduction
from dnnc.lowering.schedules.product_cost import Problem
from dnnc.lowering.schedules.recurrence.cell import Cell
from dnnc.lowering.target import VECTOR_BYTES, next_power_of_two
from dnnc.tuning import store
from dnnc.tuning.winners import Winner, read_winners

FILE = Path(__file__).with_name("table.json")

_MOST_ROWS = 4096
"""More only take more blocks."""


def find(region: Region) -> Config | None:
    winner = _winners().get(store.key_of(text, region.target)) if (text := outline(region)) else None
    return store.first_legal(region, [winner] if winner else [])


def outline(region: Region) -> str | None:
    """What decides its best config, if it is of a kind that the table holds."""
    if region.group.sweep:
        return None
    return (_cell if region.recurrence else _product if region.matrix else _whole_rows)(region)


def _cell(region: Region) -> str | None:
    cell, most = Cell(region), region.buckets.most
    if not cell.products or len(region.group.scans) > 1 or any(isinstance(node, Reduce) for node in cell.nodes):
        return None
    weights = (node.operands[1] for node in cell.products)
    sizes = (f"{x.dtype.bits}-bit {most(x.shape[0])}x{most(x.shape[1])}" for x in weights)
    return f"cell, batch {most(cell.batch)}, {' and '.join(sizes)}"


def _product(region: Region) -> str | None:
    """Of factors that go from memory straight to the tensor cores."""
    problem = Problem(region)
    factors, (rows, columns) = problem.factors(VECTOR_BYTES), problem.sides
    if problem.is_plain or problem.stack > 1 or any(x.ops or x.alignment < VECTOR_BYTES for x in factors):
        return None
    lying = " by ".join("along" if x.is_along_depth else "across" for x in factors)
    return f"product, {8 * problem.itemsize}-bit {_rows(rows)}x{problem.depth}x{columns}, {lying}"


def _whole_rows(region: Region) -> str | None:
    """Softmax and its like: one pass measures each row, and one writes it."""
    if len(region.spaces) != 1 or len(reduction.stages(region)) != 1 or reduction.lanes_are_kept(region):
        return None
    (band,) = region.spaces.values()
    if len(band) != 1 or not all(x.buffer.aligned and region.stride(x, band[0]) == 1 for x in region.major):
        return None
    moved = " and ".join(f"{x.buffer.dtype.bits}-bit {'out' if x.is_write else 'in'}" for x in region.major)
    return f"rows, {_rows(region.most(region.kept))}x{region.extent(band)}, {moved}"


def _rows(count: int) -> int:
    return min(next_power_of_two(count), _MOST_ROWS)


@cache
def _winners() -> dict[tuple[str, str], Winner]:
    return {winner.key: winner for winner in read_winners(FILE)}
