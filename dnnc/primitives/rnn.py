"""oneDNN's recurrent layers, each a cell under `scan`. [recurrences.md](recurrences.md) gives the shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from dnnc.errors import Error
from dnnc.ir.graph import Node
from dnnc.ir.products import FpMath
from dnnc.ir.views import padded
from dnnc.primitives.eltwise import logistic, relu, tanh
from dnnc.primitives.registry import primitive
from dnnc.primitives.rnn_arithmetic import arithmetic_of
from dnnc.primitives.rnn_stack import Direction, Layer, Stack, part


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
    data_scale: Node | None = None,
    data_zero_point: Node | None = None,
    weight_scale: Node | None = None,
) -> tuple[Node, Node]:
    """`y, h`, where `h = activation(x W + h U + b)`. `alpha` is relu's slope."""
    arithmetic = arithmetic_of(x, fpmath, data_scale, data_zero_point)
    stack = Stack(x, w_layer, w_iter, bias, 1, direction, lengths, arithmetic, weight_scale)

    def cell(layer: Layer, xs: Sequence[Node], h: Node) -> Sequence[Node]:
        (total,) = layer.gates(xs[0], h)
        return [
            relu(total, alpha) if activation == "relu" else tanh(total) if activation == "tanh" else logistic(total)
        ]

    y, h = stack.run(cell, stack.hidden, [stack.first_factor(h0, stack.hidden)])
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
    data_scale: Node | None = None,
    data_zero_point: Node | None = None,
    weight_scale: Node | None = None,
    projection_scale: Node | None = None,
) -> tuple[Node, Node, Node]:
    """`y, h, c`. The gates are i, f, c, o. The peepholes of i and f see the old `c`, and that of o the new one."""
    arithmetic = arithmetic_of(x, fpmath, data_scale, data_zero_point)
    stack = Stack(x, w_layer, w_iter, bias, 4, direction, lengths, arithmetic, weight_scale)
    width = stack.hidden if projection is None or projection.rank == 0 else projection.shape[-1]
    stack.require("peephole", peephole, 3, stack.hidden)
    stack.require("projection", projection, stack.hidden, width)
    if projection is not None:
        arithmetic.require("projection", projection, projection_scale, (width,))

    def cell(layer: Layer, xs: Sequence[Node], h: Node, c: Node) -> Sequence[Node]:
        def gate(total: Node, row: int, seen: Node) -> Node:
            return logistic(total if peephole is None else total + part(layer.own(peephole), 0, row) * seen)

        i, f, candidate, o = layer.gates(xs[0], h)
        c = gate(f, 1, c) * c + gate(i, 0, c) * tanh(candidate)
        h = gate(o, 2, c) * tanh(c)
        if projection is not None:
            h = arithmetic.product(arithmetic.stored(h), layer.own(projection), projection_scale)
        return h, c

    y, h, c = stack.run(cell, width, [stack.first_factor(h0, width), stack.state("c0", c0, stack.hidden)])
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
    data_scale: Node | None = None,
    data_zero_point: Node | None = None,
    weight_scale: Node | None = None,
    reset_first: bool = False,
) -> tuple[Node, Node]:
    """`y, h`, where `h = u * h + (1 - u) * o`. The gates are u, r, o, or with `reset_first` PyTorch's r, u, o.

    `r` scales `h` before its product, or with `linear_before_reset` that product plus a fourth row of bias.
    `attention` scales `u` by `1 - attention`.
    """
    arithmetic = arithmetic_of(x, fpmath, data_scale, data_zero_point)
    stack = Stack(x, w_layer, w_iter, bias, 3, direction, lengths, arithmetic, weight_scale, linear_before_reset)
    if attention is not None and attention.shape != (*x.shape[:2], 1):
        raise Error(f"attention must be {[*x.shape[:2], 1]}, not {list(attention.shape)}")

    def cell(layer: Layer, xs: Sequence[Node], h: Node) -> Sequence[Node]:
        # The first two gates have an input product of their own, which the backward pass then need not keep.
        total, old = layer.from_state(h, range(2 + linear_before_reset)), arithmetic.between_steps(h)
        total = total + padded(layer.from_input(xs[0], range(2)), [0, 0], total.shape)
        if linear_before_reset and bias is not None:
            total = total + padded(part(layer.own(bias), 0, 3), [2 * stack.hidden], total.shape[1:])
        gates = layer.split(total, 2 + linear_before_reset)
        update, reset = (logistic(gates[gate]) for gate in ((1, 0) if reset_first else (0, 1)))
        gated = reset * gates[2] if linear_before_reset else layer.from_state(reset * old, range(2, 3))
        update = update if attention is None else update * (1 - xs[1])
        return [update * old + (1 - update) * tanh(layer.from_input(xs[0], range(2, 3)) + gated)]

    y, h = stack.run(cell, stack.hidden, [stack.first_h(h0, stack.hidden)], [] if attention is None else [attention])
    return y, h
