"""The single ops that `torch.nn`'s transformer layers become in inference, in simpler ones."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn.functional import gelu, layer_norm, linear, relu

Tensor = torch.Tensor

_KEY_PADDING = 1


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    w_in: Tensor,
    b_in: Tensor,
    w_out: Tensor,
    b_out: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """These ops take any mask as a bool one."""
    projections = map(linear, (query, key, value), w_in.chunk(3), b_in.chunk(3))
    q, k, v = (torch.unflatten(x, 2, (heads, -1)).transpose(1, 2) for x in projections)
    scores = q * (width // heads) ** -0.5 @ k.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    y = linear((weights @ v).transpose(1, 2).flatten(2), w_out, b_out)
    return y, None if not need_weights else weights.mean(1) if average else weights


def encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps), rest = arguments[:6], arguments[6:9], arguments[9:]
    (w_up, b_up, w_down, b_down), (mask, mask_type) = rest[4:8], (*rest[8:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return linear((gelu if use_gelu else relu)(linear(x, w_up, b_up)), w_down, b_down)

    for block, (scale, shift) in ((attend, rest[:2]), (feed_forward, rest[2:4])):
        norm = x.shape[-1:], scale, shift, eps
        x = x + block(layer_norm(x, *norm)) if norm_first else layer_norm(x + block(x), *norm)
    return x
