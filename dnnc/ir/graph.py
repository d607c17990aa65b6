"""The immutable graph of core ops. Values have a dtype and a shape; layout belongs to buffers."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

from dnnc.ir.dtypes import DType
from dnnc.ir.expr import Index, Shape, Size, Symbol, locate, open_conditions, product, symbols

Number: TypeAlias = int | float


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    dtype: DType
    shape: Shape
    operands: tuple[Node, ...]
    name: str = field(default="", kw_only=True)
    reach: int | None = field(default=None, kw_only=True)
    """A bound on an integer value's magnitude, where one is known that is tighter than its dtype's."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.dtype}{list(self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def attributes(self) -> dict[str, Any]:
        """What the node's kind adds to the fields that all nodes have."""
        return {f.name: getattr(self, f.name) for f in fields(self)[len(fields(Node)) :]}

    def __add__(self, other: Operand) -> Node:
        return _apply("add", self, other)

    def __radd__(self, other: Number) -> Node:
        return _apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return _apply("sub", self, other)

    def __rsub__(self, other: Number) -> Node:
        return _apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return _apply("mul", self, other)

    def __rmul__(self, other: Number) -> Node:
        return _apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return _apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Node:
        return _apply("div", other, self)

    def __neg__(self) -> Node:
        return _apply("mul", self, -1)

    def __lt__(self, other: Operand) -> Node:
        return _apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return _apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return _apply("gt", self, other)

    def __ge__(self, other: Operand) -> Node:
        return _apply("ge", self, other)

    def __and__(self, other: Operand) -> Node:
        return _apply("and", self, other)


Operand: TypeAlias = Node | Number
Rule: TypeAlias = Callable[..., Node | tuple[Node, ...]]


def _apply(op: str, *operands: Operand) -> Node:
    from dnnc.ir.maps import apply  # maps builds these nodes, so it imports this module first

    return apply(op, *operands)


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """A tensor as it travels: blocked and 4-bit values are views of one."""

    engine: str | None = None
    order: tuple[int, ...] | None = None
    """The declared order of dims in memory. A call may bring other strides."""


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    value: Number


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """The value of an expression over `axes_of(shape)` and the symbols."""

    value: Size


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """A scalar op, with NumPy broadcasting."""

    op: str


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """The operand at `index`, or `fill` where a guard is negative. Both are over `axes_of(shape)`."""

    index: Shape
    guards: tuple[Size, ...] = ()
    fill: Number = 0


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """The first operand at the positions along `axis` that the second holds, or 0 outside. Other dims broadcast."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """Zeros, joined with the first operand's elements at the positions that the second holds, as in `Gather`.

    The order is left open, so `op` is `max`, or `add` of integers.
    """

    axis: int
    op: str


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """A monoid over `axes`, which stay with size 1. `Pick` takes the parts of its state."""

    monoid: str
    axes: tuple[int, ...]

    @property
    def extents(self) -> Shape:
        return tuple(self.operands[0].shape[axis] for axis in self.axes)


class Window(Reduce):
    """One over a short neighbourhood that slides. Each element runs over its own."""


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Node):
    """The products of two stacks of matrices, with broadcasting, summed in the node's dtype."""

    precision: str
    """`full`, or `tf32` where f32 operands may be rounded to that."""
    is_gradient: bool
    """If so, its operands are worth storing first: they are seldom cheap, and no statement promises one kernel."""


class Scores(Dot):
    """One that is large and cheap. A `Blend` computes the tiles that it needs, so nothing stores it."""


class Blend(Dot):
    """One whose left factor is made from `Scores`, as attention's is."""


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """`body` run over the first dim of the sequences. `Pick` takes the stacked outputs, then the final states.

    The operands, like the body's inputs, are the sequences, the states and the weights.
    The body returns the next states, then its outputs. The last `residuals` of those are there for the gradient,
    and cost nothing unless they are picked.
    """

    body: Graph
    sequences: int
    states: int
    residuals: int
    steps: Size
    reverse: bool

    @property
    def batch_symbols(self) -> set[Symbol]:
        """Those of its states' first dim."""
        return symbols(*self.body.inputs[self.sequences].shape[:1])


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Node):
    """One result of a node that has several."""

    which: int


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Node):
    """The first operand, with a stated gradient for the second: `rule(cotangent, result, source, *others)`.

    A rule may give a tuple, for as many of the operands after the first. With no rule there is no gradient.
    """

    rule: Rule | None


def stated_gradients(rule: Rule, *arguments: Node) -> tuple[Node, ...]:
    stated = rule(*arguments)
    return stated if isinstance(stated, tuple) else (stated,)


class Saved(Custom):
    """One that the backward pass is handed, if it needs it."""


@dataclass(frozen=True)
class Output:
    name: str
    node: Node
    order: tuple[int, ...] | None = None
    """The order of dims in memory, outermost first. None leaves it to the compiler."""
    engine: str | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]

    def nodes(self) -> list[Node]:
        return topological(output.node for output in self.outputs)

    def rewrite(self, rule: Callable[[Node], Node], given: Mapping[Node, Node] | None = None) -> Graph:
        roots = rewrite([output.node for output in self.outputs], rule, given)
        return replace(self, outputs=tuple(replace(o, node=root) for o, root in zip(self.outputs, roots, strict=True)))


def topological(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Every node that the roots depend on, operands first, looking no further than `leaves`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in leaves:
                stack.extend((operand, False) for operand in reversed(node.operands))
    return order


def rewrite(
    roots: Sequence[Node], rule: Callable[[Node], Node], given: Mapping[Node, Node] | None = None
) -> list[Node]:
    """Rebuilds the roots from the leaves up. `given` replaces nodes outright, and `rule` sees every other one."""
    new = dict(given or {})
    for node in topological(roots, new):
        if node not in new:
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = rule(node if operands == node.operands else replace(node, operands=operands))
    return [new[root] for root in roots]


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those of `nodes`, which has operands first, that are computed from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def width_of(node: Node) -> Size:
    """The elements in one row of a batch."""
    return product(node.shape[1:])


def without_views(node: Node) -> Node:
    while isinstance(node, View):
        (node,) = node.operands
    return node


def axes_of(shape: Shape) -> tuple[Index, ...]:
    return tuple(Index(f"i{dim}", extent) for dim, extent in enumerate(shape))


def at(expressions: Iterable[Size], node: Node, index: Shape) -> Shape:
    """Expressions over a node's own axes, at one index of that node."""
    return locate(tuple(expressions), dict(zip(axes_of(node.shape), index, strict=True)))


def guards_at(view: View, index: Shape) -> tuple[Size, ...]:
    return open_conditions(at(view.guards, view, index))


def operand_index(node: Node, operand: Node, index: Shape, reduced: Shape = ()) -> Shape:
    """Where a node reads `operand` for its own element at `index`, and at `reduced` along a reduction's axes."""
    if isinstance(node, View):
        return at(node.index, node, index)
    if isinstance(node, Reduce):
        along = dict(zip(node.axes, reduced, strict=True))
        return tuple(along.get(dim, i) for dim, i in enumerate(index))
    aligned = index[len(index) - operand.rank :]
    return tuple(0 if extent == 1 else i for i, extent in zip(aligned, operand.shape, strict=True))
