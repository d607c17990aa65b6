"""Reads at positions that are data. An index out of range gives 0, where ONNX calls it an error."""

from __future__ import annotations

import functools
import operator

from dnnc.frontends.onnx.constants import number, sizes
from dnnc.frontends.onnx.rules.moves import counting, part, per_channel, positions, sliced, take, unsqueezed
from dnnc.frontends.onnx.rules.numbers import modulo, truncated
from dnnc.frontends.onnx.rules.table import choice, rule_for
from dnnc.frontends.onnx.values import Value
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Shape, Size, is_nonnegative, product
from dnnc.ir.views import normalize_axis


def from_the_start(index: Value, extent: Size) -> Value:
    # In 32 bits the sum cannot overflow, which spares the kernel a check.
    index = index.to(S32) if isinstance(extent, int) and extent < 2**31 else index
    return (index < 0).select(index + extent, index)


def flat_index(index: Value, shape: Shape) -> Value:
    """The row-major position of the coordinates that lie along its last dim."""
    places = (from_the_start(part(index, index.rank - 1, dim), extent) for dim, extent in enumerate(shape))
    return functools.reduce(operator.add, (place * product(shape[dim + 1 :]) for dim, place in enumerate(places)))


@rule_for("Gather")
def _gather(x: Value, index: Value, axis: int = 0) -> Value:
    axis, extent = x.axis(axis), x.shape[axis]
    if not index.rank and (position := number(index)) is not None:
        start = int(position) + (extent if position < 0 else 0)
        if is_nonnegative(start) and is_nonnegative(extent - 1 - start):
            return part(x, axis, start)
    return take(x, axis, from_the_start(index, extent))


@rule_for("GatherElements")
def _gather_elements(x: Value, index: Value, axis: int = 0) -> Value:
    for dim in set(range(x.rank)) - {x.axis(axis)}:
        x = sliced(x, dim, 0, index.shape[dim])
    return x.op("gather", from_the_start(index, x.shape[axis]), axis=axis)


@rule_for("GatherND")
def _gather_nd(x: Value, index: Value, batch_dims: int = 0) -> Value:
    for dim in range(batch_dims):
        index = index.with_extent(dim, x.shape[dim])
    end = batch_dims + int(index.shape[-1])
    batch, indexed, rest = (x.shape[:batch_dims], x.shape[batch_dims:end], x.shape[end:])
    flat = flat_index(index, indexed).reshape(product(batch), product(index.shape[batch_dims:-1]), 1)
    rows = x.reshape(product(batch), product(indexed), product(rest))
    return rows.op("gather", flat, axis=1).reshape(*index.shape[:-1], *rest)


@rule_for("OneHot")
def _one_hot(index: Value, depth: Value, values: Value, *, opset: int, axis: int = -1) -> Value:
    (count,), axis = sizes(depth), normalize_axis(axis, index.rank + 1)
    index = truncated(index) if index.dtype.is_float else index
    hot = unsqueezed(from_the_start(index, count) if opset >= 11 else index, axis)
    is_on = hot.equals(counting(index.builder, count, index.rank - axis))
    return is_on.select(part(values, 0, 1), part(values, 0, 0), values.dtype)


def _gather_along(x: Value, axis: int, index: Value) -> Value:
    return x.op("gather", index.reshape(*[1] * (x.rank - index.rank), *index.shape), axis=axis)


@rule_for("ReverseSequence")
def _reverse_sequence(x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0) -> Value:
    time, ends = positions(x, time_axis), per_channel(lengths.with_extent(0, x.shape[batch_axis]), x.rank, batch_axis)
    return _gather_along(x, time_axis, (time < ends).select(ends - 1 - time, time))


@rule_for("TensorScatter")
def _tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, axis: int = -2, mode: str = "linear"
) -> Value:
    """Each place of the cache reads the update that is meant for it, if there is one."""
    first = per_channel(starts.with_extent(0, update.shape[0]), cache.rank, 0) if starts else 0
    source = positions(cache, axis) - first
    if choice("mode", mode, {"linear": False, "circular": True}):
        source = modulo(source, cache.shape[axis])
    return ((source > -1) & (source < update.shape[axis])).select(
        _gather_along(update, axis, source), cache, cache.dtype
    )
