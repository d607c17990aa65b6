"""Normalisation. Statistics are in f32 or better, whatever `stash_type` allows."""

from __future__ import annotations

from typing import Any

from dnnc.errors import Error
from dnnc.frontends.onnx.rules.moves import expanded, per_channel, unsqueezed
from dnnc.frontends.onnx.rules.reductions import reduced
from dnnc.frontends.onnx.rules.table import rule_for
from dnnc.frontends.onnx.values import Value, broadcastable, wide
from dnnc.ir.expr import product


@rule_for("LRN")
def _lrn(x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    """An even window reaches further ahead than back."""
    rows = x if 3 <= x.rank <= 5 else x.reshape(*x.shape[:2], product(x.shape[2:]))
    window = None if size % 2 else [size // 2 - 1, size // 2]
    return rows.op("lrn", size=size, alpha=alpha, beta=beta, k=bias, window=window, expect=rows.shape).reshape(*x.shape)


@rule_for("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    if not spatial:
        raise Error("dnnc cannot honour spatial = 0")
    channels = (x if x.rank > 1 else unsqueezed(x, 1)).with_extent(1, scale.shape[0])
    if not training_mode:
        return [channels.op("batch_norm", scale, shift, mean, variance, eps=epsilon).reshape(*x.shape)]
    y, *found = x.builder.results("batch_norm", 3, channels, scale, shift, eps=epsilon)
    running = (old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), found, strict=True))
    return [y.reshape(*x.shape), *running]


@rule_for("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, shift: Value, epsilon: float = 1e-5) -> Value:
    return _group_norm(x, scale, shift, num_groups=int(scale.shape[0]), opset=21, epsilon=epsilon)


@rule_for("GroupNormalization")
def _group_norm(
    x: Value, scale: Value, shift: Value, *, num_groups: int, opset: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if opset < 21:  # they had an entry for each group
        each = (num_groups, x.shape[1] // num_groups)
        scale, shift = (expanded(per_channel(w, 2, 0), each).reshape(x.shape[1]) for w in (scale, shift))
    x = x.with_extent(1, scale.shape[0])
    return x.op("group_norm", groups=num_groups, scale=scale, shift=shift, eps=epsilon, expect=x.shape)


def _over_last(op: str, count: int, x: Value, axis: int, eps: float, **affine: Value | None) -> list[Value]:
    """The primitive takes one dim, and weights of just its size."""
    weights = {name: w for name, w in affine.items() if w}
    x, *fitted = broadcastable([x, *weights.values()])
    kept, last = x.shape[:axis], x.shape[axis:]
    fits = all(w.shape == last for w in fitted)
    own: dict[str, Any] = {name: w.reshape(product(last)) for name, w in zip(weights, fitted, strict=True) if fits}
    y, *statistics = x.builder.results(op, count, x.reshape(*kept, product(last)), **own, eps=eps, dtype=wide(x))
    y = y.reshape(*x.shape)
    if not fits:
        y = y * fitted[0] + fitted[1] if fitted[1:] else y * fitted[0]
    return [y, *(statistic.reshape(*kept, *[1] * len(last)) for statistic in statistics)]


@rule_for("LayerNormalization")
def _layer_norm(
    x: Value, scale: Value, shift: Value | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, mean, variance = _over_last("layer_norm", 3, x, x.axis(axis), epsilon, scale=scale, shift=shift)
    return [y, mean, (variance + epsilon).op("pow", beta=-0.5)]


@rule_for("RMSNormalization")
def _rms_norm(x: Value, scale: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Value]:
    return _over_last("rms_norm", 1, x, x.axis(axis), epsilon, scale=scale)


@rule_for("LpNormalization")
def _lp_norm(x: Value, axis: int = -1, p: int = 2) -> Value:
    norm = reduced(x, "norm_lp_sum", [axis], p=p)
    return norm.equals(0).select(0, x / norm)
