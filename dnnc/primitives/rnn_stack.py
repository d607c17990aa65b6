"""Runs a cell over layers and directions, with weights in oneDNN's shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

from dnnc.errors import Error
from dnnc.ir import limits
from dnnc.ir.dtypes import F32
from dnnc.ir.expr import Shape, Size
from dnnc.ir.graph import Const, Node
from dnnc.ir.maps import cast
from dnnc.ir.scans import recur
from dnnc.ir.views import concat, reshape, strided
from dnnc.primitives.rnn_arithmetic import Bytes, Floats

Direction = Literal["left2right", "right2left", "bidirectional_concat", "bidirectional_sum"]


_Cell: TypeAlias = Callable[..., Sequence[Node]]


@dataclass(frozen=True)
class Stack:
    """Layers in one or two directions. Each direction is a stack of its own, and the two meet only at the top."""

    x: Node
    w_layer: Node
    w_iter: Node
    bias: Node | None
    gates: int
    direction: Direction
    lengths: Node | None
    arithmetic: Floats | Bytes
    weight_scale: Node | None = None
    extra_bias_rows: int = 0

    def __post_init__(self) -> None:
        if self.x.rank != 3 or self.w_layer.rank != 5 or self.w_iter.rank != 5:
            raise Error("a recurrent layer takes x[T, N, C] and weights [L, D, in, G, H]")
        for name, weights in (("w_layer", self.w_layer), ("w_iter", self.w_iter)):
            self.arithmetic.require(name, weights, self.weight_scale, (self.gates, self.hidden))
        if self.layers == 0:
            raise Error("a recurrent layer needs weights for at least one layer")
        limits.UNROLLED.check(self.layers)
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

    def state(self, name: str, given: Node | None, width: Size) -> Node:
        shape = self.require(name, given, self.x.shape[1], width)
        if given is not None and not given.dtype.is_float and (name, given.dtype) != ("h0", self.x.dtype):
            raise Error(f"{name} must be floats{', or have the dtype of x' * (name == 'h0')}; it is {given.dtype}")
        return Const(F32, shape, (), 0) if given is None else given

    def first_h(self, given: Node | None, width: Size) -> Node:
        state = self.state("h0", given, width)
        return self.arithmetic.stored(state) if given is None else state

    def first_factor(self, given: Node | None, width: Size) -> Node:
        """An `h` that the cell only multiplies by `w_iter`. For a single step, that may have any width."""
        own = self.w_iter.shape[2]
        is_free = self.x.shape[0] == 1 and self.lengths is None and isinstance(own, int) and isinstance(width, int)
        return self.first_h(given, own if is_free else width)

    def run(self, cell: _Cell, width: Size, states: Sequence[Node], extras: Sequence[Node] = ()) -> tuple[Node, ...]:
        """`width` is that of the `h` that the cell makes."""
        self.require("w_iter", self.w_iter, states[0].shape[3], self.gates, self.hidden)
        if self.layers > 1 and width != self.x.shape[2]:
            raise Error(f"stacked layers share one shape, so x must have {width} channels, not {self.x.shape[2]}")
        tops, finals = [], {}
        # A state grows by at most 1 a step, or else is put out in that type anyway.
        is_narrow = self.x.dtype.bits == 16 and all(h.dtype is self.x.dtype or isinstance(h, Const) for h in states)
        saved_as = self.x.dtype if is_narrow else None
        for direction in range(self.directions):
            y, reverse = self.x, direction == 1 or self.direction == "right2left"
            for depth in range(self.layers):
                layer = Layer(self, depth, direction)
                initial = [self.arithmetic.value(layer.own(state)) for state in states]
                step = partial(self._step, cell, layer)
                if states[0].shape[3] == width:
                    (y,), (h, *rest) = recur(step, [y, *extras], initial, y.shape[0], reverse, self.lengths, saved_as)
                else:
                    (h, *rest), (only,) = step([part(y, 0, 0)], initial)
                    y = reshape(only, (1, *only.shape))
                h = self.arithmetic.between_steps(h) if states[0].dtype.is_float else self.arithmetic.stored(h)
                finals[depth, direction] = [h, *rest]
            tops.append(y)
        shapes = [(*states[0].shape[:3], width), *(state.shape for state in states[1:])]
        last = (
            reshape(concat([cast(finals[key][at], state.dtype) for key in sorted(finals)], 0), shapes[at])
            for at, state in enumerate(states)
        )
        return tops[0] + tops[1] if self.direction == "bidirectional_sum" else concat(tops, 2), *last

    def _step(
        self, cell: _Cell, layer: Layer, xs: Sequence[Node], states: Sequence[Node]
    ) -> tuple[Sequence[Node], Sequence[Node]]:
        following = [cast(new, old.dtype) for new, old in zip(cell(layer, xs, *states), states, strict=True)]
        return following, [self.arithmetic.stored(following[0])]


@dataclass(frozen=True)
class Layer:
    stack: Stack
    depth: int
    direction: int

    def own(self, tensor: Node) -> Node:
        return part(part(tensor, 0, self.depth), 0, self.direction)

    def from_input(self, x: Node, gates: range) -> Node:
        """These gates, side by side. The scan computes them for all the steps at once, and stores them."""
        stack = self.stack
        total = self._product(x, stack.w_layer, gates)
        if stack.bias is not None:
            total = total + reshape(strided(self.own(stack.bias), 0, gates.start, len(gates)), total.shape[1:])
        return cast(total, x.dtype) if x.dtype.bits == 16 else total

    def from_state(self, h: Node, gates: range) -> Node:
        return self._product(self.stack.arithmetic.stored(h), self.stack.w_iter, gates)

    def gates(self, x: Node, h: Node) -> list[Node]:
        gates = range(self.stack.gates)
        return self.split(self.from_state(h, gates) + self.from_input(x, gates), len(gates))

    def split(self, gates: Node, count: int) -> list[Node]:
        return [strided(gates, 1, gate * self.stack.hidden, self.stack.hidden) for gate in range(count)]

    def _product(self, stored: Node, weights: Node, gates: range) -> Node:
        def side_by_side(x: Node) -> Node:
            chosen = strided(x, x.rank - 2, gates.start, len(gates))
            return reshape(chosen, (*x.shape[:-2], len(gates) * self.stack.hidden))

        scale = self.stack.weight_scale
        scale = side_by_side(scale) if scale is not None and scale.rank else scale
        return self.stack.arithmetic.product(stored, side_by_side(self.own(weights)), scale)


def part(x: Node, axis: int, position: int) -> Node:
    return reshape(strided(x, axis, position, 1), x.shape[:axis] + x.shape[axis + 1 :])
