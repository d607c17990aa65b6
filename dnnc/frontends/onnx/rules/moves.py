"""The ways of moving elements that several rules share."""

from __future__ import annotations

from collections.abc import Sequence

from dnnc.frontends.onnx.builder import Builder
from dnnc.frontends.onnx.values import Value, broadcastable
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Size, is_nonnegative, product
from dnnc.ir.views import replaced


def counting(builder: Builder, extent: Size, trailing: int = 0) -> Value:
    """0, 1, 2, ..., with so many dims of 1 after it."""
    return builder.op("iota", shape=(extent, *[1] * trailing), axis=0, dtype=S32)


def positions(x: Value, axis: int) -> Value:
    """Of `x`'s elements along that axis."""
    return counting(x.builder, x.shape[axis], x.rank - 1 - x.axis(axis))


def per_channel(x: Value, rank: int, axis: int = 1) -> Value:
    """A vector along that axis of a tensor of that rank, or a scalar if it has one element."""
    return x.reshape() if (count := product(x.shape)) == 1 else x.reshape(count, *[1] * (rank - 1 - axis))


def biased(y: Value, bias: Value | None = None) -> Value:
    return y + per_channel(bias, y.rank) if bias else y


def unsqueezed(x: Value, axis: int) -> Value:
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


def moved(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(x.axis(target), order.pop(source))
    return x.transpose(*order)


def expanded(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcasts both ways, as ONNX does."""
    _, x = broadcastable([x.builder.full(0, x.dtype, shape), x])
    own, other = ((1,) * (max(x.rank, len(shape)) - len(s)) + tuple(s) for s in (x.shape, shape))
    both = tuple(m if n == 1 else n for n, m in zip(own, other, strict=True))
    return x if both == x.shape else x.op("broadcast", shape=both)


def joined(parts: Sequence[Value], axis: int) -> Value:
    first, *others = parts
    for dim in set(range(first.rank)) - {first.axis(axis)}:
        others = [x.with_extent(dim, first.shape[dim]) for x in others]
    return first.op("concat", *others, axis=axis) if others else first


def take(x: Value, axis: int, index: Value) -> Value:
    """`x` with the dims of `index` in place of `axis`. An index out of range gives 0."""
    flat = index.reshape(*replaced((1,) * x.rank, axis, product(index.shape)))
    return x.op("gather", flat, axis=axis).reshape(*replaced(x.shape, axis, *index.shape))


def sliced(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """A call at which `x` is too short for so many elements is refused."""
    extent, last = x.shape[axis], start + (count - 1) * step
    if (start, count, step) == (0, extent, 1):
        return x
    if count == 0:
        return x.builder.full(0, x.dtype, replaced(x.shape, axis, 0))
    is_inside = all(map(is_nonnegative, [count - 1, start, last, extent - 1 - start, extent - 1 - last]))
    is_fixed = all(isinstance(n, int) for n in (extent, start, count))
    if is_inside and (step < 0 or not is_fixed):  # `slice` would make a named dim a constant
        return take(x, axis, counting(x.builder, count) * step + start)
    if step < 0:
        return flipped(sliced(x, axis, last, count, -step), axis)
    shape = replaced(x.shape, axis, count)
    y = x.op("slice", axis=axis, start=start, stop=last + 1, step=step if step > 1 else None, expect=shape)
    return y if is_fixed and y.shape == shape else y.op("reshape", shape=shape)


def part(x: Value, axis: int, position: Size) -> Value:
    return sliced(x, axis, position, 1).reshape(*replaced(x.shape, axis))


def flipped(x: Value, axis: int) -> Value:
    return take(x, axis, counting(x.builder, x.shape[axis]) * -1 + (x.shape[axis] - 1))
