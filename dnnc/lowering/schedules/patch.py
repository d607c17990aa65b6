"""The window schedule's form for images: each lane computes a patch of neighbours along several axes.

A patch spans whole strides or scales, so that the divisions and the guards of its windows fold to constants.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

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
from dnnc.lowering.target import Buffer

_PACKING_LANES = 128


@dataclass(frozen=True)
class Patch(Config):
    looped: int = 0
    """How many of a sum's window axes are a loop. The others are unrolled."""
    wide: bool = False

    def __str__(self) -> str:
        return super().__str__() + f" looped={self.looped}" * (self.looped > 0) + " wide" * self.wide


def applies(region: Region) -> bool:
    """Whether the large accesses run along one axis, and results share reads along two, or share weights."""
    moving = _moving(region)
    is_along = bool(moving) and all(region.stride(access, region.kept[-1]) <= 8 for access in region.major)
    return is_along and (len(moving) > 1 or bool(weights(region)))


def configs(region: Region) -> Estimates:
    fastest, moving, windows = region.kept[-1], _moving(region), region.group.windows
    indices = [i for read in region.group.reads for i in read.at]
    widest = 1 if fastest in moving else cost.vector_width(region, region.leader, fastest)
    taps = [int(w.extent) for w in windows]
    may_loop = [x.reduce.extents for x in sums(region)] == [tuple(taps)] and math.prod(taps) > 16
    for runs in stencil.patches(moving, fastest, indices, region):
        for vector, looped, warps, wide in itertools.product({widest, max(widest // 2, 1), max(widest // 4, 1)}, range(1 + may_loop), (2, 4, 8), (False, True)):
            if wide and (vector == 1 or not weights(region) or region.leader.buffer.dtype.itemsize > 2):
                continue
            every = runs | {w: int(w.extent) for w in windows[looped:]}
            outputs = math.prod(runs.values())
            loads = sum({read.node: math.prod(stencil.touched(read.at, every)) for read in region.group.reads}.values())
            if outputs == min(outputs, 4) or (outputs * vector <= 128 and loads * vector <= 420 and outputs * min(math.prod(taps[looped:]), 49) <= 800):
                config = Patch("window", warps, (32 * warps * vector,), pointwise.unrolled(region, runs), looped=looped, wide=wide)
                yield config, loads / outputs * (taps[0] if looped else 1) * (1 + 1 / vector) + outputs * vector / 10


def _moving(region: Region) -> Band:
    """The axes along which neighbours read the same: as a window slides, or as upsampling repeats."""
    digits = (expr.only_atom(i) for read in region.group.reads for i in read.at if expr.has_digits(i))
    cut = {axis for x in digits if isinstance(x, expr.Digit) and x.modulus for axis in expr.indices(x.base)}
    indices = [i for read in region.group.reads for i in read.at]
    return tuple(a for a in region.kept if a in region.sliding or (a not in cut and stencil.period(a, indices) > 1))


def build(region: Region, config: Patch) -> list[Kernel]:
    emitter, kernels = stencil.Widening(region), []
    for node, dim in (weights(region) if config.lanes[0] > config.threads else {}).items():
        packed, kernel = _pack(region, region.buffers[node], dim, config.wide)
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


def _pack(region: Region, source: Buffer, dim: int, wide: bool) -> tuple[Buffer, Kernel]:
    """Copies it, so that memory runs along `dim`."""
    builder, count = Builder(region.buckets), expr.product(source.shape)
    order = (*(other for other in range(len(source.shape)) if other != dim), dim)
    packed, blocks = Buffer.dense("packed", source.dtype.arithmetic if wide else source.dtype, source.shape, order), expr.ceildiv(count, _PACKING_LANES)
    position = builder.block_id(blocks) * _PACKING_LANES + builder.lanes(builder.axis(_PACKING_LANES))
    index = expr.unflatten(builder.variable("i", position, count), source.shape)
    builder.store(builder.address(packed, index), convert(builder, builder.load(builder.address(source, index)), packed.dtype))
    return packed, builder.finish(f"{region.name}_window_pack", blocks, _PACKING_LANES // 32)
