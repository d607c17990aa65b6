"""An emitter for kernels that are bound by their instructions. It spends fewer of them on bf16."""

from __future__ import annotations

from dnnc.ir.dtypes import BF16, F32
from dnnc.ir.graph import Map
from dnnc.lowering.emitter import Emitter
from dnnc.lowering.kernel import Operand
from dnnc.lowering.monoids import State


class Widening(Emitter):
    def __init__(self, plain: Emitter) -> None:
        super().__init__(plain.builder, plain.buffers)
        self._unrounded: dict[Operand, Operand] = {}
        """For a bf16 value, the f32 one that it was made of."""
        self._rounded: set[Operand] = set()

    def _scalar(self, node: Map, operands: State) -> Operand:
        types = (operands[0].dtype, node.dtype) if node.op == "cast" and operands[0].axes else None
        if types == (BF16, F32):
            return self._widened(operands[0])
        result = super()._scalar(node, operands)
        if types == (F32, BF16):
            self._unrounded[result] = operands[0]
        return result

    def _widened(self, x: Operand) -> Operand:
        if (source := self._unrounded.get(x)) is None:
            return self.builder.apply("widen_bf16", x, dtype=F32, name="wide")
        rounded = source if source in self._rounded else self.builder.apply("round_as_bf16", source, name="rounded")
        self._rounded.add(rounded)
        return rounded
