"""`F.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any

import torch

import dnnc.ops as ops
from dnnc.errors import Error
from dnnc.frontends.aten.table import Tensor, reshaped, whole_rule_for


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
    if dropout:
        raise Error("dnnc.jit takes attention only without dropout")
    *batch, heads = to.shape[:-2] or [1]
    groups = max((1, *x.shape)[-3] for x in (k, v))

    def with_four_dims(x: Tensor, heads: int) -> Any:
        shape = (*batch, heads, *(1, 1, *x.shape)[-2:])
        return reshaped(x if x.shape == shape else ops.broadcast(x, shape), [math.prod(batch), *shape[-3:]])

    if mask is not None:
        mask = ops.select(0, -math.inf, mask, dtype=to.dtype) if mask.dtype == torch.bool else mask
        mask = mask if len(batch) < 2 else with_four_dims(mask, heads)
    tensors = with_four_dims(q, heads), with_four_dims(k, groups), with_four_dims(v, groups)
    return reshaped(ops.attention(*tensors, mask, scale, causal, inf_as_zero=mask is not None), to.shape)
