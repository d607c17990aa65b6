"""Matrix products."""

from __future__ import annotations

from dnnc.frontends.onnx.rules.moves import unsqueezed
from dnnc.frontends.onnx.rules.numbers import truncated
from dnnc.frontends.onnx.rules.reductions import reduced
from dnnc.frontends.onnx.rules.table import rule_for
from dnnc.frontends.onnx.values import Value, broadcastable, wide
from dnnc.ir.maps import broadcast_shapes


@rule_for("MatMul")
def matmul(a: Value, b: Value) -> Value:
    """In a wide type."""
    left, right = broadcastable([a if a.rank > 1 else unsqueezed(a, 0), b if b.rank > 1 else unsqueezed(b, 1)], 2)
    left = left.with_extent(-1, right.shape[-2])
    stack = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if a.dtype.is_float or a.dtype.bits <= 8:
        y = left.op("matmul", right, dtype=wide(a), expect=(*stack, left.shape[-2], right.shape[-1]))
    else:  # tensor cores take no such integers
        y = reduced(unsqueezed(left, left.rank) * unsqueezed(right, right.rank - 2), "sum", [-2], keep=False)
    return y.reshape(*stack, *a.shape[-2:-1], *b.shape[1:][-1:])


@rule_for("Gemm")
def _gemm(
    a: Value, b: Value, c: Value | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    y = matmul(a.transpose(1, 0) if transA else a, b.transpose(1, 0) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c and beta:
        y = y + (c if beta == 1 else c * beta)
    return truncated(y) if y.dtype.is_float and not a.dtype.is_float else y
