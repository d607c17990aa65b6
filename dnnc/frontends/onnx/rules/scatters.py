"""Writes at positions that are data. No primitive writes so: each place compares itself with every index."""

from __future__ import annotations

from dnnc.frontends.onnx.rules.lookups import flat_index, from_the_start
from dnnc.frontends.onnx.rules.moves import counting, unsqueezed
from dnnc.frontends.onnx.rules.reductions import reduced
from dnnc.frontends.onnx.rules.table import choice, rule_for
from dnnc.frontends.onnx.values import Value, broadcastable, pointwise
from dnnc.ir.expr import product
from dnnc.ir.reductions import identity
from dnnc.ir.views import replaced

_KINDS = {"none": "", "add": "sum", "mul": "mul", "min": "min", "max": "max"}


def _scattered(x: Value, index: Value, updates: Value, axis: int, reduction: str) -> Value:
    """The transpose of `gather`. Of several updates to one place, the last wins, unless they are reduced."""
    index, updates = broadcastable([index, updates])
    trailing = x.rank - 1 - axis
    hits = unsqueezed(index, axis).equals(counting(x.builder, x.shape[axis], trailing + 1))
    if kind := choice("reduction", reduction, _KINDS):
        terms = hits.select(unsqueezed(updates, axis), identity(reduction, x.dtype))
        return pointwise(reduction, x, reduced(terms, kind, [axis + 1], keep=False))
    last = reduced(hits.select(counting(x.builder, index.shape[axis], trailing), -1), "max", [axis + 1], keep=False)
    return (last < 0).select(x, updates.op("gather", last, axis=axis), x.dtype)


@rule_for("Scatter", "ScatterElements")
def _scatter_elements(x: Value, index: Value, updates: Value, axis: int = 0, reduction: str = "none") -> Value:
    axis, index = x.axis(axis), from_the_start(index, x.shape[axis])
    shape = replaced(x.shape, axis, index.shape[axis])

    def padded(y: Value, value: int) -> Value:
        after = [n - m for n, m in zip(shape, y.shape, strict=True)]
        return y.op("pad", before=[0] * y.rank, after=after, value=value, expect=shape) if any(after) else y

    index, updates = broadcastable([index, updates])
    return _scattered(x, padded(index, -1), padded(updates, 0), axis, reduction)


@rule_for("ScatterND")
def _scatter_nd(x: Value, index: Value, updates: Value, reduction: str = "none") -> Value:
    depth, count = int(index.shape[-1]), product(index.shape[:-1])
    rows, width = product(x.shape[:depth]), product(x.shape[depth:])
    flat = flat_index(index, x.shape[:depth]).reshape(count, 1)
    return _scattered(x.reshape(rows, width), flat, updates.reshape(count, width), 0, reduction).reshape(*x.shape)
