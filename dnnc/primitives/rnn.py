"""oneDNN's recurrent layers, each a cell under `scan`. [recurrences.md](recurrences.md) gives the shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

from dnnc.errors import Error
from dnnc.ir.dtypes import F32, F64, DType
from dnnc.ir.expr import Shape, Size
from dnnc.ir.graph import Const, Node
from dnnc.ir.maps import cast, to_float
from dnnc.ir.products import FpMath, matrix_product
from dnnc.ir.scans import recur
from dnnc.ir.views import concat, reshape, strided
from dnnc.primitives.eltwise import logistic, relu, tanh
from dnnc.primitives.registry import primitive

Direction = Literal["left2right", "right2left", "bidirectional_concat", "bidirectional_sum"]


@primitive
def rnn(
    x: Node,
    w_layer: Node,
    w_iter: Node,
    bias: Node | None = None,
    h0: Node | None = None,
    activation: Literal["tanh", "relu", "logistic"] = "tanh",
    alpha: float = 0,
    direction: Direction = "left2right",
    lengths: Node | None = None,
    fpmath: FpMath = "f32",
) -> tuple[Node, Node]:
    """`y, h`, where `h = activation(x W + h U + b)`. `alpha` is relu's slope."""
    stack = _Stack(x, w_layer, w_iter, bias, 1, direction, lengths, fpmath)

    def cell(layer: _Layer, xs: Sequence[Node], h: Node) -> Sequence[Node]:
        (total,) = layer.gates(xs[0], h)
        return [
            relu(total, alpha) if activation == "relu" else tanh(total) if activation == "tanh" else logistic(total)
        ]

    y, h = stack.run(cell, [stack.state("h0", h0, stack.hidden, x.dtype)])
    return y, h


@primitive
def lstm(
    x: Node,
    w_layer: Node,
    w_iter: Node,
    bias: Node | None = None,
    h0: Node | None = None,
    c0: Node | None = None,
    peephole: Node | None = None,
    projection: Node | None = None,
    direction: Direction = "left2right",
    lengths: Node | None = None,
    fpmath: FpMath = "f32",
) -> tuple[Node, Node, Node]:
    """`y, h, c`. The gates are i, f, c, o. The peepholes of i and f see the old `c`, and that of o the new one."""
    stack = _Stack(x, w_layer, w_iter, bias, 4, direction, lengths, fpmath)
    width = stack.hidden if projection is None else w_iter.shape[2]
    stack.require("peephole", peephole, 3, stack.hidden)
    stack.require("projection", projection, stack.hidden, width)

    def cell(layer: _Layer, xs: Sequence[Node], h: Node, c: Node) -> Sequence[Node]:
        def gate(total: Node, row: int, seen: Node) -> Node:
            return logistic(total if peephole is None else total + _part(layer.own(peephole), 0, row) * seen)

        i, f, candidate, o = layer.gates(xs[0], h)
        c = gate(f, 1, c) * c + gate(i, 0, c) * tanh(candidate)
        h = gate(o, 2, c) * tanh(c)
        return h if projection is None else layer.multiply(h, layer.own(projection)), c

    y, h, c = stack.run(cell, [stack.state("h0", h0, width, x.dtype), stack.state("c0", c0, stack.hidden, F32)])
    return y, h, c


@primitive
def gru(
    x: Node,
    w_layer: Node,
    w_iter: Node,
    bias: Node | None = None,
    h0: Node | None = None,
    linear_before_reset: bool = False,
    attention: Node | None = None,
    direction: Direction = "left2right",
    lengths: Node | None = None,
    fpmath: FpMath = "f32",
) -> tuple[Node, Node]:
    """`y, h`, where `h = u * h + (1 - u) * o`. The gates are u, r, o.

    `r` scales `h` before its product, or with `linear_before_reset` that product plus a fourth row of bias.
    `attention` scales `u` by `1 - attention`.
    """
    stack = _Stack(x, w_layer, w_iter, bias, 3, direction, lengths, fpmath, extra_bias_rows=linear_before_reset)
    if attention is not None and attention.shape != (*x.shape[:2], 1):
        raise Error(f"attention must be {[*x.shape[:2], 1]}, not {list(attention.shape)}")

    def cell(layer: _Layer, xs: Sequence[Node], h: Node) -> Sequence[Node]:
        from_x = layer.from_input(xs[0])
        update, reset = (logistic(from_x[gate] + layer.from_state(h, gate)) for gate in (0, 1))
        if not linear_before_reset:
            from_h = layer.from_state(reset * h, 2)
        else:
            from_h = layer.from_state(h, 2)
            from_h = reset * (from_h if bias is None else from_h + _part(layer.own(bias), 0, 3))
        update = update if attention is None else update * (1 - xs[1])
        return [update * h + (1 - update) * tanh(from_x[2] + from_h)]

    y, h = stack.run(cell, [stack.state("h0", h0, stack.hidden, x.dtype)], [] if attention is None else [attention])
    return y, h


_Cell: TypeAlias = Callable[..., Sequence[Node]]


@dataclass(frozen=True)
class _Stack:
    """Layers in one or two directions. Each direction is a stack of its own, and the two meet only at the top."""

    x: Node
    w_layer: Node
    w_iter: Node
    bias: Node | None
    gates: int
    direction: Direction
    lengths: Node | None
    fpmath: FpMath
    extra_bias_rows: int = 0

    def __post_init__(self) -> None:
        if self.x.rank != 3 or self.w_layer.rank != 5 or self.w_iter.rank != 5:
            raise Error("a recurrent layer takes x[T, N, C] and weights [L, D, in, G, H]")
        if not all(node.dtype.is_float for node in (self.x, self.w_layer, self.w_iter)):
            raise Error("recurrent layers of integers are not supported yet")
        if self.layers == 0:
            raise Error("a recurrent layer needs weights for at least one layer")
        self.require("w_layer", self.w_layer, self.x.shape[2], self.gates, self.hidden)
        self.require("bias", self.bias, self.gates + self.extra_bias_rows, self.hidden)

    @property
    def layers(self) -> int:
        return int(self.w_layer.shape[0])

    @property
    def directions(self) -> int:
        return 2 if self.direction.startswith("bi") else 1

    @property
    def hidden(self) -> Size:
        return self.w_layer.shape[4]

    def require(self, name: str, tensor: Node | None, *shape: Size) -> Shape:
        expected = (self.layers, self.directions, *shape)
        if tensor is not None and tensor.shape != expected:
            raise Error(f"{name} must be {list(expected)}, not {list(tensor.shape)}")
        return expected

    def state(self, name: str, given: Node | None, width: Size, dtype: DType) -> Node:
        shape = self.require(name, given, self.x.shape[1], width)
        return Const(dtype, shape, (), 0) if given is None else given

    def run(self, cell: _Cell, states: Sequence[Node], extras: Sequence[Node] = ()) -> tuple[Node, ...]:
        width = states[0].shape[3]
        self.require("w_iter", self.w_iter, width, self.gates, self.hidden)
        if self.layers > 1 and width != self.x.shape[2]:
            raise Error(f"stacked layers share one shape, so x must have {width} channels, not {self.x.shape[2]}")
        tops, finals = [], {}
        for direction in range(self.directions):
            y, reverse = self.x, direction == 1 or self.direction == "right2left"
            for depth in range(self.layers):
                layer = _Layer(self, depth, direction)
                initial = [layer.own(cast(state, F64) if y.dtype is F64 else to_float(state)) for state in states]
                step = partial(self._step, cell, layer)
                (y,), finals[depth, direction] = recur(step, [y, *extras], initial, y.shape[0], reverse, self.lengths)
            tops.append(y)
        last = (
            reshape(concat([cast(finals[key][at], state.dtype) for key in sorted(finals)], 0), state.shape)
            for at, state in enumerate(states)
        )
        return tops[0] + tops[1] if self.direction == "bidirectional_sum" else concat(tops, 2), *last

    def _step(
        self, cell: _Cell, layer: _Layer, xs: Sequence[Node], states: Sequence[Node]
    ) -> tuple[Sequence[Node], Sequence[Node]]:
        following = [cast(new, old.dtype) for new, old in zip(cell(layer, xs, *states), states, strict=True)]
        return following, [cast(following[0], self.x.dtype)]


@dataclass(frozen=True)
class _Layer:
    stack: _Stack
    depth: int
    direction: int

    def own(self, tensor: Node) -> Node:
        return _part(_part(tensor, 0, self.depth), 0, self.direction)

    def multiply(self, h: Node, w: Node) -> Node:
        """States stay in f32, and are rounded only as the operand of a 16-bit product."""
        return matrix_product(cast(h, self.stack.x.dtype), w, self.stack.fpmath)

    def from_input(self, x: Node) -> list[Node]:
        """One product for all the gates, which the scan does for all the steps at once."""
        stack = self.stack
        width = stack.gates * stack.hidden
        total = self.multiply(x, reshape(self.own(stack.w_layer), (x.shape[1], width)))
        if stack.bias is not None:
            total = total + reshape(strided(self.own(stack.bias), 0, 0, stack.gates), (width,))
        return [strided(total, 1, gate * stack.hidden, stack.hidden) for gate in range(stack.gates)]

    def from_state(self, h: Node, gate: int) -> Node:
        """A product for each gate, so that a block has all the gates of its units in both passes."""
        return self.multiply(h, _part(self.own(self.stack.w_iter), 1, gate))

    def gates(self, x: Node, h: Node) -> list[Node]:
        return [self.from_state(h, gate) + from_x for gate, from_x in enumerate(self.from_input(x))]


def _part(x: Node, axis: int, position: int) -> Node:
    return reshape(strided(x, axis, position, 1), x.shape[:axis] + x.shape[axis + 1 :])
