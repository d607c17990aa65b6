"""oneDNN's eltwise algorithms, and the unary ops that PyTorch adds."""

from __future__ import annotations

import math
from dataclasses import replace

from dnnc.ir.dtypes import F64
from dnnc.ir.graph import Const, Custom, Node, Saved
from dnnc.ir.maps import apply, cast, where
from dnnc.primitives.registry import primitive

SHORTCUT_EXPONENTS = (1, 2, 3, 4)


@primitive
def abs_(x: Node) -> Node:
    """`|x|`"""
    return apply("abs", x)


@primitive
def clip(x: Node, alpha: float = -math.inf, beta: float = math.inf) -> Node:
    """`x` held between `alpha` and `beta`."""
    raised = x if alpha == -math.inf else where(x <= alpha, alpha, x)
    return raised if beta == math.inf else where(raised > beta, beta, raised)


@primitive
def elu(x: Node, alpha: float = 1) -> Node:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    # The unused branch must not overflow: its gradient would be 0 * inf.
    return where(x > 0, x, alpha * apply("expm1", where(x > 0, 0, x)))


@primitive
def exp(x: Node) -> Node:
    """`e ** x`"""
    return apply("exp", x)


@primitive
def gelu_erf(x: Node) -> Node:
    """`x` times the normal distribution function of `x`."""
    return x * (0.5 + 0.5 * apply("erf", x * math.sqrt(0.5)) if x.dtype is F64 else apply("normal_cdf", x))


@primitive
def gelu_tanh(x: Node) -> Node:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`"""
    # (1 + tanh(u)) / 2 is logistic(2 * u), which does not cancel for negative u.
    scale = 2 * math.sqrt(2 / math.pi)
    return x * apply("logistic", x * (scale + scale * 0.044715 * x * x))


@primitive
def hardsigmoid(x: Node, alpha: float = 1 / 6, beta: float = 0.5) -> Node:
    """`alpha * x + beta`, held between 0 and 1."""
    line = x * alpha + beta
    return where(line <= 0, 0, where(line >= 1, 1, line))


@primitive
def hardswish(x: Node, alpha: float = 1 / 6, beta: float = 0.5) -> Node:
    """`x * hardsigmoid(x)`"""
    return x * hardsigmoid(x, alpha, beta)


@primitive
def linear(x: Node, alpha: float = 1, beta: float = 0) -> Node:
    """`alpha * x + beta`"""
    return x * alpha + beta


@primitive
def log(x: Node) -> Node:
    """The natural logarithm."""
    return apply("log", x)


@primitive
def logistic(x: Node) -> Node:
    """`1 / (1 + exp(-x))`"""
    return apply("logistic", x)


@primitive
def mish(x: Node) -> Node:
    """`x * tanh(soft_relu(x))`"""
    # One exponential serves both functions. Above 20, f64 too has tanh at 1.
    e = apply("exp", where(x > 20, 20, x))
    n = e * (e + 2)
    return x * (n / (n + 2))


@primitive
def pow_(x: Node, alpha: float = 1, beta: float | Node = 1) -> Node:
    """`alpha * x ** beta`, where `beta` may be a tensor that broadcasts."""
    return (apply("tensor_pow", x, beta) if isinstance(beta, Node) else power(x, beta)) * alpha


@primitive
def relu(x: Node, alpha: float = 0) -> Node:
    """`x` where it is positive, else `alpha * x`."""
    return where(x <= 0, x * alpha if alpha else 0, x)


@primitive
def round_(x: Node) -> Node:
    """The nearest integer, with halves going to the even one."""
    return apply("round", x) if x.dtype.is_float else x


@primitive
def soft_relu(x: Node, alpha: float = 1) -> Node:
    """`log(1 + exp(alpha * x)) / alpha`"""
    return apply("softplus", x * alpha) / alpha


@primitive
def sqrt(x: Node) -> Node:
    """The square root."""
    return apply("sqrt", x)


@primitive
def square(x: Node) -> Node:
    """`x * x`"""
    return x * x


@primitive
def swish(x: Node, alpha: float = 1) -> Node:
    """`x * logistic(alpha * x)`"""
    return x * apply("logistic", x * alpha)


@primitive
def tanh(x: Node) -> Node:
    """The hyperbolic tangent."""
    return apply("tanh", x)


@primitive
def sin(x: Node) -> Node:
    """The sine."""
    return apply("sin", x)


@primitive
def cos(x: Node) -> Node:
    """The cosine."""
    return apply("cos", x)


@primitive
def floor(x: Node) -> Node:
    """The greatest integer that is not above `x`."""
    return apply("floor", x) if x.dtype.is_float else x


@primitive
def ceil(x: Node) -> Node:
    """The least integer that is not below `x`."""
    return apply("ceil", x) if x.dtype.is_float else x


@primitive
def sign(x: Node) -> Node:
    """1, 0 or -1; 0 for NaN."""
    y = cast((x > 0) - (x < 0), x.dtype.arithmetic)
    return Custom(y.dtype, y.shape, (y, x), lambda dy, *_: Const(dy.dtype, dy.shape, (), 0))


@primitive
def erf(x: Node) -> Node:
    """The error function."""
    return apply("erf", x)


@primitive
def expm1(x: Node) -> Node:
    """`exp(x) - 1`, accurate near 0."""
    return apply("expm1", x)


@primitive
def log1p(x: Node) -> Node:
    """`log(1 + x)`, accurate near 0."""
    return apply("log1p", x)


@primitive
def detach(x: Node) -> Node:
    """`x`, with no gradient."""
    return Custom(x.dtype, x.shape, (x,), None)


@primitive
def save(x: Node) -> Node:
    """`x`, which the backward pass then reads and does not compute again. Its gradient is rounded to its dtype."""

    def gradient(dy: Node, y: Node, _: Node) -> Node:
        """Only a value with a name ends a product's epilogue."""
        return dy if dy.dtype is y.dtype else replace(cast(dy, y.dtype), name=f"d_{y.name}")

    return Saved(x.dtype, x.shape, (x, x), gradient)


def power(x: Node, exponent: float) -> Node:
    """`x ** exponent`, by cheaper and more exact means for the common exponents."""
    if exponent in SHORTCUT_EXPONENTS:
        return x if exponent == 1 else power(x, exponent - 1) * x
    if not x.dtype.is_float and exponent in range(5, 64):
        half = power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half
    if exponent in (0.5, -0.5, -1):
        root = x if exponent == -1 else apply("sqrt", x)
        return root if exponent > 0 else 1 / root
    return apply("pow", x, exponent)
