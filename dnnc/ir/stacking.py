"""Turns what a cell computes for one step into the same for all steps at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dnnc.errors import Error
from dnnc.ir.expr import Size
from dnnc.ir.graph import (
    Custom,
    Dot,
    Gather,
    Input,
    Map,
    Node,
    Pick,
    Reduce,
    Rule,
    View,
    at,
    stated_gradients,
    topological,
)
from dnnc.ir.products import dot
from dnnc.ir.reductions import reduce
from dnnc.ir.views import expand, own_index, permute, reshape


def step_of(sequence: Node) -> Input:
    return Input(sequence.dtype, sequence.shape[1:], (), name=sequence.name or "x")


class Stacker:
    """`stacked` gives some nodes' values at every step, along a new first dim."""

    def __init__(self, stacked: Iterable[tuple[Node, Node]], steps: Size) -> None:
        self._stacked, self._steps = dict(stacked), steps

    def stack(self, root: Node) -> Node:
        for node in topological([root], self._stacked):
            if node not in self._stacked and any(operand in self._stacked for operand in node.operands):
                self._stacked[node] = self._stack(node)
        return self._stacked.get(root) or expand(root, (self._steps, *root.shape))

    def total(self, node: Node) -> Node:
        """The sum over the steps. A sum of products is one product, over a depth of steps times batch."""
        match None if node in self._stacked else node:
            case Map(op="add", operands=(a, b)) if a.shape == b.shape:
                return self.total(a) + self.total(b)
            case View(operands=(source,), fill=0):
                return replace(node, operands=(self.total(source),))
            case Dot(operands=(a, b), rank=2):
                depth = self._steps * a.shape[1]
                left = reshape(permute(self.stack(a), (1, 0, 2)), (a.shape[0], depth))
                return replace(node, operands=(left, reshape(self.stack(b), (depth, b.shape[1]))))
            case Pick(operands=(Reduce(monoid="add", operands=(source,), axes=axes),)):
                return reshape(reduce("add", self.stack(source), [0, *(axis + 1 for axis in axes)]), node.shape)
        return reshape(reduce("add", self.stack(node), [0]), node.shape)

    def _stack(self, node: Node) -> Node:
        shape, steps = (self._steps, *node.shape), self._steps
        operands = tuple(self._stacked.get(operand, operand) for operand in node.operands)
        match node:
            case Dot(operands=(a, b), rank=2) if b not in self._stacked:
                rows = reshape(operands[0], (steps * a.shape[0], a.shape[1]))
                return reshape(dot(rows, b, node.precision, node.is_gradient), shape)
            case Map() | Dot():
                return replace(node, shape=shape, operands=self._aligned(node.operands, node.rank))
            case Gather():
                both = (x if x.rank > node.rank else reshape(x, (1, *x.shape)) for x in operands)
                return replace(node, shape=shape, operands=tuple(both), axis=node.axis + 1)
            case View():
                step, *index = own_index(shape)
                moved, guards = (at(part, node, tuple(index)) for part in (node.index, node.guards))
                return replace(node, shape=shape, operands=operands, index=(step, *moved), guards=guards)
            case Reduce():
                return replace(node, shape=shape, operands=operands, axes=tuple(axis + 1 for axis in node.axes))
            case Pick(operands=(Reduce(),)):
                return replace(node, shape=shape, operands=operands)
            case Custom(operands=(value, *_), rule=rule):
                operands = self.stack(value), *operands[1:]
                return replace(node, shape=shape, operands=operands, rule=rule and self._stacked_rule(node, rule))
        raise Error("a cell may not hold another scan")

    def _stacked_rule(self, node: Node, rule: Rule) -> Rule:
        """A stated gradient knows its own axes, so it is stated for one step and then stacked."""
        varies, steps = [True, True, *(x in self._stacked for x in node.operands[1:])], self._steps

        def stacked_rule(*given: Node) -> tuple[Node, ...]:
            own = [step_of(x) if is_stacked else x for x, is_stacked in zip(given, varies, strict=True)]
            stacker = Stacker((pair for pair in zip(own, given, strict=True) if pair[0] is not pair[1]), steps)
            gradients = zip(stated_gradients(rule, *own), varies[2:], strict=False)
            return tuple(stacker.stack(x) if is_stacked else stacker.total(x) for x, is_stacked in gradients)

        return stacked_rule

    def _aligned(self, operands: Sequence[Node], rank: int) -> tuple[Node, ...]:
        """So that the steps line up when they broadcast."""
        return tuple(
            reshape(self._stacked[x], (self._steps, *[1] * (rank - x.rank), *x.shape)) if x in self._stacked else x
            for x in operands
        )
