"""Resampling of 1 to 3 spatial dims."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from dnnc.errors import Error
from dnnc.ir.dtypes import S64
from dnnc.ir.expr import Size, ceildiv
from dnnc.ir.graph import Custom, Iota, Node
from dnnc.ir.maps import apply, cast, to_float, where
from dnnc.ir.reductions import over_windows
from dnnc.ir.views import own_index, replaced, view
from dnnc.primitives.registry import primitive


@primitive
def resample(x: Node, size: Sequence[Size], kind: Literal["nearest", "linear"]) -> Node:
    """`x[N, C, ...]` with spatial dims of `size`.

    `nearest` reads index `floor((o + 0.5) * in / out)`. `linear` has half-pixel centres, and repeats the edges.
    """
    if not 3 <= x.rank <= 5 or len(size) != x.rank - 2:
        raise Error(f"x must be [N, C] and 1 to 3 spatial dims, each with a size, not {list(x.shape)} and {list(size)}")
    if min(map(int, (*size, *x.shape[2:]))) < 1:
        raise Error(f"spatial dims must be at least 1, not {list(x.shape[2:])} and {list(size)}")
    form = _Nearest if kind == "nearest" else _Linear
    dims = [form(axis, int(x.shape[axis]), int(n)) for axis, n in enumerate(size, 2) if n != x.shape[axis]]
    y = x
    for dim in reversed(dims):
        y = dim.forward(y)

    def gradient(dy: Node, *_: Node) -> Node:
        for dim in dims:
            dy = dim.backward(dy)
        return dy

    return Custom(y.dtype, y.shape, (y, x), gradient) if x.dtype.is_float else y


@dataclass(frozen=True)
class _Dim:
    """Centres lie on a grid on which an input is `2 * outputs` wide, and an output `2 * inputs`."""

    axis: int
    inputs: int
    outputs: int

    def centre(self, output: Size) -> Size:
        return (2 * output + 1) * self.inputs

    def first_from(self, point: Size) -> Size:
        """The first output whose centre is not below it."""
        return ceildiv(point - self.inputs, 2 * self.inputs)

    def neighbours(
        self, x: Node, extent: int, taps: int, first: Callable[[Size], Size], guard: Callable[[Size, Size], Size]
    ) -> tuple[Node, Size, Size]:
        """With a last dim of taps; and the positions, in the result and in `x`, over the dims from the axis on."""
        shape = (*replaced(x.shape, self.axis, extent), taps)

        def positions(index: Sequence[Size]) -> tuple[Size, Size]:
            return index[0], first(index[0]) + index[-1]

        own, other = positions(own_index(shape)[self.axis :])
        found = view(x, shape, lambda i: replaced(i[:-1], self.axis, other), guards=[guard(own, other)])
        return found, *positions(own_index(shape[self.axis :]))


class _Nearest(_Dim):
    def forward(self, x: Node) -> Node:
        shape = replaced(x.shape, self.axis, self.outputs)
        return view(x, shape, lambda i: replaced(i, self.axis, self.centre(i[self.axis]) // (2 * self.outputs)))

    def backward(self, dy: Node) -> Node:
        width, taps = 2 * self.outputs, math.ceil(self.outputs / self.inputs)
        readers, _, _ = self.neighbours(
            dy,
            self.inputs,
            taps,
            lambda i: self.first_from(i * width),
            lambda i, o: (i + 1) * width - 1 - self.centre(o),
        )
        return over_windows("add", readers, 1)


class _Linear(_Dim):
    def forward(self, x: Node) -> Node:
        def first(output: Size) -> Size:
            return (self.centre(output) - self.outputs) // (2 * self.outputs)

        read, output, source = self.neighbours(
            to_float(x), self.outputs, 2, first, lambda o, i: 2 * self.outputs - 1 + self._distance(i, o)
        )
        return self._weighted(read, source, output)

    def backward(self, dy: Node) -> Node:
        def first(source: Size) -> Size:
            return self.first_from((2 * source - 1) * self.outputs + 1)

        taps = math.ceil(2 * self.outputs / self.inputs)
        read, source, output = self.neighbours(
            to_float(dy), self.inputs, taps, first, lambda i, o: 2 * self.outputs - 1 - self._distance(i, o)
        )
        return self._weighted(read, source, output)

    def _distance(self, source: Size, output: Size) -> Size:
        return self.centre(output) - (2 * source + 1) * self.outputs

    def _weighted(self, read: Node, source: Size, output: Size) -> Node:
        shape, width = read.shape[self.axis :], 2 * self.outputs
        distance, centre = (
            Iota(S64, shape, (), n, reach=4 * width * self.inputs)
            for n in (self._distance(source, output), self.centre(output))
        )
        share = (width - apply("abs", cast(distance, read.dtype))) * (1 / width)
        is_between = (centre >= self.outputs) & (centre <= width * self.inputs - self.outputs)
        return over_windows("add", read * where(is_between, share, 1), 1)
