"""`F.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any

import torch

import dnnc.ops as ops
from dnnc.api.recording import ACTIVE
from dnnc.frontends.aten.table import Tensor, reshaped, whole_rule_for, wide


@whole_rule_for("scaled_dot_product_attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    to: Tensor,
) -> Any:
    *batch, heads = to.shape[:-2] or [1]
    groups = max((1, *x.shape)[-3] for x in (k, v))

    def with_four_dims(x: Tensor, heads: int) -> Any:
        shape = (*batch, heads, *(1, 1, *x.shape)[-2:])
        return reshaped(x if x.shape == shape else ops.broadcast(x, shape), [math.prod(batch), *shape[-3:]])

    if mask is not None:
        mask = ops.select(0, -math.inf, mask, dtype=to.dtype) if mask.dtype == torch.bool else mask
        mask = mask if len(batch) < 2 else with_four_dims(mask, heads)
    tensors = with_four_dims(q, heads), with_four_dims(k, groups), with_four_dims(v, groups)
    if dropout:
        return reshaped(_with_dropout(*tensors, mask, scale, causal, dropout), to.shape)
    return reshaped(ops.attention(*tensors, mask, scale, causal, inf_as_zero=mask is not None), to.shape)


def _with_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None, causal: bool, p: float) -> Any:
    """In steps, which the compiler knows as attention."""
    recorder, (batch, heads, length, width) = ACTIVE.get(), q.shape
    assert recorder is not None

    def for_each_head(x: Tensor) -> Any:
        groups, *rest = x.shape[1:]
        if groups == heads:
            return x
        runs = ops.broadcast(ops.reshape(x, [batch, groups, 1, *rest]), [batch, groups, heads // groups, *rest])
        return ops.reshape(runs, [batch, heads, *rest])

    products = ops.matmul(q, ops.transpose(for_each_head(k), [0, 1, 3, 2]), dtype=wide(q))
    scores = ops.mul(products, max(int(width), 1) ** -0.5 if scale is None else scale)
    scores = scores if mask is None else ops.add(scores, mask)
    if causal:
        is_seen = ops.le(ops.iota([k.shape[2]], 0), ops.iota([length, 1], 0), dtype=torch.bool)
        scores = ops.select(scores, -math.inf, is_seen)
    weights = ops.softmax(scores, -1, inf_as_zero=mask is not None)
    return ops.matmul(ops.dropout(weights, p=p, **recorder.draw_keys(), dtype=v.dtype), for_each_head(v))
