"""ATen ops in terms of simpler ones: PyTorch's own table, and the fused ops that it leaves whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

Tensor = torch.Tensor


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions  # slow to build, and most functions need none

    aten = torch.ops.aten
    return dict(core_aten_decompositions()) | {
        aten.native_layer_norm.default: _layer_norm,
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
        aten._thnn_fused_gru_cell.default: _gru_cell,
    }


def _wide(x: Tensor, bias: Tensor | None = None) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x if bias is None else x + bias


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), list(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = (x - mean) * scale
    return _wide(y if weight is None else y * weight, bias).to(x.dtype), mean, scale


def _lstm_cell(from_x: Tensor, from_h: Tensor, c: Tensor, x_bias: Any = None, h_bias: Any = None) -> tuple[Tensor, ...]:
    gates = _wide(from_h, h_bias) + _wide(from_x, x_bias)
    i, f, candidate, o = gates.chunk(4, 1)
    following = f.sigmoid() * c + i.sigmoid() * candidate.tanh()
    return (o.sigmoid() * following.tanh()).to(c.dtype), following.to(c.dtype), gates


def _gru_cell(
    from_x: Tensor, from_h: Tensor, h: Tensor, x_bias: Any = None, h_bias: Any = None
) -> tuple[Tensor, Tensor]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _wide(from_x, x_bias).chunk(3, 1), _wide(from_h, h_bias).chunk(3, 1)
    candidate = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return (candidate + (x_z + h_z).sigmoid() * (h - candidate)).to(h.dtype), candidate
