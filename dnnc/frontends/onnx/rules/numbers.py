"""Arithmetic and casts. ONNX truncates and wraps, where dnnc rounds and saturates."""

from __future__ import annotations

import math

import numpy as np

from dnnc.frontends.onnx.constants import number
from dnnc.frontends.onnx.rules.moves import take
from dnnc.frontends.onnx.rules.table import RULES, Rule, rule_for
from dnnc.frontends.onnx.tensors import numpy_dtype
from dnnc.frontends.onnx.values import Operand, Value, broadcastable, pointwise
from dnnc.ir.dtypes import BOOL, F8_E4M3, F8_E5M2, F64, S32, S64, DType


def truncated(x: Value) -> Value:
    return (x < 0).select(x.op("ceil"), x.op("floor"), x.dtype)


def modulo(a: Value, b: Operand) -> Value:
    """With the sign of `b`, of integers below 2^53."""
    return a - pointwise("div", a, b, dtype=F64).op("floor", dtype=S64) * b


def _quotient(a: Value, b: Operand) -> Value:
    """Of integers, towards 0. Where f64 cannot hold `a`, what a low guess leaves over is divided again."""
    rough = pointwise("div", a, b, dtype=F64)
    if a.dtype is not S64 or rough.is_shape_arithmetic:
        return truncated(rough).to(S64)
    guess = truncated(rough * (1 - 2.0**-50)).to(S64)
    return guess + truncated(pointwise("div", a - guess * b, b, dtype=F64)).to(S64)


def _wrapped(x: Value, dtype: DType) -> Value:
    """Keeps an integer's low bits."""
    assert dtype.limits is not None
    if dtype.holds(x.dtype) or (x.is_shape_arithmetic and dtype is S32):
        return x
    low, period = dtype.limits[0], 2**dtype.bits
    small = x - _quotient(x, period) * period if x.dtype is S64 else x
    return modulo(small - low, period) + low


def _arithmetic(op: str) -> Rule:
    def rule(a: Value, b: Operand = -1) -> Value:
        if a.dtype.is_float or a.dtype.bits > 8:
            return pointwise(op, a, b, dtype=a.dtype)
        return _wrapped(pointwise(op, a, b, dtype=S32), a.dtype)

    return rule


RULES |= {name: _arithmetic(op) for name, op in {"Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "mul"}.items()}


@rule_for("Div")
def _div(a: Value, b: Value) -> Value:
    return pointwise("div", a, b, dtype=a.dtype) if a.dtype.is_float else _quotient(a, b)


@rule_for("Mod")
def _mod(a: Value, b: Value, fmod: int = 0) -> Value:
    if a.dtype.is_float:
        rest = abs(b).equals(math.inf).select(a + a * 0, a - truncated(pointwise("div", a, b, dtype=F64)) * b)
    elif a.is_shape_arithmetic and not fmod:
        return modulo(a, b)
    else:
        rest = a - _quotient(a, b) * b
    return rest if fmod else (rest.op("sign") * b.op("sign") < 0).select(rest + b, rest)


@rule_for("Pow")
def _pow(x: Value, y: Value) -> Value:
    x, y = broadcastable([x, y])
    exponent = number(y) if y.rank <= x.rank else None
    if x.dtype.is_float:
        return x.op("pow", beta=y if exponent is None else exponent, dtype=x.dtype)
    if exponent is not None and exponent in range(1, 64):
        return x.op("pow", beta=int(exponent))
    power = x.op("pow", beta=y, dtype=F64)
    return truncated(power) if y.dtype.is_float else power


@rule_for("Cast", "CastLike")
def _cast(
    x: Value, like: Value | None = None, *, result: DType, to: int = 0, saturate: int = 1, round_mode: str = "up"
) -> Value:
    """`round_mode` is only for a type that dnnc lacks."""
    if result.is_float or result is BOOL:
        return x if saturate else unsaturated(x, result)
    if not x.dtype.is_float:
        return _wrapped(x, result)
    whole = truncated(x.wide())
    # The standard leaves a float out of range open. For 4 bits its reference gives 0.
    return whole.to(result).equals(whole).select(whole, 0) if result.is_nibble else whole


def unsaturated(x: Value, dtype: DType) -> Value:
    """Where `x` is too large for an 8-bit float: infinity if that has one, and else NaN."""
    if dtype is not F8_E5M2:
        return (abs(x) > 464).select(math.nan, x) if dtype is F8_E4M3 else x
    # Each rounding to it saturates, so the result is read by its code from a table of all values.
    size = abs(x.to(dtype))
    binade = (size.clamp(2.0**-14, math.inf).op("log") / math.log(2)).op("floor")
    code = (binade + 14) * 4 + size * ((2 - binade) * math.log(2)).op("exp")
    code = x.equals(x).select((abs(x) < 61440).select(code, 124), 127) + ((x + 1.0 / x) < 0) * 128
    return take(x.builder.weight(np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype)), dtype), 0, code.to(S32))
