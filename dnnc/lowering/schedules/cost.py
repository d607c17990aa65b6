"""Estimates a streaming kernel's time. Only the order of the estimates matters: it picks the untuned config."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dnnc.ir import expr
from dnnc.ir.expr import Index
from dnnc.lowering.region import Access, Band, Region
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.target import VECTOR_BYTES

_BLOCK_BYTES_PER_US = 6e5
_STEP_US = 0.15
_LAUNCH_US = 2.5
_BLOCKS_PER_US = 1600
_BEST_TILE_BYTES = 16384
_SMALL_BYTES = 4e6


@dataclass(frozen=True)
class Footprint:
    """What one block does in one step."""

    reach: Mapping[Index, int]
    """How many consecutive positions it covers along each axis."""
    elements: int
    padding: float = 1
    """Lanes for each real element."""
    steps: int = 1
    passes: float = 1
    """Bytes moved for each that must be."""
    kernels: int = 1
    overhead: float = 0
    """Further work, as a share of the whole."""


def estimate(region: Region, config: Config, footprint: Footprint) -> float:
    moved = sum(access.bytes for access in region.accesses)
    itemsize = sum(access.buffer.dtype.itemsize for access in region.major if not access.is_write) or 4
    per_thread = footprint.elements / config.threads
    slowdown = sum(access.bytes * _scatter(region, access, footprint) for access in region.accesses) / moved
    slowdown += 0.3 * (footprint.padding - 1) + footprint.overhead
    # A thread wants some 32 bytes in flight. Many more cost registers, and so resident blocks.
    surplus = math.log2(per_thread * itemsize / 32)
    slowdown += 0.005 * abs(surplus) + 0.025 * min(surplus + 1, 0) ** 2 + 0.2 * max(math.log2(per_thread / 32), 0) ** 2
    slowdown += 0.004 * abs(math.log2(config.warps / 4)) + 0.06 * (config.warps in (1, 16))
    # Few large blocks leave a multiprocessor with nothing in flight while they compute.
    slowdown += 0.015 * max(math.log2(footprint.elements * itemsize / _BEST_TILE_BYTES), 0) ** 2
    # Small problems are all ranked alike, so that a growing batch keeps its kernel.
    stream = (moved * footprint.passes + max(moved, _SMALL_BYTES) * slowdown) / region.target.bytes_per_us
    if moved > _SMALL_BYTES:
        # Blocks start one at a time, so very small ones cannot keep memory busy.
        blocks = max(access.elements for access in region.accesses) * footprint.padding / footprint.elements
        stream = max(stream, 1.1 * blocks / footprint.steps / _BLOCKS_PER_US)
    last_block = footprint.steps * (_STEP_US + footprint.elements * itemsize / _BLOCK_BYTES_PER_US)
    return stream + last_block + footprint.kernels * _LAUNCH_US


def vector_width(region: Region, access: Access, axis: Index) -> int:
    """How many elements along `axis` one instruction can move."""
    if region.stride(access, axis) != 1 or not access.buffer.aligned:
        return 1
    starts = expr.substitute(access.offset, {axis: 0})
    return math.gcd(expr.content(starts), VECTOR_BYTES // access.buffer.dtype.itemsize)


def _scatter(region: Region, access: Access, footprint: Footprint) -> float:
    """What is lost at the ends of each contiguous stretch: most for stores that end inside a sector."""
    axis = region.fastest(access)
    if axis is None or access not in region.major:
        return 0
    itemsize = access.buffer.dtype.itemsize
    stretch = _stretch(region, access, footprint.reach) * itemsize
    is_ragged = vector_width(region, access, axis) * itemsize < VECTOR_BYTES
    return (16 if not is_ragged else 128 if access.is_write else 24) / stretch


def _stretch(region: Region, access: Access, reach: Mapping[Index, int]) -> float:
    """A tile that covers an axis whole runs on into the next."""
    stretch = 1.0
    for axis in sorted((a for a in reach if region.stride(access, a)), key=lambda a: region.stride(access, a)):
        if region.stride(access, axis) > max(stretch, 2):
            break
        stretch *= min(reach[axis], region.most([axis]))
        if reach[axis] < region.most([axis]):
            break
    return stretch


def reach(region: Region, tiles: Iterable[tuple[Band, int]], runs: Mapping[Index, int]) -> dict[Index, int]:
    """How far a tile gets along each axis, from its lanes over each band and each lane's run."""
    covered = {}
    for band, lanes in tiles:
        left = lanes
        for axis in reversed(band):
            covered[axis] = left * runs.get(axis, 1)
            left = max(covered[axis] // region.most([axis]), 1)
    return covered


def padding(extent: int, tile: int) -> float:
    return math.ceil(extent / tile) * tile / extent
