"""Partitions a graph into groups.

It walks from the results to the inputs and hands each node the indices at which its readers want it. A node is
computed inside its readers unless it is a result, or that would repeat too much work; then it starts a group.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dnnc.ir.expr import Index, Shape, Size, has_digits, indices, locate, nesting, of, only_atom
from dnnc.ir.graph import (
    Blend,
    Dot,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Pick,
    Reduce,
    Scan,
    Scatter,
    View,
    Window,
    operand_index,
    topological,
    without_views,
)
from dnnc.ir.groups import Element, Group, without_ones
from dnnc.ir.maps import is_widening
from dnnc.ir.printer import print_op, print_shaped
from dnnc.ir.views import replaced
from dnnc.passes.agenda import Agenda
from dnnc.passes.ancestry import CHEAP_OPS, trace_ancestry
from dnnc.passes.order import around_scans, pair_scans
from dnnc.passes.uses import (
    MOST_REPEATS,
    Use,
    agree_on_a_matrix,
    are_once_a_row,
    can_multiply,
    factored,
    is_a_tile_of_scores,
    is_once_a_column,
    is_one_to_one,
    is_walked_twice,
    keep_only,
    matrix_axes,
    visits_once,
    window_repeats,
)
from dnnc.verbose import log

_MOST_WINDOW_REPEATS = 11
_MOST_NESTING = 3


def fuse(graph: Graph) -> tuple[Graph, Sequence[Group]]:
    """The graph with a node of its own for each result, and its groups in the order in which they run."""
    outputs, seen = [], set[Node](graph.inputs)
    for output in graph.outputs:
        node = output.node
        outputs.append(replace(output, node=Map(node.dtype, node.shape, (node,), "cast")) if node in seen else output)
        seen.add(node)
    graph = replace(graph, outputs=tuple(outputs))
    return graph, around_scans(pair_scans(_Fuser(graph).run()))


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.name, self.nodes = graph.name, graph.nodes()
        self.stored = {output.node for output in graph.outputs if not output.node.is_empty}
        self.ancestry = trace_ancestry(graph.inputs, self.nodes, self.stored)
        self.uses: dict[Node, dict[Use, None]] = defaultdict(dict)
        self.wanted: dict[Group, set[Node]] = defaultdict(set)
        self.read_whole: set[Node] = set()
        self.agenda = Agenda(self.ancestry)
        self.picks: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, Pick):
                self.picks[node.operands[0]].append(node)

    def run(self) -> list[Group]:
        for node in reversed(self.nodes):
            if not isinstance(node, Pick):
                self._place(node, self.picks.get(node, [node]))
        return list(reversed(self.agenda.turns))

    def _place(self, node: Node, results: list[Node]) -> None:
        if self.ancestry[node].scores:
            self._compute_in_blends(node)
        if not self._uses(results) and self.stored.isdisjoint(results):
            return
        if isinstance(node, Input | Scan):
            self._load(results)
            if isinstance(node, Scan):
                self._start_recurrence(node, results)
            return
        if (isinstance(node, Dot) or _is_over_rows(node)) and self.read_whole.isdisjoint(results):
            self._factor_axes(node, results)
        if isinstance(node, Reduce) and _is_over_rows(node) and (host := self._host(node, results)):
            written = [
                r for r in results if r in self.stored or any(use.group is not host[0].group for use in self.uses[r])
            ]
            self._load(results, host[0].group)
            self._write(node, written, host)
        elif not (refusal := self._refusal(node, results)):
            self._write(node, [result for result in results if result in self.stored], self._uses(results))
        else:
            if uses := self._uses(results):
                log("unfused", f"{_title(node, results)} in @{self.name}: {refusal}")
            self._load(results)
            home = self.agenda.home(node, {use.group for use in uses})
            self._write(node, [r for r in results if r in self.stored or self.uses[r]], [home])

    def _uses(self, results: list[Node]) -> list[Use]:
        return list({use: None for result in results for use in self.uses[result]})

    def _refusal(self, node: Node, results: list[Node]) -> str | None:
        """Why the node is not computed inside its readers, or None if it is."""
        ancestry, uses = self.ancestry[node], self._uses(results)
        in_one_group = len({use.group for use in uses}) == 1
        if isinstance(node, Scatter):
            return "it is whole only when its kernel has ended"
        if not self.read_whole.isdisjoint(results):
            return "a recurrence or a product reads it whole"
        if _is_over_rows(node):
            return "a reduction joins only a kernel that has no product and wants it once a row"
        is_stored = not self.stored.isdisjoint(results)
        if is_stored and not (len(uses) == 1 and visits_once(node, uses[0], bool(ancestry.reductions))):
            return "it is a result or a product's costly factor, and its readers do not visit each element once"
        is_epilogue = in_one_group and self._may_multiply(uses[0].group) and all(can_multiply(node, x) for x in uses)
        if isinstance(node, Dot):
            if not is_epilogue:
                return "a product joins only one kernel, which reduces and draws nothing, and wants no element twice"
            fits = agree_on_a_matrix(node, uses)
            return None if fits else "its reader would have too many products, or ones of different rows and columns"
        if is_widening(node) and node.operands[0].name and isinstance(node.operands[0], Map) and not is_stored:
            return None  # the narrow value is the one to store
        if not isinstance(node, Map | Gather | Window):
            # Each reshape of a permuted index doubles its size.
            is_tangled = any(nesting(i) > _MOST_NESTING for use in uses for i in use.at)
            return "its index arithmetic would nest too deeply" if isinstance(node, View) and is_tangled else None
        if ancestry.follows_product and node.name and not is_epilogue:
            return "it ends a product's epilogue, which its readers cannot join"
        if isinstance(node, Map) and node.op == "div" and any(map(is_once_a_column, uses)):
            return "every row of a tile of scores would divide again"
        if ancestry.has_window and any(window_repeats(use) > _MOST_WINDOW_REPEATS for use in uses):
            return f"its window would be computed more than {_MOST_WINDOW_REPEATS} times inside another"
        if isinstance(node, Window) and any(map(is_walked_twice, uses)):
            return "its reader would compute it twice, and with no patches"
        is_cheap = ancestry.ops <= CHEAP_OPS and not (ancestry.has_window or ancestry.follows_product)
        fits = is_cheap or (in_one_group and len(uses) <= MOST_REPEATS)
        return None if fits else f"it is too costly to compute in {len(uses)} places"

    def _may_multiply(self, group: Group) -> bool:
        return not (group.scatters or self.ancestry[group.writes[0].node].is_laborious)

    def _compute_in_blends(self, node: Node) -> None:
        for use in list(self.uses[node]):
            if use.group.sweep in indices(*use.at) and (not isinstance(node, Dot) or is_a_tile_of_scores(use)):
                del self.uses[node][use]
                self._compute(node, use)

    def _factor_axes(self, node: Node, results: list[Node]) -> None:
        """A reader may divide an axis, as channels into groups. With two axes in its place, the node may fit."""

        def fits(uses: list[Use]) -> bool:
            if isinstance(node, Reduce):
                return are_once_a_row(node, uses) and is_one_to_one(node, uses[0].at)
            return isinstance(node, Dot) and all(can_multiply(node, x) for x in uses) and agree_on_a_matrix(node, uses)

        for group, uses in _by_group(self._uses(results)).items():
            if has_digits(*uses[0].at) and not (group.spaces or group.matrix or group.scatters or fits(uses)):
                bindings, trial = factored(uses, may_overshoot=isinstance(node, Dot))
                if bindings and fits(trial):
                    group.axes, group.kept, group.copies = (
                        trial[0].group.axes,
                        trial[0].group.kept,
                        trial[0].group.copies,
                    )
                    self._move(group, group, bindings)

    def _host(self, node: Reduce, results: list[Node]) -> list[Use]:
        """The uses of the group that is to compute a reduction. That stores it for any others."""
        readers = _by_group(self._uses(results))
        fitting = [group for group, uses in readers.items() if are_once_a_row(node, uses)]
        if not fitting or not self.read_whole.isdisjoint(results):
            return []
        # One that writes whole rows can keep them in registers.
        wide = [group for group in fitting if len(group.axes) > len(indices(*readers[group][0].at))]
        if not wide and len(readers) > 1:
            return []
        host = max(wide or fitting, key=self.agenda.turns.__getitem__)
        uses = readers.pop(host)
        if readers or not self.stored.isdisjoint(results):
            if uses[1:] or not is_one_to_one(node, uses[0].at):
                return []
            riders = [group for group in readers if not host.matrix and self._can_ride(node, readers[group])]
            is_late = any(self.agenda.turns[group] > self.agenda.turns[host] for group in readers.keys() - riders)
            if (is_late and not _reads_only_inputs(host)) or not visits_once(node, uses[0], may_set_rows=True):
                return []
            for group in riders:
                pairs = zip(map(only_atom, readers[group][0].at), uses[0].at, strict=True)
                self._move(group, host, {axis: i for axis, i in pairs if isinstance(axis, Index)})
            if is_late:
                self.agenda.run_first(host)
        return uses

    def _can_ride(self, node: Node, uses: list[Use]) -> bool:
        """Whether their group has only results with an element for each row, as a norm's mean is."""
        group, at = uses[0]
        is_plain = not (group.spaces or group.matrix or group.windows or group.lookups or uses[1:])
        has_rows = is_one_to_one(node, at) and set(map(only_atom, at)) - {None} == set(group.axes)
        return is_plain and has_rows and group in self.agenda.sinks and _reads_only_inputs(group)

    def _move(self, group: Group, into: Group, bindings: Mapping[Index, Size]) -> None:
        """Restates all that a group without reductions or products has and wants, over other axes."""
        reads, writes = ([Element(x, locate(at, bindings)) for x, at in part] for part in (group.reads, group.writes))
        group.reads, group.writes = [], []
        into.reads, into.writes = into.reads + reads, into.writes + writes
        into.lookups |= {found: locate(index, bindings) for found, index in group.lookups.items()}
        for node in self.wanted[group]:
            moved = (Use(into, locate(use.at, bindings)) if use.group is group else use for use in self.uses[node])
            self.uses[node] = dict.fromkeys(moved)
        if into is not group:
            self.wanted[into] |= self.wanted.pop(group)
            del self.agenda.turns[group], self.agenda.sinks[group]

    def _want(self, node: Node, group: Group, at: Shape) -> None:
        self.uses[node][Use(group, at)] = None
        self.wanted[group].add(node)

    def _load(self, results: list[Node], but_in: Group | None = None) -> None:
        for result in results:
            for group, index in self.uses[result]:
                group.reads += [Element(result, index)] * (group is not but_in)

    def _write(self, node: Node, results: list[Node], uses: list[Use]) -> None:
        for use in uses:
            use.group.writes += [Element(result, use.at) for result in results]
            self._compute(node, use)

    def _start_recurrence(self, node: Scan, results: list[Node]) -> None:
        self.agenda.run_first(group := Group((), (), writes=[Element(result, ()) for result in results]))
        for source in node.operands:
            while isinstance(source, View) or is_widening(source):
                (source,) = source.operands
            if self.ancestry[source].inputs or any(isinstance(x, Dot | Pick) for x in topological([source])):
                self.read_whole.add(source)
                self._want(source, group, ())

    def _compute(self, node: Node, use: Use) -> None:
        if isinstance(node, Dot):
            return self._multiply(node, use)
        group, reduced = use.group, self._reduced_index(node, use) if isinstance(node, Reduce) else ()
        places = [operand_index(node, operand, use.at, reduced) for operand in node.operands]
        if isinstance(node, Gather):
            found = Index(f"g{len(group.lookups)}", node.operands[0].shape[node.axis])
            group.lookups[found], places[0] = places[1], replaced(places[0], node.axis, of(found))
        for operand, at in zip(node.operands, places, strict=True):
            self._want(operand, group, at)
        return None

    def _reduced_index(self, node: Reduce, use: Use) -> Shape:
        group = use.group
        if isinstance(node, Window):
            offsets = [Index(f"w{len(group.windows) + at}", extent) for at, extent in enumerate(node.extents)]
            group.windows += offsets
            return tuple(map(of, offsets))
        if not group.sweep:
            keep_only(use)
            shape = without_ones(node.extents)
            names = (f"r{len(group.spaces)}_{dim}" for dim in range(len(shape)))
            group.spaces.setdefault(shape, tuple(map(Index, names, shape)))
        group.reductions.insert(0, Element(node, use.at))
        return group.reduced_index(node)

    def _multiply(self, node: Dot, use: Use) -> None:
        group, depth, product = use.group, node.operands[0].shape[-1], Element(node, use.at)
        if group.sweep in indices(*use.at):
            group.scores[product] = Index(f"d{len(group.scores)}", depth)
        else:
            group.matrix = matrix_axes(use)
            group.depths.setdefault(depth, Index(f"k{len(group.depths)}", depth))
            group.products.insert(0, product)
        for side, (operand, index) in enumerate(group.factors(product)):
            self._want(operand, group, index)
            ancestry = self.ancestry[source := without_views(operand)]
            if isinstance(node, Blend) and side == 0:
                continue
            # A factor is computed again for every tile of the result, which only elementwise work is worth.
            is_costly = ancestry.has_product or ancestry.has_window or ancestry.has_lookup or ancestry.reductions
            if isinstance(source, Map | Gather | Pick) and (is_costly or node.is_gradient):
                self.stored.add(source)
            if ancestry.has_product:
                self.read_whole.add(source)


def _is_over_rows(node: Node) -> bool:
    return isinstance(node, Reduce) and not isinstance(node, Window)


def _by_group(uses: list[Use]) -> dict[Group, list[Use]]:
    found: dict[Group, list[Use]] = defaultdict(list)
    for use in uses:
        found[use.group].append(use)
    return found


def _reads_only_inputs(group: Group) -> bool:
    """So far. It can then run before any group that there is."""
    return all(isinstance(read.node, Input) for read in group.reads)


def _title(node: Node, results: list[Node]) -> str:
    name = next((f"%{x.name} = " for x in (node, *results) if x.name), "")
    return f"{name}{print_op(node)} : {print_shaped(node)}"
