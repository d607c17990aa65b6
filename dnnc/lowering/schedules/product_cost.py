"""Estimates the shared memory and the time of a tiled product. The constants are fitted to timings on an H100."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from dnnc.ir import expr
from dnnc.ir.expr import Index, Shape, Size
from dnnc.ir.graph import Map, Node, View
from dnnc.ir.groups import Element
from dnnc.ir.products import parts_of
from dnnc.lowering.products import flops_per_microsecond, is_plain
from dnnc.lowering.region import Region, stride_along
from dnnc.lowering.schedules.factors import WORD_BYTES, are_one_sum, is_zero_filled
from dnnc.lowering.target import SECTOR_BYTES, VECTOR_BYTES, Buckets, Buffer

WGMMA_ROWS = 64

_REGISTERS = 1 << 16
_LINE_BYTES = 128

# Of one multiprocessor. The times that they give add up, so a rate may be above the hardware's.
_WGMMA_SPEED = 1.7
_MMA_SPEED = 1.1
_LOADED_BYTES_PER_US = 1.3e5
_SHARED_BYTES_PER_US = 2.7e5
_STORED_BYTES_PER_US = 4.2e4
_OPS_PER_US = 1.8e5
_POST_OPS_PER_US = 4.2e5
_OPS_PER_WARP_US = 7.7e4
_FINISHED_PER_WARP_US = 4.4e3
_LATENCY_US = 0.25
_STALL_US = 0.19
_BLOCK_US = 1.1
_UNHIDDEN_SHARE = 0.31
_CONTENDED_SHARE = 0.041
# What a byte costs, in bytes that are moved well.
_NARROW_COST = 0.51
_PART_LINE_COST = 0.3
_PART_SECTOR_COST = 2.0
_COPY_COST = 2.0
_CROSSED_COST = 8.0
# Of the kernels before and after.
_LAUNCH_US = 2.0
_PACKED_BYTES_PER_US = 3.5e6
_PARTIAL_BYTES_PER_US = 2.2e6


@dataclass
class Factor:
    """What a row of the left factor's tile takes, or a column of the right one's."""

    side: int
    size: int
    """Its own bytes."""
    loaded: float
    """The bytes that are read for it."""
    ops: float = 0
    """For each element. Without any, it goes from memory to the tensor cores."""
    alignment: int = _LINE_BYTES
    """Of its stretches in memory."""
    is_along_depth: bool = True
    is_crossed: bool = False
    """Whether wgmma cannot read it as it lies: only 16-bit types may be contiguous across the depth."""
    run: int = 1
    """How many such tiles it takes for the scales of their groups to fill a word."""


class Lie(NamedTuple):
    """How a read lies in memory."""

    fastest: Index | None
    stride: float
    """Along that, where it is dense; else 1."""
    alignment: int
    """Of its stretches, in bytes."""


def lie_of(buffer: Buffer, at: Shape, buckets: Buckets) -> Lie:
    offset, itemsize = buffer.offset(at), buffer.dtype.itemsize
    strides = {i: stride_along(offset, i, buckets) for i in sorted(expr.indices(offset), key=str)}
    fastest = min(strides, key=lambda axis: strides[axis] or math.inf, default=None)
    if fastest is None or not (0 < strides[fastest] <= 1 and buffer.aligned):
        return Lie(fastest, 1, itemsize)
    run = math.gcd(expr.content(expr.substitute(offset, {fastest: 0})), _LINE_BYTES // itemsize)
    # An axis that is divided, as a window's depth is, may jump inside a run.
    while run > 1 and strides[fastest] == 1 and expr.has_digits(offset):
        lane = expr.of(Index("lane", run))
        (starts,) = expr.locate([offset], {fastest: expr.of(fastest) * run + lane})
        if expr.indices(starts - lane).isdisjoint(expr.indices(lane)) and expr.content(starts - lane) % run == 0:
            break
        run //= 2
    return Lie(fastest, strides[fastest], run * itemsize)


def copy_microseconds(moved: float) -> float:
    """Of a kernel ahead that reads and writes so many bytes."""
    return _LAUNCH_US + moved / _PACKED_BYTES_PER_US


class Problem:
    """A region's products, at the largest sizes in its buckets."""

    def __init__(self, region: Region) -> None:
        products = region.group.products
        self._abreast = products[:1] if are_one_sum(region.group) else products
        self.region, self.dots = region, [product.dot for product in self._abreast]
        self.stack, *self.sides = (region.most(band) for band in region.matrix)
        self.elements = self.stack * math.prod(self.sides)
        depths = [region.buckets.most(product.node.operands[0].shape[-1]) for product in products]
        self.depth = max(depths)
        self.loops = sum(depths) / self.depth if len(self.dots) < len(products) else 1
        """How many of that depth run one after another."""
        self.itemsize = max(dot.operands[0].dtype.itemsize for dot in self.dots)
        self.is_plain = any(map(is_plain, self.dots))
        self.is_rounded = any(dot.precision == "tf32" for dot in self.dots)
        self.rate = min(map(flops_per_microsecond, self.dots)) / (1 if region.target.has_wide_products else 2)
        self.moved = sum(access.bytes for access in region.accesses)
        self.written = sum(access.bytes for access in region.accesses if access.is_write)
        whole = (read.node for read in region.group.reads if expr.indices(*read.at) == set(region.group.axes))
        self.post_bytes = sum(node.dtype.itemsize for node in whole)
        """What the post-ops read for each element."""
        self.factors = cache(self._factors)

    def _factors(self, depth: int) -> list[Factor]:
        group = self.region.group
        readers = {pair: product for product in self._abreast for pair in enumerate(group.factors(product))}
        return [self._factor(product, side, depth) for (side, _), product in readers.items()]

    def _factor(self, product: Element, side: int, depth: int) -> Factor:
        region, group, dtype = self.region, self.region.group, product.node.operands[side].dtype
        axis, lane = group.depths[product.node.operands[0].shape[-1]], Index("lane", depth)
        in_steps: dict[Index, Size] = {axis: expr.of(Index("step", axis.extent)) * depth + expr.of(lane)}
        factor = Factor(side, depth * dtype.itemsize, 0, ops=3 * (product.dot.precision == "tf32"))
        loaded = {read.node for read in group.reads}
        for node, at in parts_of(group.factors(product)[side], loaded):
            varies = lane in expr.indices(*(expr.substitute(i, in_steps) for i in at))
            if node not in loaded:
                is_op = isinstance(node, Map) or (
                    isinstance(node, View) and bool(node.guards) and not is_zero_filled(node, loaded)
                )
                is_cast = isinstance(node, Map) and node.op == "cast"
                factor.ops += is_op / (1 if varies else depth) / (4 if is_cast else 1)
            elif varies:
                lie = lie_of(region.buffers[node], at, region.buckets)
                factor.loaded += depth * node.dtype.itemsize * lie.stride
                factor.alignment = math.gcd(factor.alignment, lie.alignment)
                factor.is_along_depth &= lie.fastest in (axis, None)
            elif axis in expr.indices(*at):
                factor.loaded += max(node.dtype.itemsize, WORD_BYTES)
                runs = (n for n in (1, 2, 4) if _bytes_between(region, node, at, axis, n * depth) >= WORD_BYTES)
                factor.run = max(factor.run, next(runs, 8))
        factor.is_crossed = not factor.is_along_depth and dtype.itemsize != 2
        return factor


class Block:
    """What a block does for one tile of the depth."""

    def __init__(
        self, problem: Problem, lanes: tuple[int, int, int], warps: int, is_transposed: bool, packed: tuple[int, ...]
    ) -> None:
        self.problem, self.depth, self.warps = problem, lanes[1], warps
        sides = lanes[::2]
        self.first = first = int(is_transposed)
        self.count = problem.stack * math.prod(math.ceil(n / m) for n, m in zip(problem.sides, sides, strict=True))
        self.accumulated = math.prod(sides) * len(problem.dots)
        is_wgmma = sides[first] >= WGMMA_ROWS and not problem.is_plain and problem.region.target.has_wide_products
        stored = [x for x in problem.factors(self.depth) if x.side in packed]
        moved = (
            problem.stack * problem.sides[x.side] * problem.depth / self.depth * (x.loaded + x.size) for x in stored
        )
        self.packing = sum(map(copy_microseconds, moved))
        self.factors = [
            (Factor(x.side, x.size, x.size) if x in stored else x, sides[x.side]) for x in problem.factors(self.depth)
        ]
        self.loading = self.shuffling = self.ops = held = 0.0
        for factor, lines in self.factors:
            # How many warps, or groups of four, read each element from shared memory.
            if not is_wgmma:
                readers = min(max(math.sqrt(warps * sides[1 - factor.side] / lines), 1), warps)
            else:
                readers = max(warps * 16 / lines, 1) if factor.side == first else sides[first] / WGMMA_ROWS
            if not is_wgmma or (factor.ops and factor.side == first):
                shuffled, repeats = readers * factor.loaded, readers
            else:
                extra = _COPY_COST * bool(factor.ops) + _CROSSED_COST * factor.is_crossed
                shuffled, repeats = (readers + extra) * factor.size, 1
            self.loading += lines * factor.loaded * _load_cost(factor, lines / self.depth) / _LOADED_BYTES_PER_US
            self.shuffling += lines * (factor.loaded + shuffled) / _SHARED_BYTES_PER_US
            self.ops += lines * self.depth * factor.ops * repeats
            held += lines * factor.size / 4 * repeats * (bool(factor.ops) or not is_wgmma)
        self.registers = self.accumulated + min(held, 128 * 32 * warps) + 32 * 32 * warps
        self.multiplying = 2 * self.accumulated * self.depth / problem.rate / (_WGMMA_SPEED if is_wgmma else _MMA_SPEED)
        self.overlaps = is_wgmma and not any(factor.ops for factor, _ in self.factors)
        """Whether the tensor cores keep working while the warps start the next loads."""
        self.longest_run = min(max(factor.run for factor, _ in self.factors), 4)

    def shared_bytes(self, run: int, stages: int) -> float:
        """An upper estimate: the loads of the steps ahead, and the operands of the present one."""
        total = 0.0
        for factor, lines in self.factors:
            operands = factor.size * (1 if factor.ops and factor.side == self.first else run)
            total += lines * (factor.loaded * run * (stages - 1) + max(factor.loaded, operands))
        return total

    def microseconds(self, run: int, stages: int, pieces: int) -> float:
        """Blocks on one multiprocessor take turns at being busy, and do their waiting side by side."""
        problem, target = self.problem, self.problem.region.target
        units = self.multiplying, self.loading, self.shuffling, self.ops / _OPS_PER_US
        spills = max(self.registers / (32 * self.warps * 255), 1) ** 4
        busy = (max(units) + _CONTENDED_SHARE * sum(units)) * spills
        if problem.depth % (self.depth * run * pieces) and self.ops and not problem.is_rounded:
            busy *= 2  # Triton sends a factor that is masked after it is computed through shared memory
        waiting = _LATENCY_US / (stages - 1) / math.sqrt(run)
        if stages == 2 or not self.overlaps:
            waiting += _UNHIDDEN_SHARE * (self.loading + self.shuffling) + self.ops / self.warps / _OPS_PER_WARP_US
        if any(factor.alignment < WORD_BYTES or factor.run > run for factor, _ in self.factors):
            waiting += _STALL_US / run
        stored = 4 if pieces > 1 else problem.written / problem.elements / len(problem.dots)
        ending = self.accumulated * (stored / _STORED_BYTES_PER_US + problem.region.ops / _POST_OPS_PER_US)
        starting = _BLOCK_US + self.accumulated / self.warps / _FINISHED_PER_WARP_US
        steps = math.ceil(problem.depth / self.depth / run / pieces) * run * problem.loops
        turns = math.ceil(self.count * pieces / target.multiprocessors)
        shared = self.shared_bytes(run, stages if steps > run else 1) + 1
        resident = max(min(target.shared_bytes // shared, _REGISTERS // self.registers, turns, 6), 1)
        working = turns * (steps * busy + ending + (steps * waiting + starting) / resident)
        adding = _LAUNCH_US + 4 * pieces * problem.elements * len(problem.dots) / _PARTIAL_BYTES_PER_US
        # A soft maximum, so that configs still differ where memory is the limit.
        slowest = float(working**6 + (problem.moved / target.bytes_per_us) ** 6) ** (1 / 6)
        return float(self.packing + slowest + adding * (pieces > 1))


def _bytes_between(region: Region, node: Node, at: Shape, axis: Index, distance: int) -> float:
    offset = expr.substitute(region.buffers[node].offset(at), {axis: expr.of(axis) * distance})
    return stride_along(offset, axis, region.buckets) * node.dtype.itemsize


def _load_cost(factor: Factor, aspect: float) -> float:
    """Short or misaligned stretches take narrow copies, and touch more cache lines and sectors than they fill."""
    stretch = max(factor.loaded * (1 if factor.is_along_depth else aspect), 1)
    return (
        1
        + _NARROW_COST * max(VECTOR_BYTES / factor.alignment - 1, 0)
        + _PART_LINE_COST * (_LINE_BYTES - min(factor.alignment, stretch)) / stretch
        + _PART_SECTOR_COST * (factor.alignment < SECTOR_BYTES) * SECTOR_BYTES / stretch
    )
