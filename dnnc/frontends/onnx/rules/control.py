"""Ops with graphs inside. A kernel has no branches, so only `Scan` stays a loop."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence

from dnnc.errors import Error
from dnnc.frontends.onnx.builder import Builder
from dnnc.frontends.onnx.constants import integers, number
from dnnc.frontends.onnx.rules.moves import flipped, joined, moved, part, unsqueezed
from dnnc.frontends.onnx.rules.table import rule_for
from dnnc.frontends.onnx.values import Tie, Value
from dnnc.ir import limits
from dnnc.ir.dtypes import BOOL, S64

Body = Callable[..., list[Value]]


def _stacked(rows: Sequence[Sequence[Value]]) -> list[Value]:
    return [joined([unsqueezed(x, 0) for x in column], 0) for column in zip(*rows, strict=True)]


@rule_for("If")
def _if(condition: Value, then_branch: Body, else_branch: Body) -> list[Value]:
    """Where the condition is data, both branches run, so their results must be alike."""
    if number(condition) is None:
        # A branch on sizes may suit only those at which it is taken, as a `Squeeze` does.
        with contextlib.suppress(Error, Error if condition.inputs else Tie):
            pairs = list(zip(then_branch(), else_branch(), strict=True))
            if all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs):
                return [condition.reshape().select(a, b, a.dtype) for a, b in pairs]
    return then_branch() if integers(condition)[0] else else_branch()


@rule_for("Loop")
def _loop(
    trips: Value | None = None, going: Value | None = None, *states: Value, body: Body, builder: Builder
) -> list[Value]:
    """Unrolled."""
    condition, rows = going or builder.full(1, BOOL), []
    count = integers(trips)[0] if trips else None
    for trip in itertools.count() if count is None else range(count):
        if going and not integers(condition)[0]:
            break
        limits.UNROLLED.check(trip + 1)
        before = builder.ops
        condition, *results = body(builder.full(trip, S64), condition, *states)
        states = tuple(results[: len(states)])
        rows.append(results[len(states) :])
        if count and not going:  # loops in loops are refused after one trip, and not after the last that fits
            limits.OPS.check((builder.ops - before) * (min(count, limits.UNROLLED.most) - trip))
    return [*states, *_stacked(rows)]


@rule_for("Scan")
def _scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    opset: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    if opset < 9:  # it took lengths first, and a batch of everything
        if inputs[0]:
            raise Error("dnnc takes sequence_lens only in RNN, GRU and LSTM")
        limits.UNROLLED.check(int(inputs[1].shape[0]))
        rows = ([part(x, 0, row) for x in inputs[1:]] for row in range(int(inputs[1].shape[0])))
        return _stacked(
            [
                _scan(*row, body=body, num_scan_inputs=num_scan_inputs, opset=9, scan_input_directions=directions)
                for row in rows
            ]
        )
    states, sequences = inputs[:-num_scan_inputs], list[Value]()
    for x, axis, is_back in itertools.zip_longest(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions):
        x = moved(x, axis or 0, 0)
        sequences.append((flipped(x, 0) if is_back else x).with_extent(0, (sequences or [x])[0].shape[0]))
    ys, finals = _scanned(body, sequences, states)
    outputs = itertools.zip_longest(ys, scan_output_axes, scan_output_directions)
    return [*finals, *(moved(flipped(y, 0) if is_back else y, 0, axis or 0) for y, axis, is_back in outputs)]


def _scanned(body: Body, sequences: Sequence[Value], states: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """`scan` wants a state, and a batch whose rows stay apart. A body that has none gets a batch of one."""
    builder, count = sequences[0].builder, len(sequences)
    batches = {h.shape[0] if h.rank > 1 else None for h in states} | {
        x.shape[1] if x.rank > 2 else None for x in sequences
    }
    lacks_batch = not states or len(batches) > 1 or None in batches
    carried = list(states) or [builder.full(0, sequences[0].dtype)]
    outputs: list[Value] = []

    def given(x: Value, axis: int = 0) -> Value:
        return unsqueezed(x, axis) if lacks_batch else x

    def taken(x: Value, axis: int = 0) -> Value:
        return part(x, axis, 0) if lacks_batch else x

    def step(*own: Value) -> list[Value]:
        results = body(*map(taken, own[count:][: len(states)]), *map(taken, own[:count]))
        outputs.extend(results[len(states) :])
        return [*own[count + len(states) :], *map(given, results)]

    ys, finals = builder.scan(step, [given(x, 1) for x in sequences], list(map(given, carried)))
    return [taken(y, 1) for y in ys[: len(outputs)]], list(map(taken, finals[: len(states)]))
