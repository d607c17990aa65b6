"""`RNN`, `GRU` and `LSTM`: oneDNN's layers where those have the same functions, and else a cell under `scan`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dnnc.errors import Error
from dnnc.frontends.onnx.rules.moves import joined, moved, part, sliced, unsqueezed
from dnnc.frontends.onnx.rules.products import matmul
from dnnc.frontends.onnx.rules.table import RULES, Attributes, choice, rule_for
from dnnc.frontends.onnx.values import Value, wide

_Function = Callable[[Value], Value]

_DIRECTIONS = {"forward": "left2right", "reverse": "right2left", "bidirectional": "bidirectional_concat"}
_PARAMETERS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], ()),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "Affine", "ScaledTanh"], ("alpha", "beta")),
}
_OWN_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: (x * beta).op("tanh") * alpha,
}
"""Those that are not ops too."""


@dataclass(frozen=True)
class Options(Attributes):
    """The attributes that all three have."""

    hidden_size: int = 0
    direction: str = "forward"
    layout: int = 0
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None

    @property
    def directions(self) -> int:
        return 1 + (self.direction == "bidirectional")

    def are(self, *usual: str) -> bool:
        return self.clip is None and self._names(usual) == list(usual) * self.directions

    def functions(self, *usual: str) -> Iterator[_Function]:
        """Each takes those parameters that it has from the front of the lists."""
        left = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        for name in self._names(usual):
            own = {key: left[key].pop(0) for key in choice("activation", name, _PARAMETERS) if left[key]}
            rule: Any = _OWN_FUNCTIONS.get(name) or RULES[name]
            yield partial(rule, **own)

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def _names(self, usual: Sequence[str]) -> list[str]:
        spelt = {name.lower(): name for name in _PARAMETERS}
        names = [spelt.get(name.lower(), name) for name in self.activations or [*usual] * self.directions]
        if len(names) < len(usual) * self.directions:
            raise Error(f"it needs {len(usual) * self.directions} activations, not {len(names)}")
        return names[: len(usual) * self.directions]


class _Layer:
    """Its tensors with time first, and with a dim for the gates: `[D, G, H, in]`, and `[D, 2, G, H]` for the bias."""

    def __init__(self, gates: int, options: Options, inputs: Sequence[Value | None], states: int = 1) -> None:
        x, w, r, bias, lengths, *initial = [*inputs, None, None, None, None][: 5 + states]
        if not (x and w and r):
            raise Error("it needs X, W and R")
        self.options, self.hidden, count = options, r.shape[2], options.directions
        self.x = (moved(x, 0, 1) if options.layout else x).with_extent(2, w.shape[2])
        self.w, self.r = (m.reshape(count, gates, self.hidden, m.shape[2]) for m in (w, r))
        self.bias = bias and bias.reshape(count, 2, gates, self.hidden)
        self.lengths = lengths and lengths.with_extent(0, self.x.shape[1])
        self.states = [h and (moved(h, 0, 1) if options.layout else h).with_extent(1, self.x.shape[1]) for h in initial]

    def summed_bias(self) -> Value | None:
        return self.bias and part(self.bias, 1, 0) + part(self.bias, 1, 1)

    def as_primitive(self, op: str, order: Sequence[int], bias: Value | None, **named: Any) -> list[Value]:
        """`order` has ONNX's place of each of oneDNN's gates."""
        w, r = (unsqueezed(moved(_gates(m, order), 3, 1), 0) for m in (self.w, self.r))
        tensors = {"bias": bias, **dict(zip(("h0", "c0"), self.states, strict=False))}
        named |= {name: x and unsqueezed(x, 0) for name, x in tensors.items()}
        y, *finals = self.x.builder.results(
            op,
            1 + len(self.states),
            *(self.x, w, r),
            direction=choice("direction", self.options.direction, _DIRECTIONS),
            lengths=self.lengths,
            **named,
        )
        y = y.reshape(*y.shape[:2], self.options.directions, self.hidden)
        return self._outputs(y, [h.reshape(*h.shape[1:]) for h in finals])

    def as_cell(self, cell: Callable[..., list[Value]], *usual: str) -> list[Value]:
        """`cell(direction, functions, x, *states)` gives the next states."""
        functions, builder, results = list(self.options.functions(*usual)), self.x.builder, []
        for d in range(self.options.directions):
            zeros = builder.full(0, wide(self.x), (self.x.shape[1], self.hidden))
            states = [part(h, 0, d).wide() if h else zeros for h in self.states]
            step = partial(cell, d, functions[d * len(usual) :][: len(usual)])
            is_reverse = d == 1 or choice("direction", self.options.direction, _DIRECTIONS) == "right2left"
            (y,), finals = builder.scan(step, [self.x], states, reverse=is_reverse, lengths=self.lengths)
            results.append([unsqueezed(y, 2), *(unsqueezed(h, 0) for h in finals)])
        ys, *states_by_kind = zip(*results, strict=True)
        return self._outputs(joined(ys, 2), [joined(hs, 0) for hs in states_by_kind])

    def products(self, d: int, side: int, x: Value) -> list[Value]:
        """Each gate's, with its bias: of the input for side 0, and of the state for side 1."""
        weights = part((self.w, self.r)[side], 0, d)
        gates, width = int(weights.shape[0]), weights.shape[0] * self.hidden
        y = matmul(x, weights.reshape(width, weights.shape[2]).transpose(1, 0))
        y = y + part(part(self.bias, 0, d), 0, side).reshape(width) if self.bias else y
        return [sliced(y, 1, gate * self.hidden, self.hidden) for gate in range(gates)]

    def sums(self, d: int, x: Value, h: Value) -> list[Value]:
        return [a + b for a, b in zip(self.products(d, 0, x), self.products(d, 1, h), strict=True)]

    def _outputs(self, y: Value, finals: Sequence[Value]) -> list[Value]:
        """From `[T, N, D, H]` and `[D, N, H]`."""
        if self.lengths:  # as in onnxruntime, an empty sequence leaves no state
            finals = [(unsqueezed(self.lengths, 1) > 0).select(h, 0, h.dtype) for h in finals]
        return [moved(x, 0, 1) for x in (y, *finals)] if self.options.layout else [moved(y, 1, 2), *finals]


def _gates(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else joined([sliced(x, 1, gate, 1) for gate in order], 1)


@rule_for("RNN")
def _rnn(*inputs: Value | None, options: Options) -> list[Value]:
    layer = _Layer(1, options, inputs)
    for name, activation in {"Tanh": "tanh", "Relu": "relu", "Sigmoid": "logistic"}.items():
        if options.are(name) and (options.activations or name == "Tanh"):
            return layer.as_primitive("rnn", [0], layer.summed_bias(), activation=activation)
    return layer.as_cell(lambda d, f, x, h: [f[0](options.clipped(layer.sums(d, x, h)[0]))], "Tanh")


@rule_for("GRU")
def _gru(*inputs: Value | None, options: Options, linear_before_reset: int = 0) -> list[Value]:
    layer = _Layer(3, options, inputs)

    def cell(d: int, functions: Sequence[_Function], x: Value, h: Value) -> list[Value]:
        (f, g), from_x, from_h = functions, layer.products(d, 0, x), layer.products(d, 1, h)
        update, reset = (f(options.clipped(from_x[gate] + from_h[gate])) for gate in (0, 1))
        gated = reset * from_h[2] if linear_before_reset else layer.products(d, 1, reset * h)[2]
        return [(1 - update) * g(options.clipped(from_x[2] + gated)) + update * h]

    if not options.are("Sigmoid", "Tanh"):
        return layer.as_cell(cell, "Sigmoid", "Tanh")
    bias = layer.summed_bias()
    if bias and layer.bias and linear_before_reset:  # the candidate's two biases stay apart
        bias = joined([sliced(bias, 1, 0, 2), part(layer.bias, 2, 2).wide()], 1)
    return layer.as_primitive("gru", [0, 1, 2], bias, linear_before_reset=bool(linear_before_reset))


@rule_for("LSTM")
def _lstm(*inputs: Value | None, options: Options, input_forget: int = 0) -> list[Value]:
    """ONNX's gates are i, o, f, c, and its peepholes i, o, f."""
    layer, given = _Layer(4, options, inputs, states=2), [*inputs[7:], None][0]
    peephole = given and given.reshape(options.directions, 3, layer.hidden)

    def cell(d: int, functions: Sequence[_Function], x: Value, h: Value, c: Value) -> list[Value]:
        (f, g, squash), sums = functions, layer.sums(d, x, h)

        def gate(at: int, seen: Value) -> Value:
            return f(options.clipped(sums[at] + part(part(peephole, 0, d), 0, at) * seen if peephole else sums[at]))

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(options.clipped(sums[3]))
        return [gate(1, c) * squash(c), c]

    if input_forget or not options.are("Sigmoid", "Tanh", "Tanh"):
        return layer.as_cell(cell, "Sigmoid", "Tanh", "Tanh")
    order, bias = [0, 2, 3, 1], layer.summed_bias()
    peepholes = peephole and unsqueezed(_gates(peephole, [0, 2, 1]), 0)
    return layer.as_primitive("lstm", order, bias and _gates(bias, order), peephole=peepholes)
