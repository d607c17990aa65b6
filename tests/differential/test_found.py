"""Faults that random cases found, each in its simplest form."""

import pytest
from support import DEVICE, check, compiled, inputs_for, program

import dnnc
from differential.memory import Memory
from dnnc.lowering.schedules import Config


def check_within_bounds(function):
    memory, tensors = Memory(DEVICE), inputs_for(function)
    for tensor in tensors:
        memory.allow(tensor)
    with memory.guarding():
        check(function, *tensors)
    memory.assert_untouched()


def test_the_last_chunk_of_a_parallel_scan_reads_nothing_past_the_sequence(choose):
    choose(lambda _: Config("parallel_scan", 1, (4, 16), (2, 1)))
    cell = program("%x: f32[N, 8], %h: f32[N, 8]", "%y = mul(%h, 0.5) |> add(%x)").replace("@f", "@cell")
    main = program("%x: f32[19, 2, 8], %h: f32[2, 8]", "%y = scan(@cell, inputs = [%x], state = [%h])")
    check_within_bounds(dnnc.compile(dnnc.parse(cell + main)["f"]))


@pytest.mark.parametrize("operands", ["%pooled, %x, %x", "%x, %pooled, %x", "%x, %x, %pooled"])
def test_attention_to_the_result_of_a_window(operands):
    pooled = "%pooled = pool(%x, kind = max, kernel = [3, 1], padding = [1, 0]) "
    check(compiled("%x: f32[1, 2, 5, 8]", f"{pooled} %y = attention({operands})"))
