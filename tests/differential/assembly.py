"""Compiles a case's kernels and reads their machine code, which needs no GPU."""

import re
from pathlib import Path

import torch
from differential.configs import choosing
from differential.tensors import trainable
from triton.tools.disasm import get_sass

import dnnc
from dnnc.cli.options import Problem, empty
from dnnc.ir import expr
from dnnc.passes.differentiate import Derivative
from dnnc.runtime import executable
from dnnc.runtime.compiler import binary
from dnnc.runtime.devices import CPU
from dnnc.tuning import session

_META = torch.device("meta")


def never_set(sass):
    """The uniform registers that are added to before any instruction writes them."""
    written, found = set(), set()
    for op, result, operands in re.findall(r"\b(U\w+|[RS]2UR)\S* (?:P\d, )?UR(\d+)(.*);", sass):
        found |= set(map(int, re.findall(r"UR(\d+)", operands))) - written if op == "UIADD3" else set()
        written |= {int(result), int(result) + (op == "ULDC")}
    return found


def assemble(case):
    """Gives the configs."""
    function, dims = dnnc.compile(dnnc.parse(str(case.program))), case.program.dims
    tensors = [empty(x, _META) for x in Problem(Path(), function, dims).stored_inputs()]
    graph, sizes = function.specialize(tensors, dims)
    derivative = Derivative(graph, wanted := trainable(tensors))
    if case.call == "gradient" and derivative.differentiable:
        graph = derivative.backward(derivative.differentiable, [None] * len(wanted))
        shapes = ([expr.evaluate(size, sizes) for size in x.shape] for x in graph.inputs)
        tensors = [
            torch.empty(shape, dtype=x.dtype.storage, device=_META)
            for x, shape in zip(graph.inputs, shapes, strict=True)
        ]
    with choosing(case) as chosen:
        target = executable.target_of(CPU)
        for launch in executable.Executable(graph).plan(tensors, (), sizes, target, session.chooser).launches:
            cubin, shared_bytes = binary(launch.kernel)
            assert shared_bytes <= target.shared_bytes, f"{launch.kernel} needs {shared_bytes} bytes of shared memory"
            sass = get_sass(cubin)
            assert not ("GMMA" in sass and never_set(sass)), f"{launch.kernel} adds to a register that is never set"
    return chosen
