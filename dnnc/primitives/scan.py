"""Recurrences over a cell that the user writes."""

from __future__ import annotations

from collections.abc import Sequence

from dnnc.errors import Error
from dnnc.ir.expr import Size, is_nonnegative
from dnnc.ir.graph import Input, Node, Pick, Scan
from dnnc.ir.signature import Cell
from dnnc.primitives.registry import primitive_of_type


@primitive_of_type(lambda _, first: first.dtype)
def scan(
    cell: Cell,
    inputs: Sequence[Node] = (),
    state: Sequence[Node] = (),
    weights: Sequence[Node] = (),
    reverse: bool = False,
    steps: Size | None = None,
) -> tuple[Node, ...]:
    """Runs `cell` over the first dim of `inputs`, or `steps` times where there are none.

    The cell takes a step of each input, the state and the weights, and returns the new state, then any outputs.
    `scan` returns each output at every step (with none, the first state), then each final state.
    """
    lengths = {x.shape[0] if x.rank else -1 for x in inputs} | ({steps} if steps is not None else set())
    if len(lengths) != 1 or not is_nonnegative(count := lengths.pop()):
        raise Error("scan needs inputs whose first dims agree, or steps where it has no input")
    if not state:
        raise Error("scan needs a state")
    body = cell([*(Input(x.dtype, x.shape[1:], ()) for x in inputs), *state, *weights])
    returned = [output.node for output in body.outputs]
    if [(x.dtype, x.shape) for x in returned[: len(state)]] != [(x.dtype, x.shape) for x in state]:
        expected = ", ".join(f"{x.dtype}{list(x.shape)}" for x in state)
        raise Error(f"the cell must first return the next state: {expected}")
    outputs = returned[len(state) :] or returned[:1]
    node = Scan(state[0].dtype, (), (*inputs, *state, *weights), body, len(inputs), len(state), count, reverse)
    types = [(x.dtype, (count, *x.shape)) for x in outputs] + [(x.dtype, x.shape) for x in state]
    return tuple(Pick(dtype, shape, (node,), which) for which, (dtype, shape) in enumerate(types))
