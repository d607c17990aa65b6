"""Builds scans, with only what depends on the state left inside the loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import TypeAlias

from dnnc.errors import Error
from dnnc.ir.dtypes import BF16, F16, F32, S32, DType
from dnnc.ir.expr import Size
from dnnc.ir.graph import (
    Const,
    Custom,
    Dot,
    Gather,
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
from dnnc.ir.maps import cast, is_widening, where
from dnnc.ir.stacking import Stacker, step_of
from dnnc.ir.views import positions, reshape, strided

Step: TypeAlias = Callable[[Sequence[Node], Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]
"""From one step of each sequence and the states, to the next states and the outputs. It may use outer nodes."""


def recur(
    step: Step,
    sequences: Sequence[Node],
    states: Sequence[Node],
    steps: Size,
    reverse: bool,
    lengths: Node | None,
    saved_as: DType | None = None,
) -> tuple[list[Node], list[Node]]:
    """Each output at every step, and each final state. Past its length a row keeps its state and puts out zeros.

    `saved_as` is a narrower type that is enough for the backward pass's copies of the states.
    """
    if lengths is not None:
        batch = states[0].shape[:1]
        if lengths.shape != batch or lengths.dtype.is_float or not batch:
            raise Error(f"lengths must be integers of shape {list(batch)}, not {lengths.dtype}{list(lengths.shape)}")
        is_live = positions((steps, 1), 0) < lengths
        sequences = [is_live, *(_repadded(x, is_live) if x.shape[1:2] == batch else x for x in sequences)]
    xs, hs = [step_of(x) for x in sequences], [Input(h.dtype, h.shape, (), name=h.name or "state") for h in states]
    following, outputs = step(xs[lengths is not None :], hs)
    if lengths is not None:
        following = [_select(xs[0], new, old) for new, old in zip(following, hs, strict=True)]
        outputs = [_select(xs[0], y, 0) for y in outputs]
    inputs, carried = dict(zip(xs, sequences, strict=True)), dict(zip(hs, states, strict=True))
    kept = _without_late_products(following, outputs, xs, hs)
    saved = [cast(h, saved_as or h.dtype) for h in hs]
    history, finals = assemble(inputs, carried, following, kept, steps, reverse, saved)
    stacker = Stacker([*inputs.items(), *zip(kept, history, strict=True)], steps)
    return list(map(stacker.stack, outputs)), finals


def assemble(
    sequences: Mapping[Input, Node],
    states: Mapping[Input, Node],
    following: Sequence[Node],
    outputs: Sequence[Node],
    steps: Size,
    reverse: bool,
    saved_states: Sequence[Node] = (),
) -> tuple[list[Node], list[Node]]:
    """Products and reductions of the sequences alone are hoisted out, and so is all that no step changes.

    Only a scan with `saved_states` has residuals, and so a gradient.
    """
    roots = [*following, *outputs]
    if steps == 0 or all(root.is_empty for root in roots):
        return [Const(y.dtype, (steps, *y.shape), (), 0) for y in outputs], list(states.values())
    if steps == 1:
        once = [*((x, reshape(sequence, x.shape)) for x, sequence in sequences.items()), *states.items()]
        roots = rewrite(roots, lambda node: node, dict(once))
        return [reshape(y, (1, *y.shape)) for y in roots[len(states) :]], roots[: len(states)]
    nodes = topological(roots)
    varying = dependents(nodes, [*sequences, *states])
    # A norm or a softmax of the sequences costs the loop little, so it leaves only with what has no place there.
    batch, free = roots[0].shape[:1], varying - dependents(nodes, states)
    misfits = (x for x in free if isinstance(x, Dot | Gather) or (isinstance(x, Custom) and x.shape[:1] != batch))
    early = set(topological(misfits))
    looped = dependents(nodes, [*states, *(node for node in varying - early if isinstance(node, Custom))])
    heavy = _with_epilogues(roots, lambda node: node in varying and node not in looped)

    stacker = Stacker(sequences.items(), steps)
    hoisted = {node: stacker.stack(node) for node in _frontier(roots, set(heavy))}
    given: dict[Node, Node] = {node: step_of(stacked) for node, stacked in hoisted.items()}
    weights = _frontier(roots, set(nodes) - varying, hoisted.keys())
    weights = [weight for weight in weights if not isinstance(weight, Const | Iota)]
    given |= {weight: Input(weight.dtype, weight.shape, (), name=weight.name or "weight") for weight in weights}
    roots = rewrite(roots, lambda node: node, given)

    used = set(topological(roots))
    stepped = {x: sequence for x, sequence in sequences.items() if x in used}
    inputs = [*stepped, *(given[node] for node in hoisted), *states, *(given[weight] for weight in weights)]
    residuals = list(dict.fromkeys([*saved_states, *_costly(roots)])) if saved_states else []
    body = Graph(
        "cell",
        tuple(x for x in inputs if isinstance(x, Input)),
        tuple(Output(node.name, node) for node in [*roots, *residuals]),
    )
    operands = (*stepped.values(), *hoisted.values(), *states.values(), *weights)
    scan = Scan(S32, (), operands, body, len(stepped) + len(hoisted), len(states), len(residuals), steps, reverse)
    results = results_of(scan)
    return results[: len(outputs)], results[-len(states) :]


def product_dtype(nodes: Iterable[Node]) -> DType | None:
    """The 16-bit type of all of a cell's products, if so. Saved values and transcendentals may have that precision."""
    dtypes = {node.operands[0].dtype for node in nodes if isinstance(node, Dot)}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= {F16, BF16} else None


def results_of(scan: Scan) -> list[Node]:
    returned = [output.node for output in scan.body.outputs]
    types = [(y.dtype, (scan.steps, *y.shape)) for y in returned[scan.states :]]
    types += [(h.dtype, h.shape) for h in returned[: scan.states]]
    return [Pick(dtype, shape, (scan,), which) for which, (dtype, shape) in enumerate(types)]


def _without_late_products(
    following: Sequence[Node], outputs: Sequence[Node], xs: Sequence[Node], hs: Sequence[Node]
) -> Sequence[Node]:
    """What the loop must put out. A product that no next state needs is done after it, for all the steps at once."""
    needed = dependents(topological(following), hs)
    needed = {x for x in needed if x.shape[:1] == hs[0].shape[:1] and not (isinstance(x, Reduce) or is_widening(x))}
    nodes = topological(outputs, needed)
    late = dependents(nodes, [*xs, *needed]) - needed
    if any(isinstance(node, Custom | Scan) for node in late) or not any(isinstance(node, Dot) for node in late):
        return outputs
    return [node for node in nodes if node in needed]


def _frontier(roots: Sequence[Node], region: Set[Node], leaves: Set[Node] = frozenset()) -> list[Node]:
    """Where the roots first reach the region. Views cost nothing in the loop, so they are looked through."""
    ends = {node for node in region if node is without_views(node)}
    return [node for node in topological(roots, ends | leaves) if node in ends]


def _costly(roots: Sequence[Node]) -> list[Node]:
    """What the backward pass should not compute again: reductions, and products' left factors and results."""
    nodes = topological(roots)
    factors = [node.operands[0] for node in nodes if isinstance(node, Dot)]
    results = _with_epilogues(
        roots, lambda node: isinstance(node, Dot) or (isinstance(node, Map) and node.op in ("add", "cast"))
    )
    saved = product_dtype(nodes)
    results = [cast(result, saved) if saved and result.dtype is F32 else result for result in results]
    return [*factors, *results, *(node for node in nodes if isinstance(node, Pick))]


def _with_epilogues(roots: Sequence[Node], is_allowed: Callable[[Node], bool]) -> list[Node]:
    """Each product and reduction, taken on through the elementwise ops that alone read it, short of a last widening."""
    nodes, readers = topological(roots), defaultdict(list)
    for node in nodes:
        for operand in dict.fromkeys(node.operands):
            readers[operand].append(node)
    ends = []
    for start in (node for node in nodes if isinstance(node, Dot | Pick | Gather) and is_allowed(node)):
        end: Node = start
        last = end
        while len(readers[last]) == 1 and last not in roots:
            (last,) = readers[last]
            if not (isinstance(last, Map) and last.shape == end.shape and is_allowed(last)):
                break
            end = end if is_widening(last) else last
        ends.append(end)
    return list(dict.fromkeys(ends))


def _repadded(x: Node, is_live: Node) -> Node:
    """Past its end a row repeats its first step. Padding may make the cell NaN, which no zero gradient cancels."""
    first = _select(strided(is_live, 0, 0, 1), strided(x, 0, 0, 1), 1)
    return _select(is_live, x, Custom(x.dtype, first.shape, (first,), None))


def _select(is_live: Node, x: Node, otherwise: Node | int) -> Node:
    return cast(where(reshape(is_live, is_live.shape + (1,) * (x.rank - is_live.rank)), x, otherwise), x.dtype)
