"""The recurrence schedule, in its one-block form: a block keeps its batch rows' state and the weights on chip.

The weights do not depend on the step, so the builder loads them ahead of the time loop.
"""

from __future__ import annotations

from collections.abc import Mapping

from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.expr import Shape, Size
from dnnc.ir.graph import Dot, Node, Pick, Reduce, Scan, is_window, operand_index
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Emitter, Steps
from dnnc.lowering.kernel import Axis, Kernel, Operand, Value, joint_axes
from dnnc.lowering.region import Region
from dnnc.lowering.scalars import convert
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.target import Buffer, next_power_of_two

_LEAST_TILE = 16
"""Tensor cores take nothing smaller."""
_MOST_WIDTH = 1024


def configs(region: Region) -> Estimates:
    scan = _scan(region)
    products = [node.operands[1] for node in scan.body.nodes() if isinstance(node, Dot)]
    weight_bytes = sum(_tile(region, w.shape[0]) * _tile(region, w.shape[1]) * w.dtype.itemsize for w in products)
    if weight_bytes > region.target.shared_bytes * 3 // 4:
        raise Error(f"for now a cell's weights must fit in one block, and these take {weight_bytes >> 10} KiB")
    for rank, warps in enumerate((4, 8) if weight_bytes < 1 << 16 else (8, 4)):
        yield Config("recurrence", warps, (_LEAST_TILE,)), rank


def build(region: Region, config: Config) -> list[Kernel]:
    scan, builder = _scan(region), Builder(region.buckets)
    inputs = dict(zip(scan.body.inputs, scan.operands, strict=True))
    states = scan.body.inputs[scan.sequences : scan.sequences + scan.states]
    returned = [output.node for output in scan.body.outputs]
    if any(node.rank != 2 or node.shape[0] != states[0].shape[0] for node in returned):
        raise Error("for now a cell's states and outputs must all be [batch, width]")
    results = {w.node.which: region.buffers[w.node] for w in region.group.writes if isinstance(w.node, Pick)}
    outputs = returned[scan.states :] or returned[:1]

    blocks = expr.ceildiv(states[0].shape[0], config.lanes[0])
    first = builder.block_id(blocks) * config.lanes[0]
    row = builder.variable("row", first + builder.lanes(builder.axis(config.lanes[0])), states[0].shape[0])
    cell = _Cell(region, builder, {x: region.buffers[operand] for x, operand in inputs.items()}, row)
    initial = [cell.value(Element(state, cell.whole(state)), {}) for state in states]
    carried = [Value(state.name, state.dtype, cell.axes(cell.whole(state))) for state in states]

    with builder.loop(scan.steps, initial, carried) as (step, loop):
        time = scan.steps - 1 - step if scan.reverse else step
        cell.begin_step(
            dict.fromkeys(scan.body.inputs[: scan.sequences], time), dict(zip(states, loop.carried, strict=True))
        )
        loop.following = tuple(cell.value(Element(node, cell.whole(node)), {}) for node in returned[: scan.states])
        for which, node in enumerate(outputs):
            if which in results and not node.is_empty and scan.steps != 0:
                value = cell.value(Element(node, cell.whole(node)), {})
                builder.store(builder.address(results[which], (time, *cell.whole(node))), value)
    for which, (state, final) in enumerate(zip(states, builder.results(loop), strict=True), len(outputs)):
        if which in results:
            builder.store(builder.address(results[which], cell.whole(state)), final)
    return [builder.finish(f"{region.name}_recurrence", blocks, config.warps)]


class _Cell(Emitter):
    """Emits a cell's body. Its products and reductions each take a whole axis in one tile."""

    def __init__(self, region: Region, builder: Builder, buffers: Mapping[Node, Buffer], row: Size) -> None:
        super().__init__(builder, buffers)
        self.region, self.row = region, row
        self.times: Mapping[Node, Size] = {}
        self.states: Mapping[Node, Value] = {}
        self.columns: dict[Size, list[Size]] = {}

    def begin_step(self, times: Mapping[Node, Size], states: Mapping[Node, Value]) -> None:
        self.times, self.states = times, states

    def column(self, extent: Size, taken: Shape = ()) -> Size:
        """A variable over all of `extent`, other than those that `taken` uses."""
        known = self.columns.setdefault(extent, [])
        for column in known:
            if expr.indices(column).isdisjoint(expr.indices(*taken)):
                return column
        lanes = self.builder.lanes(self.builder.axis(_tile(self.region, extent)))
        known.append(self.builder.variable("col", lanes, extent))
        return known[-1]

    def whole(self, node: Node) -> Shape:
        return self.row, self.column(node.shape[1])

    def axes(self, index: Shape) -> tuple[Axis, ...]:
        return joint_axes(map(self.builder.index, index))

    def _steps(self, element: Element, here: Shape) -> Steps:
        node = element.node
        if node in self.times:
            return (self.builder.load(self.builder.address(self.buffers[node], (self.times[node], *here))),)
        if node in self.states:
            return (self._state(node, here),)
        return (yield from super()._steps(element, here))

    def _state(self, node: Node, here: Shape) -> Operand:
        builder, value = self.builder, self.states[node]
        row, column = (
            own if extent == 1 else i for i, own, extent in zip(here, self.whole(node), node.shape, strict=True)
        )
        if row != self.row or column not in self.columns[node.shape[1]]:
            raise Error("for now a cell must read its state whole, and keep the rows of the batch apart")
        renamed = (*self.axes((row,)), *self.axes((column,)))
        if node.shape[1] != 1:
            return builder.relabel(value, renamed)
        alone = convert(builder, self._zero_padded(value, column), node.dtype.arithmetic)
        return convert(builder, builder.collapse("add", alone, renamed[1], node.name), node.dtype)

    def _contraction(self, element: Element, here: Shape) -> Steps:
        builder, node = self.builder, element.node
        if isinstance(node, Dot):
            return (yield from self._product(node, here))
        if not isinstance(node, Reduce):
            raise Error("for now a cell may not hold another scan")
        if is_window(node):
            return (yield from super()._contraction(element, here))
        inner = self.column(expr.product(node.extents), here)
        index = operand_index(node, node.operands[0], here, expr.unflatten(inner, node.extents))
        (x,) = yield Element(node.operands[0], index)
        partial = monoids.Partial(monoids.lift(builder, node, x, inner), builder.valid(inner), self.axes((inner,))[0])
        return monoids.combine(builder, node, [partial])

    def _product(self, node: Dot, here: Shape) -> Steps:
        axes = self.axes((self.row if node.shape[0] == 1 else here[0], here[1]))
        if len(axes) != 2:
            raise Error("for now a product in a cell must give [batch, width], with a width above 1")
        inner = self.column(node.operands[0].shape[1], here)
        (left,) = yield Element(node.operands[0], (here[0], inner))
        (right,) = yield Element(node.operands[1], (inner, here[1]))
        left, right = self._zero_padded(left, inner), self._zero_padded(right, inner)
        return (self.builder.contract(left, right, axes, self.axes((inner,))[0], node.precision),)

    def _zero_padded(self, x: Operand, column: Size) -> Operand:
        builder = self.builder
        if (mask := builder.valid(column)) is None:
            return x
        return convert(builder, builder.select(mask, convert(builder, x, x.dtype.arithmetic), 0), x.dtype)


def _scan(region: Region) -> Scan:
    assert region.recurrence is not None
    return region.recurrence


def _tile(region: Region, extent: Size) -> int:
    if (width := region.buckets.most(extent)) > _MOST_WIDTH:
        raise Error(f"for now a cell's widths must fit in one block, and {width} is above {_MOST_WIDTH}")
    return max(next_power_of_two(width), _LEAST_TILE)
