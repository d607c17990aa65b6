"""An emitter for kernels that convert each element in several lanes, and are bound by their instructions."""

from __future__ import annotations

from dnnc.ir.dtypes import BF16, F32
from dnnc.ir.graph import Map
from dnnc.lowering.emitter import Emitter
from dnnc.lowering.kernel import Operand
from dnnc.lowering.monoids import State


class Widening(Emitter):
    def __init__(self, plain: Emitter) -> None:
        super().__init__(plain.builder, plain.buffers)

    def _scalar(self, node: Map, operands: State) -> Operand:
        if node.op == "cast" and (operands[0].dtype, node.dtype) == (BF16, F32) and operands[0].axes:
            return self.builder.apply("widen_bf16", *operands, dtype=F32, name="wide")
        return super()._scalar(node, operands)
