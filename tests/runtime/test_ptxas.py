"""Reads the machine code, so it needs no GPU."""

import pytest
import triton
from differential.assembly import never_set
from support import compiled, kernels_for
from triton.tools.disasm import get_sass

from dnnc.lowering.schedules.blend_cost import Sweeping
from dnnc.runtime import ptxas


@pytest.fixture(params=[True, False])
def is_avoided(request, monkeypatch):
    if not request.param:
        if not triton.__version__.startswith("3.6."):
            pytest.skip("only this assembler is known to get it wrong")
        monkeypatch.setattr(ptxas, "avoid_miscompiles", lambda ptx: ptx)
    return request.param


def test_descriptors_of_different_swizzles(choose, is_avoided):
    choose(lambda _: Sweeping("blend", 4, (64, 128, 16), stages=1))
    function = compiled(", ".join(f"%{x}: f16[1, 2, 1024, 64]" for x in "qkv"), "%y = attention(%q, %k, %v)")
    (kernel,) = kernels_for(function, 90)
    assert bool(never_set(get_sass(kernel.compile().asm["cubin"]))) != is_avoided


def test_bytes_that_go_from_their_rounding_to_shared_memory(choose, is_avoided):
    choose(lambda legal: next(x for x in legal if len(x.lanes) == 3))
    function = compiled(
        "%x: f32[6, 16], %z: f32[6, 16]",
        "%a = reorder(%x) : u8  %b = reorder(%z) : u8  %y = concat(%a, %b, axis = 0) : u8{ba}",
    )
    (kernel,) = kernels_for(function, 90)
    assert ("F2I" in get_sass(kernel.compile().asm["cubin"])) != is_avoided
