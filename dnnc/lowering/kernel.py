"""The kernel IR: operations on tiles whose axes have names. Schedules build it, and one printer writes it out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from dnnc.ir.dtypes import DType
from dnnc.ir.expr import Atom, Size, Symbol
from dnnc.ir.graph import Number
from dnnc.lowering.target import Buffer


@dataclass(frozen=True)
class Axis:
    """One dim of a tile. A tile's axes are in the order of their `position`."""

    position: int
    size: int


Axes: TypeAlias = tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: DType
    axes: Axes = ()
    depth: int = 0
    """How many loops and branches enclose its definition."""


@dataclass(frozen=True)
class Literal:
    text: str
    """The number's repr, which unlike the number tells 0.0 from -0.0."""
    dtype: DType
    axes: Axes = ()
    depth: int = 0

    @staticmethod
    def of(value: Number, dtype: DType) -> Literal:
        return Literal(repr(float(value) if dtype.is_float else int(value)), dtype)


@dataclass(frozen=True)
class Lanes:
    """0, 1, 2, ... along one axis."""

    axes: Axes
    dtype: DType
    depth: int = 0


Operand: TypeAlias = Value | Literal | Lanes


@dataclass(frozen=True)
class Address:
    """`buffer + offset + displacement`, where the mask is true."""

    buffer: Buffer
    offset: Operand | None
    displacement: int
    alignment: int
    """A number that divides every offset; 0 if there is no offset."""
    mask: Operand | None
    conditions: tuple[Size, ...] = ()
    """Those that the mask tests."""

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand in (self.offset, self.mask) if operand is not None]


@dataclass(frozen=True)
class Formula:
    """Index arithmetic; with a bool result, the test `expression >= 0`."""

    result: Value
    expression: Size
    atoms: Mapping[Atom, Operand]


@dataclass(frozen=True)
class Apply:
    result: Value
    op: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class BlockId:
    """The block's place in the grid; or, given a counter, in the order in which blocks started."""

    result: Value
    counter: Address | None = None


@dataclass(frozen=True)
class Load:
    """Neighbouring elements, one for each result. With `waits`, it waits for other blocks to publish them."""

    results: tuple[Value, ...]
    address: Address
    eviction: str = ""
    waits: bool = False


@dataclass(frozen=True)
class Store:
    values: tuple[Operand, ...]
    address: Address
    eviction: str = ""
    publishes: bool = False
    joining: str = ""
    """The atomic op that joins the value with what is there, if any."""


@dataclass(frozen=True)
class Collapse:
    result: Value
    monoid: str
    operand: Operand
    axis: Axis


@dataclass(frozen=True)
class Contract:
    """`total` plus a matrix product. The axes are the rows, the depth and the columns."""

    result: Value
    left: Operand
    right: Operand
    total: Operand
    axes: tuple[Axis, Axis, Axis]
    precision: str


@dataclass(frozen=True)
class Meet:
    """A barrier: among the threads of a block, or among blocks, until `counter` has seen so many arrive."""

    counter: Address | None
    arrivals: Operand


@dataclass(frozen=True)
class Gather:
    """The elements of a tile with one axis, at a tile of positions."""

    result: Value
    operand: Operand
    positions: Operand


@dataclass(frozen=True)
class Relabel:
    """The same tile under other axes, in the same order."""

    result: Value
    operand: Operand


Argument: TypeAlias = "Operand | Address | DType | int | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Call:
    """A helper of `triton_kernels` that works on whole tiles, or has an effect. Nothing broadcasts its arguments."""

    results: tuple[Value, ...]
    helper: str
    arguments: tuple[Argument, ...]


@dataclass
class Loop:
    """The `carried` values start as `initial` and become `following` after each pass. They outlive the loop."""

    counter: Value
    count: Operand
    carried: tuple[Value, ...]
    initial: tuple[Operand, ...]
    stages: int
    """How many passes Triton may have in flight at once; 0 leaves it to Triton."""
    following: tuple[Operand, ...] = ()
    body: list[Op] = field(default_factory=list)


@dataclass
class Branch:
    condition: Operand
    body: list[Op] = field(default_factory=list)
    otherwise: list[Op] = field(default_factory=list)


Definition: TypeAlias = Formula | Apply | BlockId | Collapse | Contract | Gather | Relabel
Op: TypeAlias = Definition | Call | Load | Store | Meet | Loop | Branch


@dataclass(frozen=True)
class ThreadLayout:
    """Of a kernel that places its own data. A tile runs along the `threads` and at most one axis of their registers."""

    threads: Axis
    shared_bytes: int
    cluster: int


@dataclass(frozen=True)
class Kernel:
    name: str
    buffers: tuple[Buffer, ...]
    sizes: Mapping[Symbol, Value]
    body: list[Op]
    blocks: Size
    warps: int
    wide: bool
    """Whether indices need 64 bits."""
    zero_filled: Set[Value]
    """The loads that must give 0 where they are masked."""
    layout: ThreadLayout | None = None
    is_cooperative: bool = False
    """Whether its blocks wait for each other, and so must all run at once."""
    starts_early: bool = False
    """Whether it may be launched while the kernel before it still runs."""
    registers: int = 0
    """If not 0, the most that a thread may have, so that more blocks fit on a multiprocessor."""
    loads_early: bool = False
    """Whether its loops start the next step's loads along with their first product."""

    def started_early(self) -> Kernel:
        return replace(self, body=[Call((), "await_previous_kernel", ()), *self.body], starts_early=True)


def joint_axes(operands: Iterable[Operand]) -> Axes:
    return in_order({axis for operand in operands for axis in operand.axes})


def in_order(axes: Iterable[Axis]) -> Axes:
    return tuple(sorted(axes, key=lambda axis: axis.position))
