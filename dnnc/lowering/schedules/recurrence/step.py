"""The time loop of one block, with the states in registers. Its forms differ in their tiles and their exchanges."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.dtypes import F32
from dnnc.ir.expr import Shape, Size
from dnnc.ir.graph import Map, Node, View, operand_index, width_of
from dnnc.ir.groups import Element
from dnnc.ir.scans import product_dtype
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Emitter, Steps
from dnnc.lowering.kernel import Literal, Operand, Value
from dnnc.lowering.monoids import State
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.recurrence.cell import Cell, part_at
from dnnc.lowering.target import Buffer

ROWS_APART = "a cell must keep the rows of the batch apart, in the first dim of each value"

_FAST_OPS = {"tanh": "fast_tanh", "logistic": "fast_logistic", "div": "div", "sqrt": "sqrt"}
"""Right to a few of f32's last places, which is far more than a TF32 product is."""
_PREFETCHED_STEPS = 4


class Block(Emitter, ABC):
    def __init__(self, region: Region, cell: Cell, builder: Builder, piece: Size, shared: set[Node], owned: set[Node]):
        """`shared` and `owned` are those of `Cell.sharing`."""
        super().__init__(builder, {read.node: region.buffers[read.node] for read in region.group.reads})
        self.cell, self.piece, self.shared = cell, piece, shared
        self.given: dict[Node, Node] = dict(zip(cell.scan.body.inputs, cell.scan.operands, strict=True))
        self.streamed = [x for x in cell.sequences if x in owned and cell.has_rows(x)]
        self._spellings = _FAST_OPS if any(node.precision == "tf32" for node in cell.products) else {}
        if product_dtype(cell.nodes):
            self._spellings = _FAST_OPS | {"tanh": "rough_tanh"}
        self.row: Size = 0
        self.step: Size = 0
        self.count: Size = 0
        """The steps so far, those of earlier tiles included."""
        self.held: dict[tuple[Node, int], Operand] = {}
        """This step's states, inputs and products, by part."""
        self.exchanged: set[Node] = set()
        self._fetched: list[Operand] | None = None

    @abstractmethod
    def rows(self, tile: Size) -> Size:
        """Those of the batch that it has in this tile."""

    @abstractmethod
    def columns(self, unit: Size) -> Size:
        """The units that it owns, of so many."""

    @abstractmethod
    def exchange(self) -> None:
        """All of one step's exchanges. It adds to `exchanged` what may then be read anywhere."""

    @abstractmethod
    def read_shared(self, node: Node, index: Shape) -> Operand: ...

    def run(self, tile: Size, turn: Size) -> None:
        builder, cell = self.builder, self.cell
        self.row = self.rows(tile)
        keys = [(x, part) for x in (*cell.states, *self.streamed) for part in cell.parts(x)]
        initial = [self.value(self._source(x, part, 0), {}) for x, part in keys]
        carried = [Value(x.name, x.dtype, builder.axes(*self.place(x, part))) for x, part in keys]
        with builder.loop(cell.scan.steps, initial, carried, stages=1) as (self.step, loop):
            self.count, self.held = turn * cell.scan.steps + self.step, dict(zip(keys, loop.carried, strict=True))
            self.exchange()
            fetched = self.fetch()
            loop.following = (*(value for node in cell.following for value in self.own(node)), *fetched)
            for node, buffer in cell.outputs:
                self.store(node, self.own(node), buffer, self._time(self.step))
        last = dict(zip(keys, builder.results(loop), strict=True))
        for state, final in zip(cell.states, cell.finals, strict=True):
            if final is not None:
                self.store(state, [last[state, part] for part in cell.parts(state)], final)

    def fetch(self) -> list[Operand]:
        """The next step's inputs, and later ones into the L2 cache. Call it where the block would else be idle."""
        if self._fetched is None:
            keys = [(x, part) for x in self.streamed for part in self.cell.parts(x)]
            self._fetched = [self.value(self._source(x, part, self.step + 1), {}) for x, part in keys]
            for node, index in (self._source(x, part, self.step + _PREFETCHED_STEPS) for x, part in keys):
                while isinstance(node, View | Map) and node not in self.buffers:
                    node, index = node.operands[0], operand_index(node, node.operands[0], index)
                if node in self.buffers:
                    self.prefetch(self.buffers[node], index)
        return self._fetched

    def prefetch(self, buffer: Buffer, index: Shape) -> None:
        """Only a hint, so a form may ignore it."""
        return

    def place(self, node: Node, part: int) -> Shape:
        """The index of this block's own share of a value."""
        if not self.cell.has_rows(node):
            raise Error(ROWS_APART)
        return self.row, *expr.unflatten(part * self.cell.unit(node) + self._columns_of(node), node.shape[1:])

    def own(self, node: Node) -> list[Operand]:
        return [self.value(Element(node, self.place(node, part)), {}) for part in self.cell.parts(node)]

    def store(self, node: Node, values: Sequence[Operand], buffer: Buffer, *leading: Size) -> None:
        """Every block of a team has all of a value of width 1, and the first stores it."""
        once = expr.open_conditions([-self.piece] * (width_of(node) == 1))
        for part, value in enumerate(values):
            place = self.place(node, part)
            address = self.builder.address(buffer, (*leading, *place), self.builder.validity(*place) + once)
            self.builder.store(address, value)

    def _columns_of(self, node: Node) -> Size:
        return 0 if width_of(node) == 1 else self.columns(self.cell.unit(node))

    def _time(self, step: Size) -> Size:
        scan = self.cell.scan
        return self.builder.variable("time", scan.steps - 1 - step if scan.reverse else step, scan.steps)

    def _source(self, x: Node, part: int, step: Size) -> Element:
        leading = (self._time(step),) if x in self.cell.sequences else ()
        return Element(self.given[x], (*leading, *self.place(x, part)))

    def _steps(self, element: Element, here: Shape) -> Steps:
        node = element.node
        if (node, 0) in self.held or node in self.exchanged:
            is_own_row = here[0] == self.row or self.cell.batch == 1
            if not is_own_row and node not in self.streamed:
                raise Error(ROWS_APART)
            part = part_at(expr.flatten(here[1:], node.shape[1:]), self._columns_of(node), self.cell.unit(node))
            if is_own_row and (node, part) in self.held:
                return (self.held[node, part or 0],)
            if node in self.exchanged and part not in self.cell.parts(node):
                return (self.read_shared(node, here[1:]),)
        if node in self.given:
            leading = (self._time(self.step),) if node in self.cell.sequences else ()
            return (yield Element(self.given[node], (*leading, *here)))
        return (yield from super()._steps(element, here))

    def _computes(self, node: Node) -> bool:
        """Any value may be another block's."""
        return False

    def _scalar(self, node: Map, operands: State) -> Operand:
        if node.op == "add" and Literal.of(0, node.dtype) in operands:
            # The gradient of a cut adds the parts, each padded with zeros.
            return operands[operands[0] == Literal.of(0, node.dtype)]
        if node.dtype is F32 and node.op in self._spellings:
            return self.builder.apply(self._spellings[node.op], *operands, name=node.name or node.op)
        return super()._scalar(node, operands)
