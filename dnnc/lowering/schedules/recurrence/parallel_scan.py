"""The recurrence that is parallel over time, for a cell that is elementwise and affine in its states.

A block takes a chunk of time for some columns, and each row of its tile a run of consecutive steps. A lane finds the
affine map of its run, learns from the maps before it which state the run starts from, and then runs the cell itself
over the same inputs, which are still in the cache. So memory is passed over once.

A block publishes its chunk's map, and later the state that its chunk ends in. It starts from the state a fixed number
of chunks back and composes the maps since, so the order of the arithmetic never depends on timing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from dnnc.ir import expr
from dnnc.ir.dtypes import BOOL, F32, F64, S32
from dnnc.ir.expr import Shape, Size, locate
from dnnc.ir.graph import Map, Node
from dnnc.ir.groups import Element
from dnnc.ir.maps import is_widening
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Emitter, Steps
from dnnc.lowering.kernel import Argument, Kernel, Literal, Operand, Value
from dnnc.lowering.monoids import State
from dnnc.lowering.region import Region
from dnnc.lowering.scalars import convert
from dnnc.lowering.schedules import cost
from dnnc.lowering.schedules.config import Config, Estimates, powers_of_two
from dnnc.lowering.schedules.recurrence.affine import Columns, affine_columns
from dnnc.lowering.schedules.recurrence.cell import Cell
from dnnc.lowering.target import Buffer

_PLANES = 3
_COLUMNS_A_THREAD = 2
_UNROLLED = 8
_CACHED_BYTES_A_COLUMN = 128
_BLOCK_US, _TURN_US, _ZEROING_US, _LOOK_BACK_US = 3, 0.8, 2.6, 2.3


def configs(region: Region) -> Estimates:
    """The lanes are the runs and the columns. A run is `unroll[1]` turns of a loop, of `unroll[0]` steps each."""
    cell = Cell(region)
    if not (parts := affine_columns(cell)):
        return
    for warps, runs, length in itertools.product(powers_of_two(1, 16), powers_of_two(2, 32), powers_of_two(2, 64)):
        unrolled = min(length, _UNROLLED)
        config = Config(
            "parallel_scan", warps, (runs, warps * 32 * _COLUMNS_A_THREAD // runs), (unrolled, length // unrolled)
        )
        yield config, sum(_microseconds(region, config, cell, columns) for columns in parts)


def _microseconds(region: Region, config: Config, cell: Cell, columns: Columns) -> float:
    """For the whole scan."""
    (runs, lanes), length = config.lanes, math.prod(config.unroll)
    steps, width = map(region.buckets.most, (cell.scan.steps, columns.axis.extent))
    chunks = math.ceil(steps / (runs * length))
    read = sum(read.node.dtype.itemsize for read in columns.reads)
    moved = max(read + sum(buffer.dtype.itemsize for _, buffer in columns.outputs), 1)
    # Narrow tiles waste sectors, short runs spend their time on composing maps, and long ones fall out of the cache.
    slowdown = 1 + 8 / lanes + 0.5 * math.log2(runs) * (1 + (chunks > 1)) / length
    slowdown += 0.3 * math.log2(max(length * read / _CACHED_BYTES_A_COLUMN, 1))
    elements = chunks * runs * length * width * cost.padding(width, lanes)
    waits = (chunks > 1) * (_ZEROING_US + math.ceil(chunks / runs) * len(columns.updates) * _LOOK_BACK_US)
    return _BLOCK_US + config.unroll[1] * _TURN_US + waits + elements * moved * slowdown / region.target.bytes_per_us


def build(region: Region, config: Config) -> list[Kernel]:
    cell = Cell(region)
    return [_Block(region, config, cell, columns).kernel() for columns in affine_columns(cell)]


class _Block:
    def __init__(self, region: Region, config: Config, cell: Cell, columns: Columns) -> None:
        self.region, self.config, self.cell, self.columns = region, config, cell, columns
        self.builder = builder = Builder(region.buckets)
        (runs, lanes), length = config.lanes, math.prod(config.unroll)
        steps, width = cell.scan.steps, columns.axis.extent
        self.chunks, tiles = expr.ceildiv(steps, runs * length), expr.ceildiv(width, lanes)
        self.blocks = self.chunks * tiles
        self.must_wait = bool(columns.updates) and region.buckets.most(self.chunks) > 1
        # Its words have 64 bits, but for the last, which counts the tickets.
        size = 2 * len(columns.updates) * _PLANES * width * self.chunks
        self.scratch = replace(Buffer.dense("maps", S32, (size + 1,)), zeroed=True)
        counter = builder.address(self.scratch, (size,)) if self.must_wait else None
        self.chunk, tile = expr.unflatten(builder.block_id(self.blocks, counter), (self.chunks, tiles))
        self.axes = builder.tile_axis(runs), builder.tile_axis(lanes)
        # Spelt out, it shows where a tile lies within one row of the batch, whose `lengths` are then loaded once.
        self.column = builder.variable("column", tile * lanes + builder.lanes(self.axes[1]), width, inline=True)
        self.point = {columns.axis: self.column}

    def kernel(self) -> Kernel:
        chunk = self.chunk

        def side(is_inner: bool) -> None:
            # Or else the builder would move an inner chunk's unmasked loads ahead of the branch.
            self.chunk = self.builder.local(chunk, self.chunks)
            self.run(is_inner)

        if self.must_wait:
            self.builder.branch(self.chunks - 2 - chunk, side)
        else:
            self.run(False)
        return self.builder.finish(f"{self.region.name}_parallel_scan", self.blocks, self.config.warps)

    def run(self, is_inner: bool) -> None:
        """A chunk before the last needs no masks over time, and has no final states to store."""
        builder, states = self.builder, self.columns.updates
        starts: list[Value] = []
        maps = self.measure(is_inner) if states else ()
        for number, (state, gain, offset) in enumerate(zip(states, maps, maps[len(states) :], strict=False)):
            initial = builder.spread(convert(builder, _Step(self, 0, ()).of(state), offset.dtype), self.axes[1:])
            like = [Value(state.node.name, offset.dtype, self.axes)]
            starts += builder.call("starts_of_runs", gain, offset, initial, *self.exchange(number), like=like)
        self.finish(starts, is_inner)

    def measure(self, is_inner: bool) -> Sequence[Operand]:
        """Each state's gain over each run, then each offset. Steps past the end spoil only what comes after it."""
        builder, updates = self.builder, self.columns.updates
        carried = [Value("gain", F64, self.axes) for _ in updates]
        carried += [Value("offset", state.node.dtype.arithmetic, self.axes) for state in updates]
        identity = [Literal.of(int(at < len(updates)), value.dtype) for at, value in enumerate(carried)]
        with builder.loop(self.config.unroll[1], identity, carried, stages=1) as (turn, loop):
            gains: Sequence[Operand] = loop.carried[: len(updates)]
            offsets: Sequence[Operand] = loop.carried[len(updates) :]
            for time in self.fetch(turn, is_inner, "evict_last"):
                step = _Step(self, time, offsets)
                factors = (step.of(update.gain) for update in updates.values())
                gains = [builder.apply("mul", *pair, name="gain") for pair in zip(gains, factors, strict=True)]
                offsets = step.following()
            loop.following = (*gains, *offsets)
        return builder.results(loop)

    def finish(self, starts: Sequence[Value], is_inner: bool) -> None:
        builder, columns, scan = self.builder, self.columns, self.cell.scan
        with builder.loop(self.config.unroll[1], starts, starts, stages=1) as (turn, loop):
            states: Sequence[Operand] = loop.carried
            for time in self.fetch(turn, is_inner, "evict_first"):
                step, is_real = _Step(self, time, states), builder.validity(time, self.column)
                step.store(columns.outputs, (time,), is_real)
                if not is_inner:
                    step.store(columns.finals, (), (*is_real, -time if scan.reverse else time + 1 - scan.steps))
                states = step.following()
            loop.following = tuple(states)

    def fetch(self, turn: Size, is_inner: bool, eviction: str) -> list[Size]:
        """Starts the loads for the steps of one turn of a loop, and gives their times."""
        builder, scan, (unrolled, turns) = self.builder, self.cell.scan, self.config.unroll
        first = ((self.chunk * self.config.lanes[0] + builder.lanes(self.axes[0])) * turns + turn) * unrolled
        times = [scan.steps - 1 - first - step if scan.reverse else first + step for step in range(unrolled)]
        times = [builder.variable("time", time, scan.steps, () if is_inner else None, inline=True) for time in times]
        builder.eviction = eviction
        for time, read in itertools.product(times, self.columns.reads):
            _Step(self, time, ()).of(read)
        builder.eviction = ""
        return times

    def exchange(self, number: int) -> list[Argument]:
        """Where the chunks meet, for one of the states."""
        if not self.must_wait:
            return []
        builder, plane = self.builder, self.columns.axis.extent * self.chunks
        at = builder.index(number * _PLANES * plane + self.column * self.chunks + self.chunk, "slot")
        inside = builder.spread(builder.valid(self.column) or Literal.of(1, BOOL), self.axes[1:])
        scratch = builder.address(self.scratch, (0,))
        return [scratch, at, builder.index(plane, "plane"), builder.index(self.chunk), inside]


class _Step(Emitter):
    """The cell at one time, from these states; with none, from the initial ones."""

    def __init__(self, block: _Block, time: Size, states: Sequence[Operand]) -> None:
        super().__init__(block.builder, block.region.buffers)
        scan = block.cell.scan
        self.block, self.time, self.states = block, time, dict(zip(block.columns.updates, states, strict=False))
        self.given: dict[Node, Node] = dict(zip(scan.body.inputs, scan.operands, strict=True))

    def of(self, element: Element) -> Operand:
        return self.value(element, self.block.point)

    def following(self) -> list[Operand]:
        nexts = (update.following for update in self.block.columns.updates.values())
        return [convert(self.builder, self.of(element), element.node.dtype.arithmetic) for element in nexts]

    def store(self, results: Sequence[tuple[Element, Buffer]], leading: Shape, conditions: Shape) -> None:
        for element, buffer in results:
            address = self.builder.address(buffer, (*leading, *locate(element.at, self.block.point)), conditions)
            value = convert(self.builder, self.of(element), buffer.dtype)
            self.builder.eviction = "evict_first" if leading else ""
            self.builder.store(address, value)
            self.builder.eviction = ""

    def _steps(self, element: Element, here: Shape) -> Steps:
        node, index = element
        if element in self.states:
            return (self.states[element],)
        if node in self.given:
            return (yield Element(self.given[node], (self.time,) * (node in self.block.cell.sequences) + index))
        return (yield from super()._steps(element, here))

    def _scalar(self, node: Map, operands: State) -> Operand:
        # A 16-bit gate does not need the slower form, which differs in keeping subnormal results.
        source = node.operands[0]
        if node.op == "logistic" and node.dtype is F32 and is_widening(source) and source.operands[0].dtype.bits == 16:
            return self.builder.apply("fast_logistic", *operands, name=node.name or node.op)
        return super()._scalar(node, operands)
