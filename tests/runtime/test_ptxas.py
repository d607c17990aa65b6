"""Reads the machine code, so it needs no GPU."""

import re

import pytest
import triton
from support import compiled, kernels_for
from triton.tools.disasm import get_sass

from dnnc.lowering.schedules.blend_cost import Sweeping
from dnnc.runtime import ptxas


def never_set(sass):
    """The uniform registers that are added to before any instruction writes them."""
    written, found = set(), set()
    for op, result, operands in re.findall(r"\b(U\w+|[RS]2UR)\S* (?:P\d, )?UR(\d+)(.*);", sass):
        found |= set(map(int, re.findall(r"UR(\d+)", operands))) - written if op == "UIADD3" else set()
        written |= {int(result), int(result) + (op == "ULDC")}
    return found


@pytest.mark.parametrize("is_avoided", [True, False])
def test_descriptors_of_different_swizzles(choose, monkeypatch, is_avoided):
    if not is_avoided:
        if not triton.__version__.startswith("3.6."):
            pytest.skip("only this assembler is known to get it wrong")
        monkeypatch.setattr(ptxas, "avoid_miscompiles", lambda ptx: ptx)
    choose(lambda _: Sweeping("blend", 4, (64, 128, 16), stages=1))
    function = compiled(", ".join(f"%{x}: f16[1, 2, 1024, 64]" for x in "qkv"), "%y = attention(%q, %k, %v)")
    (kernel,) = kernels_for(function, 90)
    assert bool(never_set(get_sass(kernel.compile().asm["cubin"]))) != is_avoided
