"""Evaluates a graph with PyTorch in float64: the plain twin that kernels are checked against."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dnnc.ir import expr
from dnnc.ir.dtypes import BOOL, F32, F64, DType
from dnnc.ir.expr import Atom, Digit, Size, Symbol
from dnnc.ir.graph import Const, Custom, Dot, Gather, Graph, Iota, Map, Node, Pick, Reduce, Scan, Scatter, View, axes_of
from dnnc.ir.reductions import empty_state
from dnnc.runtime.philox import uniform

_SCALAR_OPS: dict[str, Callable[..., torch.Tensor]] = {
    **{"and": operator.and_, "or": operator.or_, "shift_left": operator.lshift, "shift_right": operator.rshift},
    **{"min": torch.minimum, "max": torch.maximum, "select": torch.where, "logistic": torch.sigmoid},
    **{"fast_exp": torch.exp, "fast_pow": torch.pow, "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x))},
    "fma": lambda a, b, c: a * b + c,
    "normal_cdf": torch.special.ndtr,
    "tensor_pow": torch.pow,
    "uniform": uniform,
}


def evaluate(
    graph: Graph, tensors: Sequence[torch.Tensor], sizes: Mapping[Symbol, int], in_f32: bool = False, nudge: float = 0
) -> list[torch.Tensor]:
    """The results as float64, int64 or bool. Every declared rounding is kept, but those to f32 only with `in_f32`.

    A value that f32 cannot hold is moved by `nudge` of its own and of the mean magnitude before it is rounded, which
    decides those that lie next to a tie. PyTorch can differentiate the results, which checks the gradient rules.
    """
    devices = [tensor.device for tensor in tensors]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    return Evaluator(sizes, device, in_f32, nudge)(graph, tensors)


def round_to(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    if dtype is BOOL:
        return x != 0
    if dtype.limits is None:
        largest = torch.finfo(dtype.storage).max if dtype.bits == 8 else math.inf
        return x.double() if dtype is F32 else x.double().clamp(-largest, largest).to(dtype.storage).double()
    low, high = dtype.limits
    if not x.is_floating_point():
        return x.long().clamp(low, high)
    rounded = x.round().nan_to_num(0).clamp(min=low)
    return torch.where(rounded >= high, high, torch.where(rounded >= high, 0, rounded).long())


def _to_odd(x: torch.Tensor) -> torch.Tensor:
    """To 15 bits, the last of which is set if any was lost. PyTorch narrows through f32, which would round twice."""
    mantissa, exponent = torch.frexp(x.detach())
    odd = ((mantissa * 2**14).floor() + (mantissa * 2**14).ceil()) / 2**15
    return torch.where(odd == mantissa, x, x + (torch.ldexp(odd, exponent) - x.detach()).nan_to_num(0, 0, 0))


def _to_tf32(x: torch.Tensor) -> torch.Tensor:
    """Ties go away from zero, as on the GPU."""
    last_place = torch.exp2(torch.frexp(x.detach()).exponent.clamp(min=-125).double() - 11)
    rounded = (x.detach().abs() / last_place + 0.5).floor() * x.detach().sign() * last_place
    return torch.where(rounded.abs() >= 2.0**128, rounded * math.inf, x + (rounded - x.detach()).nan_to_num(0))


def _exact(dtype: DType) -> torch.dtype:
    return torch.float64 if dtype.is_float else torch.bool if dtype is BOOL else torch.int64


class Evaluator:
    def __init__(
        self, sizes: Mapping[Symbol, int], device: torch.device, in_f32: bool = False, nudge: float = 0
    ) -> None:
        self.sizes, self.device, self.in_f32, self.nudge = sizes, device, in_f32, nudge

    def __call__(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(graph.inputs, tensors, strict=True)
        return self.run(graph, [tensor.to(self.device).to(_exact(x.dtype)) for x, tensor in pairs])

    def nudged(self, node: Node, x: torch.Tensor) -> torch.Tensor:
        if not self.nudge or node.dtype is not F32:
            return x
        size = x.abs().nan_to_num(0, posinf=0)
        return torch.where(x == x.float(), x, x + self.nudge * (size + size.mean()))

    def run(self, graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        nodes, results = graph.nodes(), [output.node for output in graph.outputs]
        readers = Counter([*results, *(operand for node in nodes for operand in node.operands)])
        values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for node in nodes:
            if node not in values:
                values[node] = self.node(node, [values[operand] for operand in node.operands])
                if self.in_f32 and node.dtype is F32 and not isinstance(node, Reduce):
                    values[node] = values[node].float().double()
                readers.subtract(node.operands)
                for operand in {operand for operand in node.operands if not readers[operand]}:
                    del values[operand]
        return [values[node] for node in results]

    def node(self, node: Node, operands: list[Any]) -> Any:
        shape = self.shape(node)
        match node:
            case Const():
                return torch.full(shape, node.value, dtype=_exact(node.dtype), device=self.device)
            case Iota():
                return self.index(node.value, node).expand(shape)
            case Map(op="cast", operands=(source,)) if (
                source.dtype is F64 and node.dtype.is_float and node.dtype.bits < 32
            ):
                return round_to(_to_odd(operands[0]), node.dtype)
            case Map(op="cast"):
                return round_to(self.nudged(node.operands[0], operands[0]), node.dtype)
            case Map():
                return (_SCALAR_OPS.get(node.op) or getattr(torch, node.op))(*operands)
            case View():
                return self.view(node, operands[0]).expand(shape)
            case Gather():
                return _gather(operands[0], operands[1], node.axis)
            case Scatter():
                return _scatter(node, shape, *operands)
            case Reduce():
                return [part.reshape(shape) for part in _reduce(node, operands[0])]
            case Dot():
                factors = map(self.nudged, node.operands, operands)
                left, right = map(_to_tf32, factors) if node.precision == "tf32" else (x.double() for x in operands)
                return (left @ right).to(operands[0].dtype)  # GPUs multiply no int64
            case Scan():
                return self.scan(node, operands)
            case Pick():
                return operands[0][node.which]
        assert isinstance(node, Custom)
        return operands[0] if node.rule else operands[0].detach()

    def shape(self, node: Node) -> list[int]:
        return [expr.evaluate(extent, self.sizes) for extent in node.shape]

    def index(self, size: Size, node: Node) -> torch.Tensor:
        """An expression over a node's axes, as a tensor that broadcasts to the node."""

        def value(atom: Atom) -> torch.Tensor | int:
            if isinstance(atom, Digit):
                quotient = self.index(atom.base, node) // self.index(atom.divisor, node)
                return quotient if atom.modulus is None else quotient % self.index(atom.modulus, node)
            if isinstance(atom, Symbol):
                return self.sizes[atom]
            dim = axes_of(node.shape).index(atom)
            return torch.arange(self.shape(node)[dim], device=self.device).view(-1, *[1] * (node.rank - 1 - dim))

        terms = (math.prod(map(value, atoms), start=k) for atoms, k in expr.terms(size).items())
        return torch.as_tensor(sum(terms), device=self.device)

    def view(self, node: View, source: torch.Tensor) -> torch.Tensor:
        index = (self.index(i, node).clamp(0, extent - 1) for i, extent in zip(node.index, source.shape, strict=True))
        result = source[tuple(index)]
        for guard in node.guards:
            result = torch.where(self.index(guard, node) >= 0, result, node.fill)
        return result

    def scan(self, node: Scan, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        first_weight = node.sequences + node.states
        sequences, state, weights = (
            operands[: node.sequences],
            operands[node.sequences : first_weight],
            operands[first_weight:],
        )
        steps = expr.evaluate(node.steps, self.sizes)
        returned = [output.node for output in node.body.outputs]
        outputs = [
            torch.empty((steps, *self.shape(x)), dtype=_exact(x.dtype), device=self.device)
            for x in returned[node.states :]
        ]
        for time in reversed(range(steps)) if node.reverse else range(steps):
            results = self.run(node.body, [*(sequence[time] for sequence in sequences), *state, *weights])
            state = results[: node.states]
            for output, result in zip(outputs, results[node.states :], strict=True):
                output[time] = result
        return [*outputs, *state]


def _gather(x: torch.Tensor, index: torch.Tensor, axis: int) -> torch.Tensor:
    inside = index.clamp(0, x.shape[axis] - 1)
    return torch.where(inside == index, x.take_along_dim(inside, axis), x.new_zeros(()))


def _scatter(node: Scatter, shape: list[int], values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    places = torch.arange(1, math.prod(shape) + 1, device=values.device).view(shape)
    reached = _gather(places, index, node.axis).flatten()
    joined = values.new_zeros(places.numel() + 1)
    return joined.scatter_reduce(0, reached, values.flatten(), "sum" if node.op == "add" else "amax")[1:].view(shape)


def _reduce(node: Reduce, x: torch.Tensor) -> list[torch.Tensor]:
    kept = [dim for dim in range(x.dim()) if dim not in node.axes]
    rows = x.permute([*kept, *node.axes]).reshape(
        math.prod(x.shape[d] for d in kept), math.prod(x.shape[d] for d in node.axes)
    )
    if rows.shape[1] == 0:
        return [rows.new_full(rows.shape[:1], part) for part in empty_state(node)]
    if node.monoid == "softmax":
        top = rows.amax(1).clamp(min=empty_state(node)[0])
        return [top, (rows - top[:, None]).exp().sum(1)]
    if node.monoid == "moments":
        mean = rows.mean(1)
        return [mean, (rows - mean[:, None]).square().sum(1), torch.full_like(mean, rows.shape[1])]
    if node.monoid.startswith("arg"):
        return list(rows.max(1) if node.monoid == "argmax" else rows.min(1))
    return [getattr(rows, {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[node.monoid])(1)]
