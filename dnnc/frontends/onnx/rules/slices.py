"""Ops that cut a tensor, or extend it."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from dnnc.frontends.onnx.constants import Constant, integers, number, sizes
from dnnc.frontends.onnx.folding import least
from dnnc.frontends.onnx.rules.moves import counting, sliced, take
from dnnc.frontends.onnx.rules.numbers import modulo
from dnnc.frontends.onnx.rules.table import choice, rule_for
from dnnc.frontends.onnx.values import Value
from dnnc.ir.dtypes import BOOL
from dnnc.ir.expr import Size, ceildiv, is_nonnegative

_ENDLESS = 2**31 - 2
"""Exporters write the end of a dim as a number above this one."""


@rule_for("Split")
def _split(
    x: Value, split: Constant | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    axis, extent = x.axis(axis), x.shape[axis]
    each = ceildiv(extent, outputs)
    counts = [each] * (outputs - 1) + [extent - each * (outputs - 1)] if split is None else sizes(split)
    *starts, end = itertools.accumulate([0, *counts])
    x = x.with_extent(axis, end)
    return [sliced(x, axis, start, count) for start, count in zip(starts, counts, strict=True)]


@rule_for("Slice")
def _slice(
    x: Value, starts: Constant, ends: Constant, axes: Constant | None = None, steps: Value | None = None
) -> Value:
    bounds = list(zip(sizes(starts), sizes(ends), strict=True))
    dims, strides = range(len(bounds)) if axes is None else integers(axes), integers(steps or [1] * len(bounds))
    for (start, end), axis, step in zip(bounds, map(x.axis, dims), strides, strict=True):
        extent, back = x.shape[axis], int(step < 0)
        start = _bound(start, extent, 0, extent - back, is_upper=step < 0)
        end = _bound(end, extent, -back, extent - back, is_upper=step > 0)
        count = ceildiv(start - end if back else end - start, abs(step))
        x = sliced(x, axis, start, 0 if extent == 0 or is_nonnegative(-count) else count, step)
    return x


def _bound(position: Size, extent: Size, low: Size, high: Size, is_upper: bool) -> Size:
    """Along a named dim, a number that limits the slice, as in `x[:9]` or `x[-9:]`, is clamped at the call.

    Any other bound is taken to lie inside, and a call at which it does not is refused.
    """
    is_limit = isinstance(position, int) and (position >= 0) == is_upper
    if isinstance(position, int) and abs(position) > _ENDLESS and not isinstance(extent, int):
        return low if position < 0 else high
    if is_nonnegative(-1 - position):
        position = position + extent
    if is_nonnegative(low - position) or is_nonnegative(position - high):
        return low if is_nonnegative(low - position) else high
    if not is_limit:
        return position
    return low + least(position - low, high - low) if is_upper else high - least(high - position, high - low)


@rule_for("Pad")
def _pad(
    x: Value, pads: Constant, value: Value | float | None = None, axes: Value | None = None, mode: str = "constant"
) -> Value:
    widths, dims = sizes(pads), list(map(x.axis, integers(axes))) if axes else range(x.rank)
    before, after = (list[Size]([0] * x.rank) for _ in range(2))
    for dim, *ends in zip(dims, widths[: len(dims)], widths[len(dims) :], strict=True):
        cuts = [-n if is_nonnegative(-n) else 0 for n in ends]
        x = sliced(x, dim, cuts[0], x.shape[dim] - cuts[0] - cuts[1])
        before[dim], after[dim] = (n + cut for n, cut in zip(ends, cuts, strict=True))
    shape = tuple(a + n + b for a, n, b in zip(before, x.shape, after, strict=True))
    if mode == "constant":
        fill = 0 if value is None or (isinstance(value, Value) and 0 in value.shape) else number(value)
        padded = x.op(
            "pad", before=before, after=after, value=int(fill) if isinstance(fill, bool) else fill, expect=shape
        )
        if not isinstance(value, Value) or fill is not None:
            return padded
        inside = x.builder.full(1, BOOL, x.shape).op("pad", before=before, after=after, expect=shape)
        return inside.select(padded, value.reshape(), x.dtype)
    source = choice("mode", mode, _BEYOND_THE_EDGE)
    for dim in (dim for dim in dims if shape[dim] != x.shape[dim]):
        x = take(x, dim, source(counting(x.builder, shape[dim]) - before[dim], x.shape[dim]))
    return x


_BEYOND_THE_EDGE: dict[str, Callable[[Value, Size], Value]] = {
    "edge": lambda place, extent: place.clamp(0, extent - 1),
    "wrap": modulo,
    "reflect": lambda place, extent: (
        place * 0
        if extent == 1
        else abs(modulo(place + (extent - 1), 2 * extent - 2) - (extent - 1)).clamp(0, extent - 1)
    ),
}
