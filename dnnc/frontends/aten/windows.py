"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import dnnc.ops as ops
from dnnc.errors import Error
from dnnc.frontends.aten.table import Rule, Tensor, reshaped, rule_for, whole_rule_for, wide


@rule_for("convolution")
def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *,
    to: Tensor,
) -> Any:
    dims, (count, each, *kernel) = x.dim() - 2, w.shape
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "dtype": wide(to)}
    if transposed:
        # From [C, O / groups, k...] to [O, C / groups, k...].
        w = ops.transpose(ops.reshape(w, [groups, count // groups, each, *kernel]), [0, 2, 1, *range(3, dims + 3)])
        after = [a - b for a, b in zip(_each(padding, dims), _each(output_padding, dims), strict=True)]
        y = ops.deconv(x, ops.reshape(w, [groups * each, count // groups, *kernel]), padding_after=after, **options)
    else:
        y = ops.conv(x, w, **options)
    return ops.reorder(y if bias is None else ops.add(y, ops.reshape(bias, [-1, *[1] * dims])), dtype=to.dtype)


def _each(setting: Sequence[int], dims: int) -> list[int]:
    return list(setting) * (dims // len(setting))


def _pooling(name: str) -> Callable[[Rule], Rule]:
    """Registers `rule(x, to, ...)`, whose first two always have a batch dim."""

    def register(rule: Rule) -> Rule:
        def batched(dims: int, x: Tensor, *settings: Any, to: Tensor) -> Any:
            lead = [1] * (dims + 2 - x.dim())
            return reshaped(rule(reshaped(x, [*lead, *x.shape]), to.new_empty([*lead, *to.shape]), *settings), to.shape)

        for dims in (1, 2, 3):
            whole_rule_for(f"{name}{dims}d")(partial(batched, dims))
        return rule

    return register


def _geometry(
    x: Tensor, to: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> dict[str, list[int]]:
    """With `ceil_mode`, the last window may reach past the padding."""
    kernel, stride, padding, dilation = (_each(n, x.dim() - 2) for n in (kernel, stride or kernel, padding, dilation))
    after = [
        max(before, (places - 1) * step + (taps - 1) * gap + 1 - extent - before)
        for extent, places, taps, step, before, gap in zip(
            x.shape[2:], to.shape[2:], kernel, stride, padding, dilation, strict=True
        )
    ]
    return {"kernel": kernel, "stride": stride, "padding": padding, "padding_after": after, "dilation": dilation}


@_pooling("max_pool")
def _max_pool(
    x: Tensor,
    to: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    return ops.pool(x, "max", **_geometry(x, to, kernel, stride, padding, dilation))


@_pooling("avg_pool")
def _average_pool(
    x: Tensor,
    to: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    if not to.is_floating_point():
        raise Error("dnnc.jit takes average pooling only of floats")
    geometry = _geometry(x, to, kernel, stride, padding, [1])
    before, after = geometry["padding"], geometry["padding_after"]
    if divisor:
        mean = ops.pool(x, "avg_include_padding", **geometry, dtype=wide(to))
        return ops.mul(mean, math.prod(geometry["kernel"]) / divisor, dtype=to.dtype)
    if count_include_pad and before == after:
        return ops.pool(x, "avg_include_padding", **geometry)
    if count_include_pad:  # what lies past the padding does not count
        x = ops.pad(x, [0, 0, *before], [0, 0, *before])
        geometry |= {"padding": [0], "padding_after": [a - b for a, b in zip(after, before, strict=True)]}
    return ops.pool(x, "avg_exclude_padding", **geometry)


@_pooling("adaptive_avg_pool")
def _adaptive_average_pool(x: Tensor, to: Tensor, size: Sequence[int]) -> Any:
    kernel = [n // m if 0 < m <= n and n % m == 0 else 1 for n, m in zip(x.shape[2:], size, strict=True)]
    y = ops.pool(x, "avg_include_padding", kernel, kernel, dtype=wide(to))
    for dim, places in enumerate(size, 2):
        y = y if y.shape[dim] == places else _uneven_means(y, dim, places)
    return ops.reorder(y, dtype=to.dtype)


def _uneven_means(x: Tensor, dim: int, places: int) -> Any:
    """Of the elements that overlap each of so many equal stretches."""
    extent, trailing = x.shape[dim], [1] * (x.dim() - dim - 1)
    element = ops.mul(ops.iota([extent, *trailing], 0), places, dtype=torch.long)
    ahead = ops.sub(element, ops.mul(ops.iota([places, 1, *trailing], 0), extent, dtype=torch.long))
    overlaps = ops.min(ops.gt(ahead, -places), ops.lt(ahead, extent), dtype=torch.bool)
    terms = ops.select(ops.reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]]), 0, overlaps)
    total = ops.reduce(terms, "sum", [dim + 1], keep_dims=False)
    return ops.div(total, ops.reduce(overlaps, "sum", [1], keep_dims=False, dtype=x.dtype))
