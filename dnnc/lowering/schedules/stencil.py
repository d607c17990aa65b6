"""The patches of neighbours that a lane may take, and what they cost. Windows over images and taps share this.

Loads are counted from the index expressions, so strides, scales and dilations need no rules of their own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from dnnc.ir import expr
from dnnc.ir.expr import Index, Shape, Size
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost, pointwise
from dnnc.lowering.target import VECTOR_BYTES, Buffer

Runs = Mapping[Index, int]

_LONGEST_RUN = 20
_LONGEST_PERIOD = 8
_MOST_PADDING = 1.15

# Of one multiprocessor, and fitted to timings on an H100.
_INSTRUCTIONS_PER_US = 1.8e5
_LINES_PER_US = 1.4e5


@dataclass(frozen=True)
class Traffic:
    """Of one thread, for one patch."""

    elements: float = 0
    narrow: float = 0
    """The elements that have to be converted."""
    accesses: float = 0
    """Instructions."""
    lines: float = 0
    """The cache lines that its warp asks for."""
    words: float = 0
    """Registers, if all were loaded at once."""

    @property
    def instructions(self) -> float:
        """With the addresses, the masks and the conversions."""
        return self.accesses + self.narrow + 0.2 * self.words

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class Stencil:
    """Windows move along the `moving` axes, and memory runs along the `fastest`, which may be one of them."""

    def __init__(self, region: Region, indices: Sequence[Size], moving: Sequence[Index], fastest: Index) -> None:
        self.region, self.moving, self.fastest = region, moving, fastest
        self.periods = {axis: period(axis, indices) for axis in moving}
        self.itemsize = max(access.buffer.dtype.itemsize for access in region.major)

    def patches(self) -> Iterator[dict[Index, int]]:
        """The smallest first."""
        return (dict(zip(self.moving, runs, strict=True)) for runs in itertools.product(*map(self._runs, self.moving)))

    def vectors(self) -> list[int]:
        """How many lanes a thread may have."""
        if self.fastest in self.moving:
            return [1]
        widest = math.gcd(expr.content(self.fastest.extent), VECTOR_BYTES // self.itemsize)
        return sorted({max(widest // n, 1) for n in (1, 2, 4)})

    def traffic(self, buffer: Buffer, index: Shape, runs: Runs, vector: int) -> Traffic:
        """`runs` also has the extents of the windows that are unrolled."""
        counts = [_distinct(i, tuple(x for x in runs.items() if x[0] in expr.indices(i))) for i in index]
        along = math.prod(n for n, i in zip(counts, index, strict=True) if self.fastest in expr.indices(i))
        rows, size = math.prod(counts) / along, buffer.dtype.itemsize
        if self.fastest not in expr.indices(*index):
            along, accesses, pitch = 1, 1.0, 0
        elif self.fastest in self.moving:
            pitch, width = _pitch(buffer, index, self.fastest, runs[self.fastest])
            accesses = min(pitch, along) / width + math.ceil(0.7 * max(along - pitch, 0))
        else:
            along, accesses, pitch = vector, math.ceil(vector * size / VECTOR_BYTES), vector
        lines, words = accesses * max(pitch * size / 4, 1), max(along * size / 4, accesses)
        return Traffic(*(rows * n for n in (along, along * (size < 4), accesses, lines, words)))

    def _runs(self, axis: Index) -> list[int]:
        """Whole periods. Along memory they must be vectors, or neighbouring lanes would not be neighbours there."""
        found, extent = [least := self.periods[axis]], self.region.most([axis])
        if axis == self.fastest:
            vectors = pointwise.vector_runs(self.region, axis)
            return found + [n for n in vectors if n > least and n % least == 0 and n * self.itemsize <= VECTOR_BYTES]
        for run in sorted(range(least, _LONGEST_RUN + 1, least), key=lambda run: (cost.padding(extent, run), -run)):
            if cost.padding(extent, run) <= _MOST_PADDING and all(max(run, n) >= 1.25 * min(run, n) for n in found):
                found.append(run)
        return sorted(found)


def period(axis: Index, indices: Sequence[Size]) -> int:
    """The shortest run in which no index divides a position along the axis; 1 if there is no short one."""
    own = [i for i in indices if axis in expr.indices(i)]
    others: dict[Index, Size] = dict.fromkeys(expr.indices(*own), 0)
    for run in range(1, _LONGEST_PERIOD + 1):
        if not expr.has_digits(*(expr.substitute(i, others | {axis: expr.of(axis) * run}) for i in own)):
            return run
    return 1


@lru_cache(1 << 8)
def _pitch(buffer: Buffer, index: Shape, axis: Index, run: int) -> tuple[int, int]:
    """How far apart neighbouring lanes are, and how many elements make a vector."""
    origin: dict[Index, Size] = dict.fromkeys(expr.indices(*index), 0)
    start, following = (expr.locate(index, origin | {axis: at}) for at in (0, run))
    pitch = max(abs(expr.content(buffer.offset(following) - buffer.offset(start))), 1)
    rows = (expr.content(stride) for stride in buffer.strides if stride != 1)
    return pitch, math.gcd(pitch, VECTOR_BYTES // buffer.dtype.itemsize, *rows) if buffer.aligned else 1


@lru_cache(1 << 12)
def _distinct(index: Size, runs: tuple[tuple[Index, int], ...]) -> int:
    """How many values an index takes in a patch."""
    steps = ([(axis, expr.of(axis) * run + offset) for offset in range(run)] for axis, run in runs)
    return len({expr.substitute(index, dict(point)) for point in itertools.product(*steps)})


def resident_threads(registers: float) -> float:
    """On one multiprocessor."""
    return min(65536 / registers, 2048)


def microseconds(moving: float, instructions: float, lines: float, waiting: float) -> float:
    """From the times of memory and of latency, and a multiprocessor's counts. Limits near each other all cost."""
    times = moving, instructions / _INSTRUCTIONS_PER_US, lines / _LINES_PER_US, waiting
    return float(sum(time**6 for time in times) ** (1 / 6))


def compile_seconds(accesses: float, operations: float) -> float:
    """Triton walks the whole kernel for each access."""
    return 2e-5 * accesses * operations
