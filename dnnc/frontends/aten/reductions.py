"""Reductions, softmax and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import dnnc.ops as ops
from dnnc.frontends.aten.elementwise import copy
from dnnc.frontends.aten.table import RULES, Rule, Tensor, direct, rule_for, wide

RULES |= dict.fromkeys(["mm", "bmm", "mv", "dot"], direct("matmul"))


@rule_for("addmm", "baddbmm")
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1, to: Tensor) -> Any:
    product = ops.matmul(a, b, dtype=wide(to))
    product = product if alpha == 1 else ops.mul(product, alpha)
    return RULES["add"](product, bias, beta, to=to) if beta else ops.reorder(product, dtype=to.dtype)


def _softmax(op: str, **options: Any) -> Rule:
    def rule(x: Tensor, dim: int, _: Any = None, *, to: Tensor) -> Any:
        y = getattr(ops, op)(x if x.dim() else ops.reshape(x, [1]), dim, **options, dtype=to.dtype)
        return y if x.dim() else ops.reshape(y, [])

    return rule


RULES |= {"_softmax": _softmax("softmax"), "_log_softmax": _softmax("log_softmax")}
RULES["_safe_softmax"] = _softmax("softmax", inf_as_zero=True)


def _axes(x: Tensor, dim: int | Sequence[int] | None) -> Sequence[int]:
    return [] if not x.dim() else [dim] if isinstance(dim, int) else dim or range(x.dim())


def _extreme(kind: str, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The values and their positions. Of tied values, only the first gets a gradient."""
    x, keepdim = (x, keepdim) if x.dim() else (ops.reshape(x, [1]), False)
    position = ops.reduce(x, f"arg{kind}", [dim])
    if x.is_floating_point() and torch.is_grad_enabled():
        x = ops.select(x, math.inf if kind == "min" else -math.inf, ops.eq(ops.iota(x.shape, dim), position))
    values = ops.reduce(x, kind, [dim], keep_dims=keepdim)
    return values, ops.reshape(position, values.shape)


def _reduction(kind: str) -> Rule:
    def rule(x: Tensor, dim: Any = None, keepdim: bool = False, *, to: Any, dtype: Any = None) -> Any:
        if isinstance(to, tuple):
            return _extreme(kind, x, dim, keepdim)
        if kind in ("any", "all"):
            return ops.reduce(
                ops.ne(x, 0, dtype=to.dtype), "max" if kind == "any" else "min", _axes(x, dim), keep_dims=keepdim
            )
        x = x if dtype in (None, x.dtype) else copy(x, to=to)
        return ops.reduce(x, kind, _axes(x, dim), keep_dims=keepdim, dtype=to.dtype)

    return rule


RULES |= {
    kind: _reduction(kind) for kind in ("sum", "mean", "max", "min", "argmax", "argmin", "logsumexp", "any", "all")
}
RULES |= {"prod": _reduction("mul"), "amax": _reduction("max"), "amin": _reduction("min")}


@rule_for("linalg_vector_norm")
def _norm(x: Tensor, p: float = 2, dim: Any = None, keepdim: bool = False, *, to: Tensor, dtype: Any = None) -> Any:
    return ops.reduce(x, "norm_lp_sum", _axes(x, dim), p=p, keep_dims=keepdim, dtype=to.dtype)


@rule_for("var")
def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False, to: Tensor) -> Any:
    axes, dtype = _axes(x, dim), wide(to)
    centred = ops.sub(x, ops.reduce(x, "mean", axes, dtype=dtype), dtype=dtype)
    if correction == 0:
        return ops.reduce(ops.square(centred), "mean", axes, keep_dims=keepdim, dtype=to.dtype)
    # Counted in the kernel, so that a new batch size is no new constant.
    count = ops.reduce(ops.broadcast(1, x.shape, dtype=dtype), "sum", axes, keep_dims=keepdim)
    freedom = ops.relu(ops.sub(count, 1 if correction is None else correction))
    return ops.div(ops.reduce(ops.square(centred), "sum", axes, keep_dims=keepdim), freedom, dtype=to.dtype)


@rule_for("std")
def _deviation(x: Tensor, dim: Any = None, *, to: Tensor, **options: Any) -> Any:
    variance = _variance(x, dim, **options, to=to.to(wide(to)))
    # The root's slope is infinite at 0, where PyTorch's gradient is 0.
    return ops.sqrt(ops.select(0, variance, ops.eq(variance, 0)), dtype=to.dtype)


@rule_for("var_mean")
def _moments(x: Tensor, dim: Any = None, *, keepdim: bool = False, to: Sequence[Tensor], **options: Any) -> Any:
    return _variance(x, dim, keepdim=keepdim, **options, to=to[0]), RULES["mean"](x, dim, keepdim, to=to[1])
