"""The window schedule's form for images: each lane computes a patch of neighbours along several axes.

A patch spans whole strides or scales, so that the divisions and the guards of its windows fold to constants.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dnnc.ir import expr
from dnnc.ir.graph import Map, Node, Pick, View, Window, operand_index
from dnnc.ir.groups import Element
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Point
from dnnc.lowering.kernel import Kernel
from dnnc.lowering.region import Band, Region
from dnnc.lowering.scalars import convert
from dnnc.lowering.schedules import cost, pointwise, stencil
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.schedules.stencil import K, Runs, Stencil, Traffic
from dnnc.lowering.target import SECTOR_BYTES, Buffer
from dnnc.lowering.widening import Widening

_PACKING_LANES = 128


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
    model = _Model(region)
    for at, runs in enumerate(model.stencil.patches()):
        for vector, looped in itertools.product(model.stencil.vectors(), model.loops):
            work = model.work(runs, vector, looped)
            if at == 0 or (work.seconds < 4 and work.registers < 256):
                for warps in (2, 4, 8):
                    config = Patch("window", warps, (32 * warps * vector,), pointwise.unrolled(region, runs), looped=looped)
                    yield config, model.time(work, warps) * (1 + 0.05 * work.seconds**2)


@dataclass(frozen=True)
class _Work:
    threads: float
    instructions: float
    lines: float
    registers: float
    seconds: float
    rereads: float
    rows: int
    steps: int
    width: float


class _Model:
    def __init__(self, region: Region) -> None:
        self.region, group = region, region.group
        point = region.point({axis: expr.of(axis) for axis in region.kept})
        self.reads, self.writes = ([(x, expr.locate(at, point)) for x, at in part] for part in (group.reads, group.writes))
        self.indices = [i for _, index in self.reads for i in index]
        self.stencil = Stencil(region, self.indices, _moving(region), region.kept[-1])
        self.taps = [int(axis.extent) for axis in group.windows]
        self.weights = weights(region)
        may_loop = [x.reduce.extents for x in sums(region)] == [tuple(self.taps)]
        self.loops = [n for n in range(len(self.taps) * may_loop + 1) if n == 0 or math.prod(self.taps[n - 1 :]) > 16]
        self.windows = [x for x in group.nodes() if isinstance(x, Window) and x not in region.buffers]
        self.divided = [a for a in self.stencil.moving if self.stencil.periods[a] == 1 and any(expr.has_digits(i) and a in expr.indices(i) for i in self.indices)]

    def work(self, runs: Runs, vector: int, looped: int) -> _Work:
        region, st = self.region, self.stencil
        every = {**runs, **dict(zip(region.group.windows[looped:], self.taps[looped:], strict=True))}
        each = {}
        for node, index in self.reads:
            buffer = region.buffers[node]
            if node in self.weights and vector > 1:
                buffer = replace(buffer, dtype=node.dtype.arithmetic)
            each[node] = st.traffic(buffer, index, every, vector)
            if node in self.weights and vector == 1:
                each[node] = replace(each[node], lines=each[node].lines * 16)
        loads = sum(each.values(), Traffic())
        stores = sum((st.traffic(region.buffers[node], index, runs, vector) for node, index in self.writes), Traffic())
        outputs, steps = math.prod(runs.values()), math.prod(self.taps[:looped])
        terms = outputs * sum(math.prod(map(int, x.extents)) * (3 if x.monoid == "argmax" else 1) for x in self.windows) / steps
        if len(self.windows) > 1 and self.divided:
            terms = outputs * math.prod(self.taps) * 2
        step = K["term"] * terms * vector + loads.narrow + K["ld"] * loads.accesses + K["op"] * loads.words
        instructions = steps * step + stores.elements + K["fixed"] + K["dig"] * sum(runs[a] for a in self.divided) * max(self.taps, default=1)
        threads = math.prod(math.ceil(region.most([a]) / runs.get(a, 1)) for a in region.kept) / vector
        registers = K["r0"] + K["rw"] * loads.words + K["ra"] * outputs * vector * (1 if looped else 0.5)
        seconds = stencil.compile_seconds(loads.accesses + stores.accesses, terms + 2 * loads.elements / vector + 2 * outputs)
        rereads = sum(t.elements * n.dtype.itemsize for n, t in each.items() if n not in self.weights) * steps * threads
        rows = math.prod(run for axis, run in runs.items() if axis != st.fastest)
        return _Work(threads, instructions, steps * loads.lines + stores.lines, registers, seconds, rereads, rows, steps, vector * runs.get(st.fastest, 1) * st.itemsize)

    def time(self, work: _Work, warps: int) -> float:
        region = self.region
        moved = sum({a.buffer: a.bytes for a in region.accesses}.values())
        written = sum(a.bytes for a in region.accesses if a.is_write)
        is_ragged = region.most(region.kept[-1:]) * self.stencil.itemsize % SECTOR_BYTES > 0
        slow = 1 + K["halo"] * work.rereads / moved + K["foot"] * math.log2(work.rows) + K["rag"] * is_ragged * written / moved * math.log2(work.rows) + K["narrow"] * 4 / work.width + K["w"] * (warps == 2)
        each = work.threads / region.target.multiprocessors
        return 3 + stencil.together(
            0.93 * moved * slow / region.target.bytes_per_us,
            each * work.instructions / (K["rate"] * 7576),
            each * work.lines * K["l1"] / 56000,
            each / stencil.resident_threads(work.registers) * K["lat"] * (1 + K["looplat"] * (work.steps - 1)) * 0.5,
        ) if work.threads / (32 * warps) / 1600 < moved / 3.2e6 else work.threads / (32 * warps) / 1600 + 2 * moved / 3e6


def _moving(region: Region) -> Band:
    """The axes along which neighbours read the same: as a window slides, or as upsampling repeats."""
    digits = (expr.only_atom(i) for read in region.group.reads for i in read.at if expr.has_digits(i))
    cut = {axis for x in digits if isinstance(x, expr.Digit) and x.modulus for axis in expr.indices(x.base)}
    indices = [i for read in region.group.reads for i in read.at]
    return tuple(a for a in region.kept if a in region.sliding or (a not in cut and stencil.period(a, indices) > 1))


def build(region: Region, config: Patch) -> list[Kernel]:
    emitter, kernels = Widening(region.emitter()), []
    for node, dim in (weights(region) if config.lanes[0] > config.threads else {}).items():
        packed, kernel = _pack(region, region.buffers[node], dim)
        emitter.buffers = {**emitter.buffers, node: packed}
        kernels.append(kernel)

    def prepare(points: Sequence[Point]) -> None:
        for window in sums(region) if config.looped else ():
            emitter.sum_in_one_loop(window, points, config.looped)

    return [*kernels, pointwise.nest(region, config, emitter, prepare)]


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


def _pack(region: Region, source: Buffer, dim: int) -> tuple[Buffer, Kernel]:
    """Copies it, so that memory runs along `dim`."""
    builder, count = Builder(region.buckets), expr.product(source.shape)
    order = (*(other for other in range(len(source.shape)) if other != dim), dim)
    packed, blocks = Buffer.dense("packed", source.dtype.arithmetic, source.shape, order), expr.ceildiv(count, _PACKING_LANES)
    position = builder.block_id(blocks) * _PACKING_LANES + builder.lanes(builder.axis(_PACKING_LANES))
    index = expr.unflatten(builder.variable("i", position, count), source.shape)
    builder.store(builder.address(packed, index), convert(builder, builder.load(builder.address(source, index)), packed.dtype))
    return packed, builder.finish(f"{region.name}_window_pack", blocks, _PACKING_LANES // 32)
