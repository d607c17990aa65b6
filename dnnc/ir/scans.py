"""Builds scans, with only what depends on the state left inside the loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import TypeAlias

from dnnc.errors import Error
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Size
from dnnc.ir.graph import (
    Const,
    Custom,
    Dot,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Output,
    Pick,
    Reduce,
    Scan,
    dependents,
    rewrite,
    topological,
    without_views,
)  # fmt: skip
from dnnc.ir.maps import cast, where
from dnnc.ir.stacking import Stacker
from dnnc.ir.views import own_index, reshape

Step: TypeAlias = Callable[[Sequence[Node], Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]
"""From one step of each sequence and the states, to the next states and the outputs. It may use outer nodes."""


def recur(
    step: Step, sequences: Sequence[Node], states: Sequence[Node], steps: Size, reverse: bool, lengths: Node | None
) -> tuple[list[Node], list[Node]]:
    """Each output at every step, and each final state. Past its length a row keeps its state and puts out zeros."""
    if lengths is not None:
        batch = states[0].shape[:1]
        if lengths.shape != batch or lengths.dtype.is_float or not batch:
            raise Error(f"lengths must be integers of shape {list(batch)}, not {lengths.dtype}{list(lengths.shape)}")
        is_live = Iota(S32, (steps, 1), (), own_index((steps, 1))[0]) < lengths
        # What lies past the end may be NaN, which a zero gradient would not cancel.
        sequences = [is_live, *(_select(is_live, x, 0) if x.shape[1:2] == batch else x for x in sequences)]
    xs, hs = [step_of(x) for x in sequences], [Input(h.dtype, h.shape, (), name=h.name or "state") for h in states]
    following, outputs = step(xs[lengths is not None :], hs)
    if [(h.dtype, h.shape) for h in following] != [(h.dtype, h.shape) for h in hs]:
        raise Error(f"the cell must first return the next state: {', '.join(f'{h.dtype}{list(h.shape)}' for h in hs)}")
    if lengths is not None:
        following = [_select(xs[0], new, old) for new, old in zip(following, hs, strict=True)]
        outputs = [_select(xs[0], y, 0) for y in outputs]
    inputs, carried = dict(zip(xs, sequences, strict=True)), dict(zip(hs, states, strict=True))
    return assemble(inputs, carried, following, outputs, steps, reverse, keeps_residuals=True)


def step_of(sequence: Node) -> Input:
    return Input(sequence.dtype, sequence.shape[1:], (), name=sequence.name or "x")


def assemble(
    sequences: Mapping[Input, Node],
    states: Mapping[Input, Node],
    following: Sequence[Node],
    outputs: Sequence[Node],
    steps: Size,
    reverse: bool,
    keeps_residuals: bool,
) -> tuple[list[Node], list[Node]]:
    """Products and reductions of the sequences alone are hoisted out, and so is all that no step changes."""
    roots = [*following, *outputs]
    if steps == 0 or all(root.is_empty for root in roots):
        return [Const(y.dtype, (steps, *y.shape), (), 0) for y in outputs], list(states.values())
    nodes = topological(roots)
    varying = dependents(nodes, [*sequences, *states])
    # A stated gradient knows its own axes, so it cannot be given another.
    looped = dependents(nodes, [*states, *(node for node in varying if isinstance(node, Custom))])
    heavy = dependents(nodes, (node for node in varying - looped if isinstance(node, Dot | Reduce))) - looped

    stacker = Stacker(sequences.items(), steps)
    hoisted = {node: stacker.stack(node) for node in _frontier(roots, heavy)}
    given: dict[Node, Node] = {node: step_of(stacked) for node, stacked in hoisted.items()}
    weights = _frontier(roots, set(nodes) - varying, hoisted.keys())
    weights = [weight for weight in weights if not isinstance(weight, Const | Iota)]
    given |= {weight: Input(weight.dtype, weight.shape, (), name=weight.name or "weight") for weight in weights}
    roots = rewrite(roots, lambda node: node, given)

    body_nodes = topological(roots)
    used = set(body_nodes)
    stepped = {x: sequence for x, sequence in sequences.items() if x in used}
    inputs = [*stepped, *(given[node] for node in hoisted), *states, *(given[weight] for weight in weights)]
    residuals = [*states, *_costly(body_nodes)] if keeps_residuals else []
    body = Graph(
        "cell",
        tuple(x for x in inputs if isinstance(x, Input)),
        tuple(Output(node.name, node) for node in [*roots, *residuals]),
    )
    operands = (*stepped.values(), *hoisted.values(), *states.values(), *weights)
    scan = Scan(S32, (), operands, body, len(stepped) + len(hoisted), len(states), len(residuals), steps, reverse)
    results = results_of(scan)
    return results[: len(outputs)], results[-len(states) :]


def results_of(scan: Scan) -> list[Node]:
    returned = [output.node for output in scan.body.outputs]
    types = [(y.dtype, (scan.steps, *y.shape)) for y in returned[scan.states :]]
    types += [(h.dtype, h.shape) for h in returned[: scan.states]]
    return [Pick(dtype, shape, (scan,), which) for which, (dtype, shape) in enumerate(types)]


def _frontier(roots: Sequence[Node], region: Set[Node], leaves: Set[Node] = frozenset()) -> list[Node]:
    """Where the roots first reach the region. Views cost nothing in the loop, so they are looked through."""
    ends = {node for node in region if node is without_views(node)}
    return [node for node in topological(roots, ends | leaves) if node in ends]


def _costly(nodes: Iterable[Node]) -> list[Node]:
    """What a backward step should not compute again: reductions, and products with whatever is added to them."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            readers[operand].append(node)
    costly = []
    for node in (node for node in nodes if isinstance(node, Dot | Pick)):
        last: Node = node
        while isinstance(node, Dot) and len(readers[last]) == 1 and _is_offset(readers[last][0], last):
            last = readers[last][0]
        costly.append(last)
    return list(dict.fromkeys(costly))


def _is_offset(reader: Node, node: Node) -> bool:
    return isinstance(reader, Map) and reader.op == "add" and reader.shape == node.shape


def _select(is_live: Node, x: Node, otherwise: Node | int) -> Node:
    return cast(where(reshape(is_live, is_live.shape + (1,) * (x.rank - is_live.rank)), x, otherwise), x.dtype)
