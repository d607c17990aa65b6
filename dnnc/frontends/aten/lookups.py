"""Reads at positions that are data. An index out of range gives 0, where PyTorch fails."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import dnnc.ops as ops
from dnnc.errors import Error
from dnnc.frontends.aten.table import Tensor, reshaped, rule_for, wide


def take(x: Tensor, dim: int, index: Tensor) -> Any:
    """`x` with the dims of `index` in place of `dim`."""
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    picked = ops.gather(x, reshaped(index, [*[1] * len(before), index.numel(), *[1] * len(after)]), dim)
    return reshaped(picked, [*before, *index.shape, *after])


@rule_for("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, to: Tensor) -> Any:
    x, index = (reshaped(y, y.shape or [1]) for y in (x, index))
    for axis, extent in enumerate(index.shape):
        if axis != dim % x.dim() and extent < x.shape[axis]:
            x = ops.slice(x, axis, 0, extent)
    return reshaped(ops.gather(x, index, dim), to.shape)


@rule_for("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor, *, to: Tensor) -> Any:
    x = reshaped(x, x.shape or [1])
    return reshaped(take(x, dim % x.dim(), index), to.shape)


@rule_for("index")
def _index(x: Tensor, indices: Sequence[Tensor | None], *, to: Tensor) -> Any:
    """The indexed dims as one. That takes their place if they are neighbours, and else comes first."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    position: Any = None
    for dim, index in given.items():
        if index.dtype not in (torch.int64, torch.int32):
            raise Error("dnnc.jit cannot index by a mask, since the result's size would depend on its values")
        index = ops.select(ops.add(index, x.shape[dim], dtype=torch.long), index, ops.lt(index, 0))
        position = index if position is None else ops.add(ops.mul(position, x.shape[dim]), index)
    others = [dim for dim in range(x.dim()) if dim not in given]
    place = min(given) if max(given) - min(given) < len(given) else 0
    shape = [x.shape[dim] for dim in others]
    shape.insert(place, math.prod(x.shape[dim] for dim in given))
    return take(reshaped(ops.transpose(x, [*others[:place], *given, *others[place:]]), shape), place, position)


@rule_for("embedding")
def _embedding(
    table: Tensor, index: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False, *, to: Tensor
) -> Any:
    if by_frequency or sparse:
        raise Error("dnnc.jit takes an embedding only without scale_grad_by_freq and sparse")
    if padding >= 0:
        table = ops.select(ops.detach(table), table, ops.eq(ops.iota([len(table), 1], 0), padding))
    return take(table, 0, index)


@rule_for("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, *, to: Sequence[Tensor]
) -> Any:
    """The loss, and the total weight. A `reduction` of 0 is none, 1 the mean and 2 the sum."""
    dim, dtype, axes = min(x.dim() - 1, 1), wide(to[0]), range(target.dim())
    picked = ops.gather(x, ops.reshape(target, [*x.shape[:dim], 1, *x.shape[dim + 1 :]]), dim, dtype=dtype)
    counts = ops.ne(target, ignored, dtype=torch.bool)
    share = ops.select(1 if weight is None else take(weight, 0, target), 0, counts, dtype=dtype)
    loss = ops.mul(ops.select(ops.mul(ops.reshape(picked, target.shape), -1), 0, counts), share)
    total = ops.reduce(share, "sum", axes, keep_dims=False)
    loss = ops.reduce(loss, "sum", axes, keep_dims=False) if reduction else loss
    return tuple(ops.reorder(y, dtype=x.dtype) for y in (ops.div(loss, total) if reduction == 1 else loss, total))
