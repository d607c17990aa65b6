"""Scalar ops and conversions of the core, in terms of those that the printer can spell."""

from __future__ import annotations

from dnnc.ir.dtypes import BOOL, F8_E5M2, F32, F64, S32, S64, DType
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Literal, Operand

_IN_F64 = {"fast_exp": "exp", "fast_pow": "pow"}


def scalar_op(builder: Builder, op: str, operands: tuple[Operand, ...], dtype: DType, name: str = "") -> Operand:
    if op == "cast":
        return convert(builder, operands[0], dtype, name)
    spelling = _IN_F64.get(op, op) if dtype is F64 else op
    if dtype is F32 and op == "div":
        is_shared = isinstance(operands[1], Literal) or set(operands[1].axes) < set(operands[0].axes)
        spelling = "divide_by_shared" if is_shared else "div_rn"
    elif dtype is F32 and op == "sqrt":
        spelling = "sqrt_rn"
    return builder.apply(spelling, *operands, dtype=dtype, name=name or op)


def is_zero(x: Operand) -> bool:
    return isinstance(x, Literal) and x.text in ("0", "0.0")


def masked(builder: Builder, mask: Operand | None, x: Operand, otherwise: float, name: str = "") -> Operand:
    """A choice among a type's own values needs no rounding."""
    if mask is None or x.dtype.bits >= 16:
        return builder.select(mask, x, otherwise, name)
    if x.dtype is F8_E5M2:  # on the way back from f32, its infinities would saturate
        fill = convert(builder, Literal.of(otherwise, F32), x.dtype)
        return builder.apply("select", mask, x, fill, dtype=x.dtype, name=name or "masked")
    wide = builder.select(mask, convert(builder, x, x.dtype.arithmetic), otherwise, name)
    return builder.apply("cast", wide, dtype=x.dtype, name=name or "masked")


def convert(builder: Builder, x: Operand, dtype: DType, name: str = "") -> Operand:
    """Narrow types are only stored, so every conversion goes through one that kernels compute in."""
    if x.dtype is dtype:
        return x
    if is_zero(x) and dtype.bits >= 16:
        return Literal.of(0, dtype)
    name = name or f"{getattr(x, 'name', 'constant')}_{dtype}"
    if x.dtype is not x.dtype.arithmetic:
        wide = x.dtype.arithmetic
        return convert(
            builder, builder.apply("cast", x, dtype=wide, name=name if wide is dtype else "wide"), dtype, name
        )
    if dtype is BOOL:
        return builder.apply("ne", x, Literal.of(0, x.dtype), dtype=BOOL, name=name)
    if dtype.limits is None:
        if dtype.bits < 32:
            x = builder.apply("round_to_odd", x, dtype=F32, name="odd") if x.dtype is F64 else convert(builder, x, F32)
    elif x.dtype.is_float:
        op = "round_to_byte" if x.dtype is F32 and dtype.bits <= 8 else "round_to_integer"
        limits = (Literal.of(limit, S64) for limit in dtype.limits)
        x = builder.apply(
            op, x, *limits, dtype=S64 if dtype is S64 else S32, name=name if dtype.bits > 8 else "rounded"
        )
    elif not dtype.holds(x.dtype):
        low, high = (Literal.of(limit, x.dtype) for limit in dtype.limits)
        x = builder.apply("min", builder.apply("max", x, low, name="held"), high, name="held")
    return x if x.dtype is dtype else builder.apply("cast", x, dtype=dtype, name=name)
