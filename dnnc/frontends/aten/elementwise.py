"""Elementwise ops, casts and fills."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

import dnnc.ops as ops
from dnnc.errors import Error
from dnnc.frontends.aten.table import RULES, Rule, Tensor, direct, rule_for, stored, wide


def _truncated(x: Tensor, *, to: Tensor) -> Any:
    return ops.select(ops.ceil(x), ops.floor(x), ops.lt(x, 0))


_SAME_NAME = "abs exp log sqrt tanh sin cos floor ceil round sign erf mul mish hardsigmoid hardswish relu detach"
RULES |= {name: direct(name) for name in [*_SAME_NAME.split(), "expm1", "log1p"]}
RULES |= {
    **{"sigmoid": direct("logistic"), "silu": direct("swish"), "neg": direct("mul", b=-1)},
    **{"maximum": direct("max"), "minimum": direct("min"), "permute": direct("transpose", "order")},
    **{"leaky_relu": direct("relu", "alpha", alpha=0.01), "_prelu_kernel": direct("prelu")},
    **{"rsqrt": direct("pow", beta=-0.5), "reciprocal": direct("pow", beta=-1), "logical_not": direct("eq", b=0)},
}


RULES |= {
    **{"trunc": _truncated, "isnan": lambda x, *, to: ops.ne(x, x, dtype=to.dtype)},
    **{"isinf": lambda x, *, to: ops.eq(ops.abs(x), math.inf, dtype=to.dtype)},
    **{"log2": lambda x, *, to: ops.mul(ops.log(x, dtype=wide(to)), 1 / math.log(2), dtype=to.dtype)},
}


def _comparison(op: str) -> Rule:
    def rule(a: Tensor, b: Any, *, to: Tensor) -> Any:
        # PyTorch compares in the operands' common type, so 0.1 equals an f16 0.1.
        common = torch.result_type(
            *(torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x for x in (a, b))
        )
        if common.is_floating_point:
            a, b = (ops.reorder(x, dtype=common) for x in (a, b))
        return getattr(ops, op)(a, b, dtype=to.dtype)

    return rule


RULES |= {name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _with_alpha(op: str, swapped: bool = False) -> Rule:
    def rule(a: Any, b: Any, alpha: float = 1, *, to: Tensor) -> Any:
        a, b = (b, a) if swapped else (a, b)
        scaled = b if alpha == 1 else ops.mul(b, alpha, dtype=wide(to)) if isinstance(b, Tensor) else b * alpha
        return getattr(ops, op)(a, scaled, dtype=to.dtype)

    return rule


RULES |= {"add": _with_alpha("add"), "sub": _with_alpha("sub"), "rsub": _with_alpha("sub", swapped=True)}


@rule_for("div")
def _div(a: Any, b: Any, *, rounding_mode: str | None = None, to: Tensor) -> Any:
    if rounding_mode is not None:
        raise Error("dnnc.jit takes only true division")
    return ops.div(a, b, dtype=to.dtype)


@rule_for("pow")
def _pow(x: Any, exponent: Any, *, to: Tensor) -> Any:
    if isinstance(exponent, Tensor):
        if not to.is_floating_point():
            raise Error("dnnc.jit takes a tensor as an exponent only in floats")
        if not isinstance(x, Tensor) and x > 0:
            return ops.exp(ops.mul(exponent, math.log(x), dtype=wide(to)), dtype=to.dtype)
    return ops.pow(x, beta=exponent, dtype=to.dtype)


@rule_for("gelu")
def _gelu(x: Tensor, *, approximate: str = "none", to: Tensor) -> Any:
    return (ops.gelu_tanh if approximate == "tanh" else ops.gelu_erf)(x)


@rule_for("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1, *, to: Tensor) -> Any:
    if input_scale <= 0:
        raise Error("dnnc.jit takes only a positive alpha for celu")
    inner = ops.prelu(x, input_scale, dtype=wide(to))
    return ops.mul(ops.elu(inner, alpha, dtype=wide(to)), scale, dtype=to.dtype)


@rule_for("celu")
def _celu(x: Tensor, alpha: float = 1, *, to: Tensor) -> Any:
    return _elu(x, alpha, 1, 1 / alpha, to=to)


@rule_for("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20, *, to: Tensor) -> Any:
    return ops.select(x, ops.soft_relu(x, beta), ops.gt(ops.mul(x, beta, dtype=wide(to)), threshold))


@rule_for("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None, *, to: Tensor) -> Any:
    # A value on a bound keeps its gradient.
    for bound, beyond in ((low, ops.lt), (high, ops.gt)):
        if bound is not None:
            is_held = beyond(x, bound, dtype=torch.bool)
            if isinstance(bound, Tensor) or math.isnan(bound):
                is_held = ops.max(is_held, ops.ne(bound, bound))
            x = ops.select(bound, x, is_held, dtype=to.dtype)
    return x


RULES |= {"clamp_min": _clamp, "clamp_max": lambda x, high, *, to: _clamp(x, None, high, to=to)}


@rule_for("hardtanh")
def _hardtanh(x: Tensor, low: float = -1, high: float = 1, *, to: Tensor) -> Any:
    # Unlike clamp's, its bounds have no gradient.
    low, high = stored(low, to), stored(high, to)
    return ops.select(high, ops.clip(x, low), ops.ge(x, high), dtype=to.dtype)


@rule_for("where")
def _where(condition: Tensor, a: Any, b: Any, *, to: Tensor) -> Any:
    return ops.select(a, b, condition, dtype=to.dtype)


@rule_for("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any, *, to: Tensor) -> Any:
    return ops.select(stored(value, to), x, mask, dtype=to.dtype)


def _logical(op: str, only_bool: bool) -> Rule:
    def rule(*operands: Tensor, to: Tensor) -> Any:
        if only_bool and to.dtype != torch.bool:
            raise Error("dnnc.jit takes bitwise ops only on bool tensors")
        a, b, *_ = *(ops.ne(x, 0, dtype=torch.bool) for x in operands), 0
        return getattr(ops, op)(a, b, dtype=torch.bool)

    return rule


RULES |= {f"logical_{name}": _logical(op, False) for name, op in {"and": "min", "or": "max", "xor": "ne"}.items()}
RULES |= {
    f"bitwise_{name}": _logical(op, True) for name, op in {"and": "min", "or": "max", "xor": "ne", "not": "eq"}.items()
}


@rule_for("_to_copy", "clone", "alias")
def copy(x: Tensor, *, to: Tensor, memory_format: Any = None, device: Any = None, **_: Any) -> Any:
    if device is not None and device != x.device:
        raise Error("inside dnnc.jit, move a tensor with dnnc.ops.reorder(x, device=...)")
    if x.is_floating_point() and not to.is_floating_point() and to.dtype != torch.bool:
        x = _truncated(x, to=x)
    layouts = {
        torch.channels_last: "acdb",
        torch.channels_last_3d: "acdeb",
        torch.contiguous_format: "abcdefghijkl"[: x.dim()],
    }
    return ops.reorder(x, dtype=to.dtype, layout=layouts.get(memory_format) or None)


def _filled(value_of: Callable[..., Any]) -> Rule:
    def rule(*args: Any, to: Tensor, **_: Any) -> Any:
        return ops.broadcast(stored(value_of(*args), to), to.shape, dtype=to.dtype)

    return rule


RULES |= dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _filled(lambda *_: 0))
RULES |= dict.fromkeys(["empty", "empty_like", "new_empty"], RULES["zeros"])
RULES |= dict.fromkeys(["ones", "ones_like", "new_ones"], _filled(lambda *_: 1))
RULES |= dict.fromkeys(["full", "full_like", "new_full", "scalar_tensor"], _filled(lambda *args: args[-1]))


@rule_for("arange")
def _arange(*bounds: float, to: Tensor, **_: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return ops.linear(ops.iota(to.shape, 0), step, start, dtype=to.dtype)
