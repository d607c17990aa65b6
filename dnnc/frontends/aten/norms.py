"""Normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import dnnc.ops as ops
from dnnc.errors import Error
from dnnc.frontends.aten.table import Tensor, reshaped, whole_rule_for, wide

NO_UPDATES = "a jitted function cannot change a module's tensors in place; a norm with running statistics needs eval()"


def _over_last(op: str, x: Tensor, dims: int, eps: float, **affine: Tensor | None) -> Any:
    width = math.prod(x.shape[-dims:])
    flat = {name: reshaped(w, [width]) for name, w in affine.items()}
    return getattr(ops, op)(reshaped(x, [*x.shape[:-dims], width]), **flat, eps=eps)


@whole_rule_for("layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any, to: Tensor
) -> Any:
    return reshaped(_over_last("layer_norm", x, len(shape), eps, scale=weight, shift=bias)[0], to.shape)


@whole_rule_for("rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None, *, to: Tensor) -> Any:
    eps = torch.finfo(wide(to)).eps if eps is None else eps
    return reshaped(_over_last("rms_norm", x, len(shape), eps, scale=weight), to.shape)


@whole_rule_for("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any, to: Tensor
) -> Any:
    return ops.group_norm(x, groups, weight, bias, eps)[0]


def _with_statistics(
    per_sample: bool,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    measures: bool,
    momentum: float,
    eps: float,
    *_: Any,
    to: Tensor,
) -> Any:
    if measures and (mean is not None or variance is not None):
        raise Error(NO_UPDATES)
    if measures and per_sample:
        return ops.group_norm(x, x.shape[1], weight, bias, eps)[0]
    return ops.batch_norm(x, weight, bias, mean, variance, eps)[0]


whole_rule_for("batch_norm")(partial(_with_statistics, False))
whole_rule_for("instance_norm")(partial(_with_statistics, True))
