"""Where the window schedule takes patches, their legal configs, and their times. Constants are fitted on an H100."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from dnnc.ir import expr
from dnnc.ir.expr import Shape
from dnnc.ir.graph import Map, Node, Pick, View, Window, operand_index
from dnnc.ir.groups import Element
from dnnc.lowering.region import Band, Region
from dnnc.lowering.schedules import pointwise, stencil
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.schedules.stencil import Runs, Stencil, Traffic
from dnnc.lowering.target import SECTOR_BYTES

_MOST_COMPILE_SECONDS = 4
_SHORTEST_LOOPED = 17
_THREAD_INSTRUCTIONS = 68
_DIVISION_INSTRUCTIONS = 14
_LATENCY_US = 0.53
_BLOCKS_PER_US = 1600
# What slows memory down, as shares of its time.
_HALO_COST = 0.034
_ROWS_COST = 0.0156
_RAGGED_ROWS_COST = 0.113
_NARROW_COST = 0.015


@dataclass(frozen=True)
class Patch(Config):
    looped: int = 0
    """How many of a sum's window axes are a loop. The others are unrolled."""

    def __str__(self) -> str:
        return super().__str__() + f" looped={self.looped}" * (self.looped > 0)


def applies(region: Region) -> bool:
    """Whether the large accesses run along one axis, and results share reads along two, or share weights."""
    moving = _moving(region)
    is_along = bool(moving) and all(region.stride(access, region.kept[-1]) <= 8 for access in region.major)
    return is_along and (len(moving) > 1 or bool(weights(region)))


def configs(region: Region) -> Estimates:
    problem = _Problem(region)
    for at, runs in enumerate(problem.stencil.patches()):
        for vector, looped in itertools.product(problem.stencil.vectors(), problem.loops):
            thread = _Thread(problem, runs, vector, looped)
            if at == 0 or (thread.compile_seconds < _MOST_COMPILE_SECONDS and thread.registers < 240):
                unroll = pointwise.unrolled(region, runs)
                for warps in (2, 4, 8):
                    config = Patch("window", warps, (32 * warps * vector,), unroll, looped=looped)
                    yield config, thread.microseconds(warps) * (1 + 0.05 * thread.compile_seconds**2)


class _Problem:
    def __init__(self, region: Region) -> None:
        self.region, group = region, region.group
        point = region.point({axis: expr.of(axis) for axis in region.kept})
        self.reads = [(x, expr.locate(at, point)) for x, at in group.reads]
        self.writes = [(x, expr.locate(at, point)) for x, at in group.writes]
        indices = [i for _, index in self.reads for i in index]
        self.stencil, self.weights = Stencil(region, indices, _moving(region), region.kept[-1]), weights(region)
        self.taps = [int(axis.extent) for axis in group.windows]
        may_loop = [x.reduce.extents for x in sums(region)] == [tuple(self.taps)]
        self.loops = [
            0,
            *(n + 1 for n in range(len(self.taps) * may_loop) if math.prod(self.taps[n:]) >= _SHORTEST_LOOPED),
        ]
        digits = expr.indices(*filter(expr.has_digits, indices))
        self.divided = [axis for axis, period in self.stencil.periods.items() if period == 1 and axis in digits]
        """The axes whose divisions no short run folds away."""
        windows = [x for x in group.nodes() if isinstance(x, Window) and x not in region.buffers]
        own_terms = sum(math.prod(map(int, x.extents)) * (3 if x.monoid == "argmax" else 1) for x in windows)
        self.terms = 2 * math.prod(self.taps) if len(windows) > 1 and self.divided else own_terms
        self.moved = sum({access.buffer: access.bytes for access in region.accesses}.values())
        is_ragged = region.most(region.kept[-1:]) * self.stencil.itemsize % SECTOR_BYTES > 0
        self.ragged_share = is_ragged * sum(x.bytes for x in region.accesses if x.is_write) / self.moved


class _Thread:
    """What one does. A step is a pass of its loop, if it has one."""

    def __init__(self, problem: _Problem, runs: Runs, vector: int, looped: int) -> None:
        self.problem, self.vector, region, fastest = problem, vector, problem.region, problem.stencil.fastest
        unrolled = {**runs, **dict(zip(region.group.windows[looped:], problem.taps[looped:], strict=True))}
        each = {node: self._loads(node, index, unrolled) for node, index in problem.reads}
        written = (problem.stencil.traffic(region.buffers[x], index, runs, vector) for x, index in problem.writes)
        loads, stores = sum(each.values(), Traffic()), sum(written, Traffic())
        outputs, self.steps = math.prod(runs.values()), math.prod(problem.taps[:looped])
        divisions = sum(runs[axis] for axis in problem.divided) * max(problem.taps, default=1)
        self.instructions = outputs * vector * problem.terms + self.steps * loads.instructions + stores.elements
        self.instructions += _THREAD_INSTRUCTIONS + _DIVISION_INSTRUCTIONS * divisions
        self.lines = self.steps * loads.lines + stores.lines
        self.registers = 15 + 0.55 * loads.words + outputs * vector * (1 if looped else 0.2)
        operations = outputs * (problem.terms / self.steps + 2) + 2 * loads.elements / vector
        self.compile_seconds = stencil.compile_seconds(loads.accesses + stores.accesses, operations)
        self.count = math.prod(math.ceil(region.most([axis]) / runs.get(axis, 1)) for axis in region.kept) / vector
        loaded = sum(x.elements * node.dtype.itemsize for node, x in each.items() if node not in problem.weights)
        rows, width = outputs / runs.get(fastest, 1), vector * runs.get(fastest, 1) * problem.stencil.itemsize
        self.slowness = 1 + _HALO_COST * loaded * self.steps * self.count / problem.moved + _NARROW_COST / width
        self.slowness += (_ROWS_COST + _RAGGED_ROWS_COST * problem.ragged_share) * math.log2(rows)

    def microseconds(self, warps: int) -> float:
        problem, target = self.problem, self.problem.region.target
        moving, each = problem.moved / target.bytes_per_us, self.count / target.multiprocessors
        if (starting := self.count / (32 * warps) / _BLOCKS_PER_US) > 0.94 * moving:
            return 3 + starting + 2 * moving
        waiting = each / stencil.resident_threads(self.registers) * _LATENCY_US * (0.8 + 0.2 * self.steps)
        moving *= 0.93 * (self.slowness + 0.006 * (warps == 2) + 0.05 * (self.steps > 1))
        return 3 + stencil.microseconds(moving, each * self.instructions, each * self.lines, waiting)

    def _loads(self, node: Node, index: Shape, runs: Runs) -> Traffic:
        """Weights are packed for lanes that are vectors. For others, each lane's lie in a line of their own."""
        buffer, is_weight = self.problem.region.buffers[node], node in self.problem.weights
        if is_weight and self.vector > 1:
            buffer = replace(buffer, dtype=node.dtype.arithmetic)
        traffic = self.problem.stencil.traffic(buffer, index, runs, self.vector)
        return replace(traffic, lines=traffic.lines * 16) if is_weight and self.vector == 1 else traffic


def _moving(region: Region) -> Band:
    """The axes along which neighbours read the same: as a window slides, or as upsampling repeats."""
    digits = (expr.only_atom(i) for read in region.group.reads for i in read.at if expr.has_digits(i))
    cut = {axis for x in digits if isinstance(x, expr.Digit) and x.modulus for axis in expr.indices(x.base)}
    indices = [i for read in region.group.reads for i in read.at]
    return tuple(a for a in region.kept if a in region.sliding or (a not in cut and stencil.period(a, indices) > 1))


def weights(region: Region) -> dict[Node, int]:
    """What is small and is read at each tap, with gaps along the lanes; and the dim that those run along."""
    point, found = region.point({axis: expr.of(axis) for axis in region.kept}), {}
    for read, access in zip(region.group.reads, region.accesses, strict=False):
        is_gathered = access not in region.major and region.stride(access, region.kept[-1]) > 1
        if is_gathered and expr.indices(*read.at).intersection(region.group.windows):
            dims = [dim for dim, i in enumerate(expr.locate(read.at, point)) if region.kept[-1] in expr.indices(i)]
            found[read.node] = dims[-1]
    return found


def sums(region: Region) -> list[Element]:
    """The outermost windows that add."""
    found, seen, pending = [], set(), list(region.group.writes)
    loaded = {read.node for read in region.group.reads}
    while pending:
        node, index = element = pending.pop()
        if element not in seen and node not in loaded:
            seen.add(element)
            if isinstance(node, Map | View | Pick):
                pending += (Element(x, operand_index(node, x, index)) for x in node.operands)
            elif isinstance(node, Window) and node.monoid == "add":
                found.append(element)
    return found
