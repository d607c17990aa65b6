"""What a lane's patch of neighbours reads, counted from the index expressions. Windows and taps rank theirs by it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from dnnc.ir import expr
from dnnc.ir.dtypes import BF16, F32
from dnnc.ir.expr import Index, Shape, Size
from dnnc.ir.graph import Map
from dnnc.lowering.emitter import Emitter
from dnnc.lowering.kernel import Operand
from dnnc.lowering.monoids import State
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.cost import padding
from dnnc.lowering.target import VECTOR_BYTES, Buffer

_LONGEST_RUN = 16
_LONGEST_PERIOD = 8
_MOST_PADDING = 1.15


class Widening(Emitter):
    """Each bf16 is converted by several lanes, so that is worth doing in fewer instructions."""

    def __init__(self, region: Region) -> None:
        plain = region.emitter()
        super().__init__(plain.builder, plain.buffers)

    def _scalar(self, node: Map, operands: State) -> Operand:
        if node.op == "cast" and (operands[0].dtype, node.dtype) == (BF16, F32):
            return self.builder.apply("widen_bf16", *operands, dtype=F32, name="wide")
        return super()._scalar(node, operands)


def period(axis: Index, indices: Collection[Size]) -> int:
    """The shortest run in which no index divides a position along the axis; 1 if there is no short one."""
    own = [i for i in indices if axis in expr.indices(i)]
    others: dict[Index, Size] = dict.fromkeys(expr.indices(*own), 0)
    for run in range(1, _LONGEST_PERIOD + 1):
        if not expr.has_digits(*(expr.substitute(i, others | {axis: expr.of(axis) * run}) for i in own)):
            return run
    return 1


def runs(extent: int, period: int) -> list[int]:
    """Whole periods that fit the extent well, each at least a quarter longer than the one before."""
    found = [period]
    fitting = (run for run in range(period, _LONGEST_RUN + 1, period) if padding(extent, run) <= _MOST_PADDING)
    for run in sorted(fitting, key=lambda run: (padding(extent, run), -run)):
        if all(max(run, other) >= 1.25 * min(run, other) for other in found):
            found.append(run)
    return sorted(found)


@lru_cache(1 << 12)
def distinct(index: Size, runs: tuple[tuple[Index, int], ...]) -> int:
    """How many values an index takes in a patch."""
    steps = ([(axis, expr.of(axis) * run + offset) for offset in range(run)] for axis, run in runs)
    return len({expr.substitute(index, dict(point)) for point in itertools.product(*steps)})


def patches(axes: Sequence[Index], fastest: Index, indices: Collection[Size], region: Region) -> Iterator[dict[Index, int]]:
    """A run for each axis. Along the fastest it must be a vector, or neighbouring lanes would not be neighbours."""
    choices = []
    for axis in axes:
        least = period(axis, indices)
        vectors = [run for run in (2, 4, 8, 16) if expr.content(axis.extent) % run == 0 and run % least == 0]
        choices.append(sorted({least, *vectors}) if axis == fastest else runs(region.most([axis]), least))
    return (dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*choices))


def touched(index: Shape, runs: Mapping[Index, int]) -> list[int]:
    """How many positions along each dim."""
    return [distinct(i, tuple(x for x in runs.items() if x[0] in expr.indices(i))) for i in index]
