"""Reductions, softmax, and running sums and products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dnnc.errors import Error
from dnnc.frontends.onnx.constants import Constant, integers
from dnnc.frontends.onnx.rules.moves import flipped, joined, moved, positions
from dnnc.frontends.onnx.rules.numbers import truncated
from dnnc.frontends.onnx.rules.table import RULES, Rule, rule_for
from dnnc.frontends.onnx.values import Value, pointwise, wide
from dnnc.ir.dtypes import BOOL, F64
from dnnc.ir.expr import product
from dnnc.ir.reductions import identity

_EXACT = ("sum", "mul", "min", "max")
_MOST_PASSES = 128


def reduced(x: Value, kind: str, axes: Sequence[int], keep: bool = True, **named: Any) -> Value:
    """In a wide type."""
    dtype = None if kind.startswith("arg") else wide(x) if x.dtype.is_float or kind in _EXACT else F64
    return x.op("reduce", kind=kind, axes=list(axes), keep_dims=None if keep else False, dtype=dtype, **named)


def _same(x: Value) -> Value:
    return x


def _reduction(kind: str, before: Callable[[Value], Value] = _same, after: Callable[[Value], Value] = _same) -> Rule:
    def rule(x: Value, axes: Constant = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        dims = [] if isinstance(axes, Value) and 0 in axes.shape else integers(axes)
        dims = sorted(set(map(x.axis, dims))) or ([] if noop_with_empty_axes else list(range(x.rank)))
        y = after(reduced(before(x), kind, dims, bool(keepdims)) if dims else before(x))
        return truncated(y) if y.dtype.is_float and not x.dtype.is_float else y

    return rule


def _inexact(op: str) -> Callable[[Value], Value]:
    return lambda x: x.op(op, dtype=x.dtype if x.dtype.is_float else F64)


_KINDS = {"Sum": "sum", "Mean": "mean", "Prod": "mul", "Min": "min", "Max": "max", "LogSumExp": "logsumexp"}
RULES |= {f"Reduce{name}": _reduction(kind) for name, kind in _KINDS.items()}
RULES |= {
    **{"ReduceL1": _reduction("sum", abs), "ReduceL2": _reduction("sum", lambda x: x * x, _inexact("sqrt"))},
    **{"ReduceSumSquare": _reduction("sum", lambda x: x * x), "ReduceLogSum": _reduction("sum", after=_inexact("log"))},
    "GlobalAveragePool": lambda x: reduced(x, "mean", range(2, x.rank)),
    "GlobalMaxPool": lambda x: reduced(x, "max", range(2, x.rank)),
    "GlobalLpPool": lambda x, p=2: reduced(x, "norm_lp_sum", range(2, x.rank), p=p),
}


def _position(kind: str) -> Rule:
    def rule(x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        found = reduced(flipped(x, x.axis(axis)) if select_last_index else x, kind, [axis], bool(keepdims))
        return pointwise("sub", x.shape[axis] - 1, found) if select_last_index else found

    return rule


RULES |= {"ArgMax": _position("argmax"), "ArgMin": _position("argmin")}


@rule_for("TopK")
def _top_k(x: Value, k: Constant, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """A pass for each. Of equal values, the first comes first."""
    (count,), kind, place = integers(k), "max" if largest else "min", positions(x, axis)
    if not 0 < count <= _MOST_PASSES:
        raise Error(f"dnnc finds one value at a time, and so takes a k from 1 to {_MOST_PASSES}, not {count}")
    is_left, found = x.builder.full(1, BOOL), []
    for _ in range(count):
        best = reduced(is_left.select(x, identity(kind, x.dtype)), kind, [axis])
        found.append(first := reduced(is_left & x.equals(best), "argmax", [axis]))
        is_left = x.equals(best).select(place > first, x < best if largest else x > best, BOOL)
    index = joined(found, axis)
    return [x.op("gather", index, axis=axis), index]


def _along_rows(function: Callable[[Value, int], Value]) -> Rule:
    """Before opset 13, a row is all the dims from the axis on."""

    def rule(x: Value, *, opset: int, axis: int | None = None) -> Value:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        axis = x.axis(1 if axis is None else axis)
        return function(x.reshape(*x.shape[:axis], product(x.shape[axis:])), axis).reshape(*x.shape)

    return rule


RULES |= {
    "Softmax": _along_rows(lambda x, axis: x.op("softmax", axis=axis)),
    "LogSoftmax": _along_rows(lambda x, axis: x.op("log_softmax", axis=axis)),
    "Hardmax": _along_rows(lambda x, axis: positions(x, axis).equals(reduced(x, "argmax", [axis]))),
}


def _running(op: str, first: int) -> Rule:
    def rule(x: Value, axis: Value, exclusive: int = 0, reverse: int = 0) -> Value:
        (dim,) = map(x.axis, integers(axis))
        steps, rows = moved(x, dim, 0), (product(x.shape[:dim]), product(x.shape[dim + 1 :]))

        def step(term: Value, total: Value) -> list[Value]:
            following = pointwise(op, total, term)
            return [following, total if exclusive else following]

        start = x.builder.full(first, wide(x), rows)
        (y,), _ = x.builder.scan(step, [steps.reshape(x.shape[dim], *rows)], [start], reverse=bool(reverse))
        return moved(y.reshape(*steps.shape), 0, dim)

    return rule


RULES |= {"CumSum": _running("add", 0), "CumProd": _running("mul", 1)}
