"""Carries cotangents backwards through nodes, and through time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from dnnc.ir.dtypes import F32
from dnnc.ir.expr import content
from dnnc.ir.graph import (
    Const,
    Custom,
    Dot,
    Graph,
    Input,
    Map,
    Node,
    Output,
    Pick,
    Reduce,
    Scan,
    dependents,
    rewrite,
    topological,
    width_of,
)
from dnnc.ir.maps import cast
from dnnc.ir.scans import assemble, product_dtype, results_of
from dnnc.ir.stacking import Stacker, step_of
from dnnc.passes.gradients import pull_back
from dnnc.passes.simplify import simplify


def active_nodes(nodes: Iterable[Node], wanted: Iterable[Node]) -> set[Node]:
    """Those that a gradient can flow through on its way to the wanted ones."""
    active = set(wanted)
    for node in nodes:
        carries = isinstance(node, Scan) or (node.dtype.is_float and not (isinstance(node, Custom) and not node.rule))
        if carries and (node.is_empty or not active.isdisjoint(node.operands)):
            active.add(node)
    return active


def backpropagate(
    nodes: Sequence[Node], active: Set[Node], seeds: Iterable[tuple[Node, Node]], results: Mapping[Node, list[Node]]
) -> dict[Node, Node]:
    """The cotangent of each node that the seeds reach. `results` has the picks to read each scan's residuals by."""
    cotangents: dict[Node, Node] = {}
    of_scans: dict[Node, dict[int, Node]] = defaultdict(dict)

    def add(node: Node, part: Node | None) -> None:
        if part is not None and node in active and not node.is_empty:
            cotangents[node] = cotangents[node] + part if node in cotangents else part

    for node, seed in seeds:
        add(node, seed)
    for node in reversed(nodes):
        if isinstance(node, Scan) and node in of_scans:
            needed = [operand in active for operand in node.operands]
            for operand, part in zip(
                node.operands, _through_time(node, of_scans[node], results[node], needed), strict=True
            ):
                add(operand, part)
        elif node not in cotangents:
            continue
        elif isinstance(node, Pick) and isinstance(node.operands[0], Scan):
            known = of_scans[node.operands[0]]
            known[node.which] = known[node.which] + cotangents[node] if node.which in known else cotangents[node]
        else:
            # A pick stands for its reduction, so its gradient goes straight to what was reduced.
            for position, operand in enumerate(node.operands[0].operands if isinstance(node, Pick) else node.operands):
                if operand in active and not operand.is_empty:
                    add(operand, pull_back(node, cotangents[node], position))
    return cotangents


def _through_time(
    scan: Scan, seeds: Mapping[int, Node], results: Sequence[Node], needed: Sequence[bool]
) -> list[Node | None]:
    """A scan in the other direction carries the states' cotangents, and does nothing else.

    The gradients of the sequences and of the weights are computed after it, for all the steps at once.
    """
    inputs, returned = scan.body.inputs, [output.node for output in scan.body.outputs]
    first_weight, stacked = scan.sequences + scan.states, returned[scan.states :]
    states = [(at, h) for at, h in enumerate(inputs[scan.sequences : first_weight]) if h.dtype.is_float]
    carried = {h: Input(h.dtype.arithmetic, h.shape, (), name=f"d_{h.name}") for _, h in states}
    sequences: dict[Input, Node] = dict(zip(inputs[: scan.sequences], scan.operands, strict=False))

    def stepped(sequence: Node) -> Input:
        sequences[x := step_of(sequence)] = sequence
        return x

    step_seeds = [(returned[at], carried[h]) for at, h in states]
    step_seeds += [(y, stepped(seeds[which])) for which, y in enumerate(stacked) if which in seeds]
    wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed or x in carried]
    nodes = scan.body.nodes()
    found = backpropagate(nodes, active_nodes(nodes, wanted), step_seeds, {})
    # A sequence's gradient has its dtype, so a 16-bit one goes into the products after the scan as it is stored.
    dtypes = [x.dtype if x in sequences and x.dtype.bits == 16 else x.dtype.arithmetic for x in wanted]
    parts = [cast(found.get(x, Const(x.dtype, x.shape, (), 0)), dtype) for x, dtype in zip(wanted, dtypes, strict=True)]

    given: dict[Node, Node] = dict(zip(inputs[first_weight:], scan.operands[first_weight:], strict=True))
    # Equal residuals are read from one copy.
    residuals = range(len(stacked))[len(stacked) - scan.residuals :]
    equals = dict(zip(residuals, _simplified([stacked[which] for which in residuals]), strict=True))
    copies = {node: stepped(results[which]) for node, which in {node: which for which, node in equals.items()}.items()}
    saved = {stacked[which]: copies[node] for which, node in equals.items()}
    # A rounded copy stands for what it was made from, but not a product's factor: the cell may use that unrounded too.
    factors = {node.operands[0] for node in nodes if isinstance(node, Dot)}
    given |= _widened({node: x for node, x in saved.items() if node not in factors}) | saved
    per_step = dict(zip(wanted, _simplified(rewrite(parts, lambda node: node, given)), strict=True))

    following, others = [per_step[h] for h in carried], [per_step[x] for x in wanted if x not in carried]
    kept = _kept(following, others, carried.values(), [per_step[x] for x in sequences if x in per_step])
    initial = {carried[h]: seeds.get(len(stacked) + at, Const(h.dtype, h.shape, (), 0)) for at, h in states}
    initial = {d: cast(seed, d.dtype) for d, seed in initial.items()}
    history, finals = (
        assemble(sequences, initial, following, kept, scan.steps, not scan.reverse) if states else ([], [])
    )

    stored = dict(zip(kept, history, strict=True))
    stacker = Stacker([*sequences.items(), *(_widened(stored) | stored).items()], scan.steps)
    gradients: dict[Node, Node] = dict(zip(carried, finals, strict=True))
    gradients |= {x: stacker.stack(per_step[x]) for x in inputs[: scan.sequences] if x in found}
    gradients |= {w: stacker.total(per_step[w]) for w in inputs[first_weight:] if w in per_step}
    return [gradients.get(x) for x in inputs]


def _kept(
    following: Sequence[Node], others: Sequence[Node], carried: Iterable[Node], whole: Sequence[Node]
) -> list[Node]:
    """What the backward loop must put out, for the other gradients to be computed after it.

    That is where they branch off; or, if it takes no more memory, the `whole` ones, which need no further pass.
    """
    nodes, carried = topological([*following, *others]), list(carried)
    looped = dependents(topological(following), carried)
    rounded = {x.operands[0]: x for x in nodes if _is_rounded(x)} if product_dtype(nodes) else {}
    after = dependents(nodes, (x for x in nodes if isinstance(x, Dot | Reduce) and x not in looped))
    extended = looped | dependents(topological(x for x in whole if x not in after), carried)

    def frontier(region: Set[Node]) -> list[Node]:
        ends = {node for node in region if not isinstance(node, Reduce)}
        return list(dict.fromkeys(rounded.get(node, node) for node in topological(others, ends) if node in ends))

    options = [frontier(extended)] * any(isinstance(node, Dot) for node in looped) + [frontier(looped)]
    return min(options, key=lambda kept: sum(content(width_of(x)) * x.dtype.itemsize for x in kept))


def _is_rounded(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "cast" and node.dtype.bits == 16 and node.operands[0].dtype is F32


def _widened(stored: Mapping[Node, Node]) -> dict[Node, Node]:
    """What was rounded to 16 bits to be stored, in terms of the stored value."""
    return {node.operands[0]: cast(value, F32) for node, value in stored.items() if _is_rounded(node)}


def _simplified(roots: Sequence[Node]) -> list[Node]:
    """So that equal values are stored once."""
    return [output.node for output in simplify(Graph("", (), tuple(Output("", root) for root in roots))).outputs]


def scan_results(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    return {node: results_of(node) for node in nodes if isinstance(node, Scan)}
