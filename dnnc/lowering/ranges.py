"""Wide ranges of sizes, each of which one general kernel serves. Dims up to 256 fall into at most four of them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dnnc.ir import expr
from dnnc.ir.expr import Symbol
from dnnc.ir.graph import Dot
from dnnc.lowering.region import Region
from dnnc.lowering.target import Buckets, next_power_of_two

_MOST_SIZE = 256
_FIRST_TOP = 16


def deciding_sizes(region: Region) -> frozenset[tuple[Symbol, int]]:
    """Those that its config depends on. That of a cell with products is the same for any number of steps."""
    multiplies = any(isinstance(node, Dot) for scan in region.group.scans for node in scan.body.nodes())
    return frozenset((x, region.ceilings[x]) for x in (_leading(region, region.dims) if multiplies else region.dims))


def have_a_range(sizes: Iterable[tuple[Symbol, int]]) -> bool:
    """Larger sizes keep their own buckets: there are few of those, and a poor config costs more."""
    return any(ceiling <= _MOST_SIZE for _, ceiling in sizes)


def ends_of_range(region: Region) -> tuple[Region, Region]:
    """The region at both ends of its range. A kernel for the upper one is right for all of it.

    The dims that matter most count by their product, and all values of the others lie in one range.
    """
    ceilings = region.buckets.ceilings
    small = {symbol for symbol in region.dims if ceilings[symbol] <= _MOST_SIZE}
    leading = sorted(_leading(region, small), key=str)
    others = dict.fromkeys(small - _widths(region), _MOST_SIZE)
    own = {symbol: next_power_of_two(ceilings[symbol]) for symbol in leading}
    top, step = _FIRST_TOP, 4 ** len(leading)
    while top < math.prod(own.values()):
        top *= step
    lower = dict.fromkeys(leading, 1) | dict.fromkeys(leading[:1], max(2 * top // step, 1))
    upper = own | {symbol: own[symbol] * top // math.prod(own.values()) for symbol in leading[:1]}
    least, most = (
        Region(region.name, region.group, region.buffers, Buckets({**ceilings, **others, **end}), region.target)
        for end in (lower, upper)
    )
    return least, most


def axis_lengths(region: Region) -> tuple[int, ...]:
    """Two distributions of one product over its dims are alike only where those have merged into one axis."""
    bands = () if region.recurrence else (region.kept, *region.spaces.values())
    return tuple(region.most([axis]) for band in bands for axis in band)


def _leading(region: Region, among: set[Symbol]) -> set[Symbol]:
    """Those in the first extent that has any: a cell's batch, a product's rows, or the length of a reduction."""
    if scan := region.recurrence:
        return scan.batch_symbols & among
    if region.matrix:
        stack, *sides = map(region.extent, region.matrix)
        extents = [*sides, *region.group.depths, stack]
    else:
        extents = list(map(region.extent, [*region.spaces.values(), region.kept]))
    return next(filter(None, (expr.symbols(extent) & among for extent in extents)), set())


def _widths(region: Region) -> set[Symbol]:
    """The dims along which memory runs. Lanes past their end would be wasted."""
    pairs = (pair for buffer in region.buffers.values() for pair in zip(buffer.shape, buffer.strides, strict=True))
    return expr.symbols(*(extent for extent, stride in pairs if stride == 1))
