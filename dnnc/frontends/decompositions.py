"""ATen ops in terms of simpler ones: PyTorch's own table, and the fused ops that it leaves whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from dnnc.errors import Error

Tensor = torch.Tensor

_MOST_TAPS = 64


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions  # slow to build, and most functions need none

    aten = torch.ops.aten
    return dict(core_aten_decompositions()) | {
        aten.avg_pool2d.default: partial(_average_pool, 2),
        aten.avg_pool3d.default: partial(_average_pool, 3),
        aten.repeat.default: _repeat,
        aten.native_layer_norm.default: _layer_norm,
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
        aten._thnn_fused_gru_cell.default: _gru_cell,
    }


def _wide(x: Tensor, bias: Tensor | None = None) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x if bias is None else x + bias


def _average_pool(
    rank: int,
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """A sum of shifted views, which is what PyTorch's local response norm needs."""
    window, strides = ([*sizes] * (rank // len(sizes)) for sizes in (window, strides or window))
    if any(padding) or ceil_mode or math.prod(window) > _MOST_TAPS:
        raise Error(f"dnnc.jit takes average pooling over at most {_MOST_TAPS} values, without padding or ceil_mode")
    taps = [
        [slice(tap, extent - size + tap + 1, stride) for tap in range(size)]
        for extent, size, stride in zip(x.shape[-rank:], window, strides, strict=True)
    ]
    if any(extent < size for extent, size in zip(x.shape[-rank:], window, strict=True)):
        raise Error(f"a window of {window} does not fit in {list(x.shape)}")
    leading = [slice(None)] * (x.dim() - rank)
    first, *rest = (_wide(x[*leading, *tap]) for tap in itertools.product(*taps))
    return (sum(rest, first) / (divisor or math.prod(window))).to(x.dtype)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    if len(counts) < x.dim():
        raise Error(f"repeat needs a count for each of {x.dim()} dims, not {list(counts)}")
    x = x[(None,) * (len(counts) - x.dim())]
    for dim, count in enumerate(counts):
        x = x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:]).flatten(dim, dim + 1)
    return x.clone()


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
