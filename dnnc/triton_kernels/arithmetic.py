"""Scalar functions that Triton lacks, or has only in a slower or less exact form."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def floor_divide(a, b):
    """Rounds down where `//` rounds towards zero. `b` is positive."""
    return tl.where(a < 0, a - b + 1, a) // b


@triton.jit
def divide_by_shared(x, divisor):
    """A correctly rounded f32 division that pays for the reciprocal once a divisor (Markstein's correction)."""
    size = tl.abs(divisor)
    # Keep the reciprocal and the remainder normal. Scaling by a power of two is exact.
    scale = tl.where(size < 2.0**-64, 2.0**64, tl.where(size > 2.0**64, 2.0**-64, 1.0))
    divisor *= scale
    reciprocal = tl.div_rn(tl.cast(1.0, tl.float32), divisor)
    quotient = x * reciprocal
    corrected = tl.fma(tl.fma(quotient, divisor * -1.0, x), reciprocal, quotient)
    # The correction turns an infinity into NaN, and loses the sign of a zero.
    return tl.where(tl.abs(corrected) > 0.0, corrected, quotient) * scale


@triton.jit
def logistic(x):
    return 1.0 / (1.0 + tl.exp(0.0 - x))


@triton.jit
def softplus(x):
    return tl.where(x > 0.0, x, 0.0) + libdevice.log1p(tl.exp(0.0 - tl.abs(x)))


@triton.jit
def _flushing(instruction: tl.constexpr, x):
    return tl.inline_asm_elementwise(instruction, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def fast_exp(x):
    """Two instructions in place of five. A subnormal result becomes 0."""
    return _flushing("ex2.approx.ftz.f32 $0, $1;", x * 1.4426950408889634)


@triton.jit
def scaled_exp(x, scale, peak, top):
    """`fast_exp(x * scale - top)` in one instruction less. `peak` is the greatest x, and `top` at least that scaled.

    The greatest is rounded just as what is subtracted from it, so no size of score overflows or vanishes.
    """
    gain = scale * 1.4426950408889634
    own = tl.maximum(peak * gain, -3.4028234663852886e38)
    offset = tl.where(peak * scale < top, tl.maximum(own, top * 1.4426950408889634), own)
    return _flushing("ex2.approx.ftz.f32 $0, $1;", x * gain - offset)


@triton.jit
def fast_pow(base, exponent):
    """For a positive, normal base."""
    return _flushing("ex2.approx.ftz.f32 $0, $1;", exponent * _flushing("lg2.approx.ftz.f32 $0, $1;", base))


@triton.jit
def normal_cdf(x):
    """In f32, to within 1e-7, at half of erf's cost. The polynomial is a fit to the logarithm of the lower tail."""
    t = tl.abs(x)
    p = tl.fma(tl.fma(tl.fma(t, -2.4051968e-07, 5.7305906e-06), t, -2.0522977e-05), t, -0.00053547224)
    p = tl.fma(tl.fma(tl.fma(tl.fma(p, t, 0.0075615873), t, -0.05281127), t, -0.45911887), t, -1.1511133)
    tail = _flushing("ex2.approx.ftz.f32 $0, $1;", tl.fma(p, t, -1.0))
    return tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def fast_logistic(x):
    return _flushing(
        "rcp.approx.ftz.f32 $0, $1;", 1.0 + _flushing("ex2.approx.ftz.f32 $0, $1;", x * -1.4426950408889634)
    )


@triton.jit
def fast_tanh(x):
    """Without a branch. Near 0, where the logistic's difference cancels, it is the series."""
    square = x * x
    series = tl.fma(x * square, tl.fma(square, 2 / 15, -1 / 3), x)
    return tl.where(square < 0.01, series, tl.fma(fast_logistic(2.0 * x), 2.0, -1.0))


@triton.jit
def rough_tanh(x):
    """To about the precision of f16."""
    return _flushing("tanh.approx.f32 $0, $1;", x)
