"""The groups that the fuser has started, in an order in which they can run, and which of them is to store a node."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Set

from dnnc.ir.expr import Index
from dnnc.ir.graph import Dot, Node, Reduce, Scatter, Window
from dnnc.ir.groups import Group, spread, without_ones
from dnnc.passes.ancestry import Ancestry
from dnnc.passes.uses import Use, agree_on_a_matrix, are_once_a_row, can_multiply

_MOST_WRITES = 8


class Agenda:
    def __init__(self, ancestry: Mapping[Node, Ancestry]) -> None:
        self.turns: dict[Group, int] = {}
        """From the last group to run to the first, with rising numbers."""
        self.sinks: dict[Group, None] = {}
        """Those that were started for a result that nothing reads."""
        self._ancestry, self._numbers = ancestry, itertools.count()
        self._sweeps: dict[tuple[Node, bool], Group] = {}

    def run_first(self, group: Group) -> None:
        self.turns.pop(group, None)
        self.turns[group] = next(self._numbers)

    def home(self, node: Node, readers: Set[Group]) -> Use:
        """A group that shares work or inputs with the node, or else a new one."""
        shape, own = node.operands[0].shape if isinstance(node, Scatter) else node.shape, self._ancestry[node]
        blends = () if own.reductions else own.blends
        sweeps = (self._sweeps[x] for x in blends if x in self._sweeps)
        if (latest := max(sweeps, key=self.turns.__getitem__, default=None)) and self._can_sweep(latest, node):
            earlier = self._with_sources(latest)
            if readers.isdisjoint(earlier):
                for group in earlier:
                    self.run_first(group)
                return Use(latest, latest.writes[0].at)
        extents = without_ones(shape)
        for group in () if readers else self.sinks:
            is_alike = extents == tuple(axis.extent for axis in group.axes)
            if is_alike and self._can_join(node, use := Use(group, spread(group.axes, shape))):
                return use
        axes = tuple(Index(f"a{dim}", extent) for dim, extent in enumerate(extents))
        self.run_first(group := Group(axes, axes))
        if not readers:
            self.sinks[group] = None
        self._sweeps |= dict.fromkeys(blends, group)
        return Use(group, spread(axes, shape))

    def _can_join(self, node: Node, use: Use) -> bool:
        """Another result that nothing reads, of the same inputs. Scalars share a launch in any case."""
        group = use.group
        own, theirs = self._ancestry[node], self._ancestry[group.writes[0].node]
        return bool(
            own.reductions == theirs.reductions
            and (not isinstance(node, Reduce) or isinstance(node, Window) or are_once_a_row(node, [use]))
            and not (own.follows_product or theirs.follows_product or group.matrix)
            and (own.inputs & theirs.inputs or not (group.axes or own.reductions))
            and len(group.writes) < _MOST_WRITES
        )

    @staticmethod
    def _can_sweep(group: Group, node: Node) -> bool:
        """Along with another blend of the same scores, as the values' gradient can with the keys'."""
        if group.spaces or group.writes[0].node.shape != node.shape or len(group.writes) >= _MOST_WRITES:
            return False
        use = Use(group, group.writes[0].at)
        return not isinstance(node, Dot) or (can_multiply(node, use) and agree_on_a_matrix(node, [use]))

    def _with_sources(self, group: Group) -> list[Group]:
        """It, and those so far that must run before it, from the last to the first."""
        found, needed = [group], {read.node for read in group.reads}
        for other in reversed(list(itertools.takewhile(lambda x: x is not group, reversed(self.turns)))):
            if any(write.node in needed for write in other.writes):
                found.append(other)
                needed.update(read.node for read in other.reads)
        return found
