"""What a program means: its statements one by one, with no pass applied, and PyTorch's gradient of that.

The kernels are checked against the graphs that they were made from. This checks those graphs. Both sides leave out the
roundings to narrow floats, which the compiler may move, so 16-bit programs are checked as closely as any.
"""

from dataclasses import replace
from unittest import mock

from differential.envelope import Noisy

from dnnc.ir.graph import Custom, Dot, Map
from dnnc.passes import expand


class Unrounded(Noisy):
    def node(self, node, operands):
        match node:
            case Map(op="cast") if node.dtype.is_float and node.dtype.bits < 32:
                return operands[0].double()
            case Dot():
                return super().node(Dot(**vars(replace(node, precision="full"))), operands)
            case Custom(operands=(_, neighbours, winner)) if not winner.dtype.is_float and operands[1].requires_grad:
                # In `pool`, the first of equal maxima gets the gradient.
                return operands[1].flatten(neighbours.rank // 2 + 1).max(-1).values.view(operands[0].shape)
        return super().node(node, operands)

    def scan(self, node, operands):
        with mock.patch("differential.envelope._coarseness", return_value=0):
            return super().scan(node, operands)


def statement_by_statement(program, tensors, run):
    """The results, where `run(module, operands)` gives those of a module of one statement."""
    values = dict(zip(program.parameters, tensors, strict=True))
    for statement in program.statements:
        module, read, defined = program.alone(statement)
        values |= zip(defined, run(module, [values[name] for name in read]), strict=True)
    return [values[name] for name in program.results]


def meaning(program, tensors):
    def run(module, operands):
        with mock.patch.object(expand, "find_attention", lambda graph: graph):
            return Unrounded({}, 0)(expand.expand(module.entry, program.dims), operands)

    return statement_by_statement(program, tensors, run)
