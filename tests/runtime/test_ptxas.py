"""Reads the machine code, so it needs no GPU."""

import pytest
import triton
from differential.assembly import never_set
from support import compiled, kernels_for
from triton.tools.disasm import get_sass

from dnnc.lowering.schedules.blend_cost import Sweeping
from dnnc.runtime import ptxas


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
