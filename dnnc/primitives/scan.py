"""Recurrences over a cell that the user writes."""

from __future__ import annotations

from collections.abc import Sequence

from dnnc.errors import Error
from dnnc.ir.cells.arranging import arrange
from dnnc.ir.dtypes import F32
from dnnc.ir.expr import Size
from dnnc.ir.graph import Dot, Node, rewrite
from dnnc.ir.products import FpMath, matrix_product
from dnnc.ir.scans import recur
from dnnc.ir.signature import Cell
from dnnc.ir.stacking import step_of
from dnnc.ir.views import positions
from dnnc.primitives.randomness import at_step
from dnnc.primitives.registry import primitive_of_type


@primitive_of_type(lambda _, first: first.dtype)
def scan(
    cell: Cell,
    inputs: Sequence[Node] = (),
    state: Sequence[Node] = (),
    weights: Sequence[Node] = (),
    reverse: bool = False,
    lengths: Node | None = None,
    steps: Size | None = None,
    fpmath: FpMath = "f32",
) -> tuple[Node, ...]:
    """Runs `cell` over the first dim of `inputs`, or `steps` times where there are none.

    The cell takes a step of each input, the state and the weights, and returns the new state, then any outputs.
    `scan` returns each output at every step (with none, the first state), then each final state.
    """
    counts = {x.shape[0] if x.rank else -1 for x in inputs} | ({steps} if steps is not None else set())
    if len(counts) != 1 or (isinstance(count := counts.pop(), int) and count < 0):
        raise Error("scan needs inputs whose first dims agree, or steps where it has no input")
    if not state:
        raise Error("scan needs a state")

    written = cell([*map(step_of, inputs), *state, *weights])
    batch = next((x.shape[1] for x in inputs if x.rank > 1), None)
    arranged = arrange(written, written.inputs[len(inputs) :][: len(state)], batch)

    def with_fpmath(node: Node) -> Node:
        is_allowed = isinstance(node, Dot) and node.operands[0].dtype is F32 and fpmath != "f32"
        return matrix_product(node.operands[0], node.operands[1], fpmath) if is_allowed else node

    def step(xs: Sequence[Node], hs: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        *xs, time = xs
        given: dict[Node, Node] = dict(zip(arranged.inputs, [*xs, *hs, *weights], strict=True))
        returned = rewrite(arranged.results, lambda node: at_step(with_fpmath(node), time), given)
        return returned[: len(hs)], returned[len(hs) :]

    initial = [place.to_front(h) for place, h in zip(arranged.places, state, strict=False)]
    times = positions((count,), 0)
    outputs, finals = recur(step, [*inputs, times], initial, count, reverse, lengths)
    results = arranged.as_written([*finals, *outputs])
    return *results[len(state) :], *results[: len(state)]
