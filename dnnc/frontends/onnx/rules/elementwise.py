"""Activations and other elementwise functions."""

from __future__ import annotations

import functools
import math

from dnnc.frontends.onnx.constants import number
from dnnc.frontends.onnx.rules.table import RULES, Rule, choice, rule_for
from dnnc.frontends.onnx.values import Operand, Value, pointwise
from dnnc.ir.dtypes import BOOL, F64, DType


def _direct(op: str) -> Rule:
    def rule(*operands: Value, result: DType | None = None) -> Value:
        return pointwise(op, *operands, dtype=result)

    return rule


def _folded(op: str) -> Rule:
    return lambda *operands: functools.reduce(functools.partial(pointwise, op), operands)


_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Mish Relu Round Sign Sin Sqrt Tanh"
_RENAMED = {
    **{"Sigmoid": "logistic", "Softplus": "soft_relu", "HardSwish": "hardswish", "PRelu": "prelu"},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
    **{"Xor": "ne", "Sum": "sum"},
}
RULES |= {name: _direct(op) for name, op in ({name: name.lower() for name in _SAME_NAME.split()} | _RENAMED).items()}
RULES |= {
    **{"Min": _folded("min"), "Max": _folded("max"), "Mean": lambda *xs: pointwise("sum", *xs) / len(xs)},
    **{"And": lambda a, b: a.select(b, 0, BOOL), "Or": lambda a, b: a.select(1, b, BOOL)},  # `a` alone may decide
    **{"Identity": lambda x: x, "Not": lambda x: x.equals(0), "IsNaN": lambda x: x.op("ne", x, dtype=BOOL)},
    **{"Where": lambda condition, a, b: condition.select(a, b, a.dtype), "Reciprocal": lambda x: 1.0 / x},
    **{"Softsign": lambda x: x / (abs(x) + 1), "Tan": lambda x: pointwise("sin", x) / pointwise("cos", x)},
    "LeakyRelu": lambda x, alpha=0.01: x.op("relu", alpha=alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: (x > alpha).select(x, 0, x.dtype),
    "Elu": lambda x, alpha=1.0: x.op("elu", alpha=alpha),
    "Celu": lambda x, alpha=1.0: (x > 0).select(x, (x / alpha).op("expm1") * alpha),
    "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: x.wide().op("elu", alpha=alpha) * gamma,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: x.op("hardsigmoid", alpha=alpha, beta=beta),
    "Swish": lambda x, alpha=1.0: x.op("swish", alpha=alpha),
}


@rule_for("Gelu")
def _gelu(x: Value, approximate: str = "none") -> Value:
    return x.op(choice("approximate", approximate, {"none": "gelu_erf", "tanh": "gelu_tanh"}))


@rule_for("Clip")
def _clip(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    for op, bound in (("max", min), ("min", max)):
        if bound is not None:
            x = pointwise(op, x, bound.reshape() if isinstance(bound, Value) else bound, dtype=x.dtype)
    return x


@rule_for("IsInf")
def _is_inf(x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return abs(x).equals(math.inf) & (x < 0).select(detect_negative, detect_positive, BOOL)


@rule_for("Cosh")
def _cosh(x: Value) -> Value:
    root = (abs(x) * 0.5).op("exp")  # `exp(x)` itself overflows before the result does
    return root * 0.5 * root + 0.5 / (root * root)


@rule_for("Sinh")
def _sinh(x: Value) -> Value:
    return _cosh(x) * pointwise("tanh", x)


@rule_for("Atanh")
def _atanh(x: Value) -> Value:
    return (pointwise("log1p", x) - (x * -1).op("log1p")) * 0.5


@rule_for("Asinh")
def _asinh(x: Value) -> Value:
    size = abs(x)
    return _area(size, size + size * size / ((size * size + 1).op("sqrt") + 1)) * x.op("sign")


@rule_for("Acosh")
def _acosh(x: Value) -> Value:
    return _area(x, x - 1 + (x - 1).op("sqrt") * (x + 1).op("sqrt"))


def _area(size: Value, above_one: Value) -> Value:
    """`log(1 + above_one)`, which for a large size is that of twice the size."""
    return (size > 1e9).select(pointwise("log", size) + math.log(2), above_one.op("log1p"))


def _angle(y: Value, x: Operand) -> Value:
    """Of a point that is not left of the origin. From a guess within 0.08, each step cubes the error."""
    angle = y / (abs(y) + x) * (math.pi / 2)
    for _ in range(3 if y.dtype is F64 else 2):
        sine, cosine = angle.op("sin"), angle.op("cos")
        angle = angle - (sine * x - cosine * y) / (cosine * x + sine * y)
    return angle


RULES |= {
    "Atan": lambda x: _angle(x.clamp(-1e18, 1e18), 1),
    "Asin": lambda x: _angle(x, ((1 - x) * (1 + x)).op("sqrt")),
    "Acos": lambda x: _angle((1 - x).op("sqrt"), (1 + x).op("sqrt")) * 2,
}


@rule_for("Dropout")
def _dropout(
    x: Value, ratio: Value | float | None = None, training: Value | None = None, seed: int | None = None
) -> list[Value]:
    """The mask is that of dnnc's `dropout`, which takes only a number for the ratio."""
    if training is None or number(training) == 0 or (ratio is not None and number(ratio) == 0):
        return [x, x.builder.full(1, BOOL, x.shape)]
    share = training.reshape() * (ratio.reshape() if isinstance(ratio, Value) else 0.5)
    is_kept = x.builder.random(x, seed).op("ge", share, dtype=BOOL)
    return [is_kept.select(x * (1 / (1 - share)), 0), is_kept]
