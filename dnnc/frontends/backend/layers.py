"""The rules that differ from a jitted function's. PyTorch takes none of these ops apart first."""

from __future__ import annotations

from typing import Any

import torch

import dnnc.ops as ops
from dnnc.api.recording import ACTIVE
from dnnc.frontends.aten import RULES, Rule
from dnnc.frontends.aten.table import Tensor, direct, wide
from dnnc.frontends.backend.region import Region
from dnnc.lowering.target import VECTOR_BYTES

_LEAST_PADDED = 1000


def _region() -> Region:
    region = ACTIVE.get()
    assert isinstance(region, Region)
    return region


def _saved(y: Tensor) -> Any:
    """A layer's result. Unsaved, the backward pass would be handed its product, in f32."""
    return ops.save(y) if y.is_floating_point() and torch.is_grad_enabled() else y


def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None, *, to: Tensor) -> Any:
    """With no reshape to rows, whose number would be a product of dynamic sizes.

    Long rows, such as a vocabulary's logits, are padded to whole vectors, for the gradient's products to read.
    """
    width = w.shape[0] if w.dim() == 2 and (bias is None or bias.shape == w.shape[:1]) else 0
    is_long = isinstance(width, int) and width >= _LEAST_PADDED
    if spare := -width % (VECTOR_BYTES // to.itemsize) if is_long else 0:
        w, bias = ops.pad(w, [0, 0], [spare, 0]), None if bias is None else ops.pad(bias, [0], [spare])
    w = ops.transpose(w, range(w.dim())[::-1])
    y = _saved(ops.matmul(x, w) if bias is None else RULES["addmm"](bias, x, w, to=to))
    return ops.slice(y, -1, 0, width) if spare else y


def _relu(x: Tensor, *, to: Tensor) -> Any:
    """Widened first, it is known for a ReLU, whose gradient needs only its result."""
    is_trained = to.is_floating_point() and torch.is_grad_enabled()
    return ops.relu(ops.reorder(x, dtype=wide(to)) if is_trained else x, dtype=to.dtype)


def _pow(x: Any, exponent: Any, *, to: Tensor) -> Any:
    """`2 ** n` must be exact, since a cast to an integer truncates."""
    if isinstance(x, Tensor):
        return RULES["pow"](x, exponent, to=to)
    return ops.pow(x, beta=ops.reorder(exponent, dtype=torch.float64), dtype=to.dtype)


def _dropout(x: Tensor, p: float, train: bool, *, to: Tensor) -> Any:
    return ops.dropout(x, p=p, **_region().draw_keys()) if train and p else x


def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
    to: Tensor,
) -> Any:
    """The running variance is the unbiased one."""
    if not training:
        return ops.batch_norm(x, weight, bias, running_mean, running_variance, eps)[0]
    y, mean, variance = ops.batch_norm(x, weight, bias, eps=eps)
    if running_mean is not None and x.numel():
        count = ops.reduce(ops.broadcast(1.0, [x.shape[0], *x.shape[2:]], dtype=wide(to)), "sum", range(x.dim() - 1))
        count = ops.reshape(count, [])
        unbiased = ops.mul(variance, ops.div(count, ops.sub(count, 1)))
        for running, found in ((running_mean, mean), (running_variance, unbiased)):
            moved = ops.sum(running, ops.detach(found), scales=[1 - momentum, momentum])
            _region().assign(running, moved)
    return y


LAYERS: dict[str, Rule] = {
    "linear": _linear,
    "matmul": direct("matmul"),
    "addmm": lambda *args, **kwargs: _saved(RULES["addmm"](*args, **kwargs)),
    "convolution": lambda *args, to: _saved(RULES["convolution"](*args, to=to)),
    "relu": _relu,
    "pow": _pow,
    "dropout": _dropout,
    "batch_norm": _batch_norm,
}
