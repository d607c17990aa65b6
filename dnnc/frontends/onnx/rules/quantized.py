"""Quantization, and products of integers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from dnnc.frontends.onnx.constants import number
from dnnc.frontends.onnx.rules.moves import biased, expanded, per_channel, sliced, unsqueezed
from dnnc.frontends.onnx.rules.numbers import unsaturated
from dnnc.frontends.onnx.rules.products import matmul
from dnnc.frontends.onnx.rules.table import rule_for
from dnnc.frontends.onnx.rules.windows import Geometry, convolve
from dnnc.frontends.onnx.tensors import dtype_of
from dnnc.frontends.onnx.values import Value
from dnnc.ir.dtypes import F64, S8, U8, DType
from dnnc.ir.expr import product
from dnnc.ir.views import replaced


def _unless_zero(zero_point: Value | None) -> Value | None:
    return zero_point if zero_point and not zero_point.is_zero and number(zero_point) != 0 else None


def _spread(parameter: Value, x: Value, axis: int, block: int) -> Value:
    """As `quantize` and `dequantize` take it. Their groups are all of one size, unlike ONNX's last block."""
    if not block or product(parameter.shape) == 1:
        return per_channel(parameter, x.rank, x.axis(axis) if product(parameter.shape) != 1 else 0)
    axis, blocks = x.axis(axis), parameter.shape[axis]
    if blocks * block == x.shape[axis] or blocks == 1:
        return parameter
    repeated = expanded(unsqueezed(parameter, axis + 1), replaced(parameter.shape, axis, blocks, block))
    return sliced(repeated.reshape(*replaced(parameter.shape, axis, blocks * block)), axis, 0, x.shape[axis])


@rule_for("QuantizeLinear")
def _quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    result: DType,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """ONNX rounds before it adds the zero point."""
    dtype = dtype_of(precision) if precision else scale.dtype if scale.dtype.is_float else None
    y = x.op("quantize", _spread(scale, x, axis, block_size), dtype=dtype or F64, expect=x.shape)
    y = y if result.is_float else y.op("round")
    if zero_point := _unless_zero(zero_point):
        y = y.wide().op("quantize", 1, _spread(zero_point, x, axis, block_size), expect=x.shape)
    return y if saturate else unsaturated(y, result)


@rule_for("DequantizeLinear")
def _dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    result: DType,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    parameters = (_spread(p, x, axis, block_size) for p in (scale, _unless_zero(zero_point)) if p)
    return x.op("dequantize", *parameters, dtype=result, expect=x.shape)


def _terms(x: Value, zero: Value) -> list[Value]:
    """In signed bytes, of which a product costs a quarter of one of unsigned ones."""
    x, zero = ((y - 128).to(S8) if y.dtype is U8 else y for y in (x, zero))
    return [x, expanded(zero, x.shape)]


def _centred(multiply: Callable[[Value, Value], Value], *sides: tuple[Value, Value | None]) -> Value:
    """The exact product of two tensors less their zero points. A difference has nine bits, so it is multiplied out."""
    left, right = (_terms(x, zero) if zero else [x] for x, zero in sides)
    total = multiply(left[0], right[0])
    for i, j in [(i, j) for i in range(len(left)) for j in range(len(right))][1:]:
        total = total + multiply(left[i], right[j]) if i == j else total - multiply(left[i], right[j])
    return total


def _per_row(parameter: Value) -> Value:
    return per_channel(parameter, 2, 0) if parameter.rank == 1 else parameter


@rule_for("MatMulInteger")
def _matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return _centred(matmul, (a, (zero := _unless_zero(a_zero)) and _per_row(zero)), (b, _unless_zero(b_zero)))


@rule_for("ConvInteger")
def _conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, geometry: Geometry, group: int = 1
) -> Value:
    zeros = (zero and per_channel(zero, x.rank, 0) for zero in map(_unless_zero, (x_zero, w_zero)))
    sides = zip((x, w), zeros, strict=True)
    return _centred(partial(convolve, geometry=geometry, group=group), *sides)


@rule_for("QLinearMatMul")
def _qlinear_matmul(*inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = _per_row(a_scale) * b_scale / scale
    if a.dtype.is_float or b.dtype.is_float:
        y = matmul(a - _per_row(a_zero), b - b_zero) * factor
    else:
        y = _matmul_integer(a, b, a_zero, b_zero) * factor
    return (y if zero.dtype.is_float else y.op("round")) + zero


@rule_for("QLinearConv")
def _qlinear_conv(*inputs: Value, geometry: Geometry, group: int = 1) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = biased(_conv_integer(x, w, x_zero, w_zero, geometry=geometry, group=group), *bias)
    return (total * per_channel(x_scale * w_scale / scale, x.rank)).op("round") + zero.reshape()
