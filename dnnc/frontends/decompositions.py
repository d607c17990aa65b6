"""ATen ops in terms of simpler ones: PyTorch's own table, and the fused ops that it leaves whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from dnnc.errors import Error
from dnnc.frontends.transformer_layers import encoder_layer, multi_head_attention

Tensor = torch.Tensor


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions  # slow to build, and most functions need none

    aten = torch.ops.aten
    return dict(core_aten_decompositions()) | {
        aten.repeat.default: _repeat,
        aten.roll.default: _roll,
        aten.stack.default: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
        aten.copy.default: lambda x, source, *_: source.to(x.dtype).expand(x.shape).clone(),
        aten.gather.default: _gather,
        aten.scatter.value: _scatter,
        aten.scatter.src: _scatter,
        aten.log_sigmoid_forward.default: lambda x: (torch.nn.functional.softplus(x, -1), x),
        aten.logaddexp.default: _rounded_once(_logaddexp),
        aten.xlogy.Tensor: _rounded_once(_xlogy),
        aten.remainder.Scalar: _remainder,
        aten.exp2.default: lambda x: 2.0**x,
        aten.log10.default: _rounded_once(lambda x: x.log() / math.log(10)),
        aten.sinh.default: _rounded_once(lambda x: (x.expm1() - (-x).expm1()) / 2),
        aten.cosh.default: _rounded_once(lambda x: (x.exp() + (-x).exp()) / 2),
        aten.tan.default: _rounded_once(lambda x: x.sin() / x.cos()),
        aten.native_group_norm.default: _group_norm,
        aten.native_layer_norm.default: _layer_norm,
        aten._native_multi_head_attention.default: multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: encoder_layer,
        aten._thnn_fused_lstm_cell.default: lstm_cell,
        aten._thnn_fused_gru_cell.default: gru_cell,
    }


def _wide(x: Tensor, bias: Tensor | None = None) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x if bias is None else x + bias


def _rounded_once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def decomposition(*operands: Tensor) -> Tensor:
        dtype, result = torch.result_type(operands[0], operands[-1]), function(*map(_wide, operands))
        return result.to(dtype) if dtype.is_floating_point else result

    return decomposition


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    # Equal infinities have no difference.
    gap = torch.where((a == b) & a.isinf(), 0, -(a - b).abs())
    return torch.maximum(a, b) + gap.exp().log1p()


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    """The logarithm never sees what 0 hides, so no gradient is 0 times infinity."""
    return x * torch.where((x == 0) & ((y <= 0) | y.isinf()), 1, y).log()


def _remainder(x: Tensor, divisor: float) -> Tensor:
    if x.is_floating_point() or not isinstance(divisor, int) or not divisor:
        raise Error("dnnc.jit takes a remainder only of integers, by a whole number that is not 0")
    rest = x.long()
    for _ in range(2):  # past 2^53 the first quotient is only close
        rest = rest - (rest.double() / divisor).floor().long() * divisor
    return rest.to(torch.result_type(x, divisor))


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if len(shifts) != (len(dims) or 1):
        raise Error(f"roll needs a shift for each of dims {list(dims)}, not {list(shifts)}")
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = -shift % max(rolled.size(dim), 1)
        rolled = torch.cat(rolled.split([cut, rolled.size(dim) - cut], dim)[::-1], dim)
    return rolled.view(x.shape).clone()


def _chosen(name: str, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where `index` points. An index out of range points nowhere."""
    if not -x.dim() <= dim < x.dim() or index.shape != (*x.shape[:dim], 1, *x.shape[dim:][1:]):
        raise Error(f"{name} takes only one index along dim {dim} for each position in the other dims")
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * len(x.shape[dim:][1:])) == index


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return torch.where(_chosen("in a cell, gather", x, dim, index), x, 0).sum(dim, keepdim=True).to(x.dtype)


def _scatter(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return torch.where(_chosen("under dnnc.jit, scatter", x, dim, index), value[tuple(map(slice, index.shape))], x)
    return x.masked_fill(_chosen("under dnnc.jit, scatter", x, dim, index), value)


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


def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    size = channels // groups
    weight, bias = (None if w is None else w.view(groups, size, 1) for w in (weight, bias))
    y, mean, scale = _layer_norm(x.reshape(batch, groups, size, area), (size, area), weight, bias, eps)
    return y.reshape(x.shape), mean.flatten(1), scale.flatten(1)


def lstm_cell(from_x: Tensor, from_h: Tensor, c: Tensor, x_bias: Any = None, h_bias: Any = None) -> tuple[Tensor, ...]:
    gates = _wide(from_h, h_bias) + _wide(from_x, x_bias)
    i, f, candidate, o = gates.chunk(4, 1)
    following = f.sigmoid() * c + i.sigmoid() * candidate.tanh()
    return (o.sigmoid() * following.tanh()).to(c.dtype), following.to(c.dtype), gates


def gru_cell(
    from_x: Tensor, from_h: Tensor, h: Tensor, x_bias: Any = None, h_bias: Any = None
) -> tuple[Tensor, Tensor]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _wide(from_x, x_bias).chunk(3, 1), _wide(from_h, h_bias).chunk(3, 1)
    candidate = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return (candidate + (x_z + h_z).sigmoid() * (h - candidate)).to(h.dtype), candidate
