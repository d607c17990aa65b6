"""Faults that random cases found, each in its simplest form."""

import pytest
import torch
from differential.memory import Memory
from support import DEVICE, check, compiled, inputs_for, kernels_for, program, tensor

import dnnc
from dnnc.lowering.schedules import Config
from dnnc.lowering.schedules.blend_cost import Sweeping
from dnnc.runtime.evaluator import evaluate


def check_within_bounds(function):
    memory, tensors = Memory(DEVICE), inputs_for(function)
    for x in tensors:
        memory.allow(x)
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


def test_the_evaluator_rounds_f64_to_f16_once():
    function, tie = compiled("%x: f64[4]", "%y = reorder(%x) : f16"), 1 + 2**-11
    x = tensor([tie + 2**-40, -tie - 2**-40, tie, 1e300], torch.float64)
    (expected,) = evaluate(function.specialize([x], {})[0], [x], {})
    assert expected.tolist() == function(x).tolist() == [1 + 2**-10, -1 - 2**-10, 1, float("inf")]


def test_a_quantized_product_takes_an_f64_cotangent():
    body = "%a = dequantize(%p, %scale) %b = dequantize(%q, 0.5) %c = matmul(%a, %b) %y = add(%c, 1) : f64"
    function = compiled("%p: s8[3, 4], %q: s8[4, 5], %scale: f32[]", body)
    p, q, scale = inputs_for(function)
    function(p, q, scale.requires_grad_()).sum().backward()
    torch.testing.assert_close(scale.grad, (p.float() @ q.float()).sum() / 2)


def test_attention_whose_first_queries_see_no_key(choose):
    choose(lambda _: Sweeping("blend", 4, (16, 16, 16), stages=1))
    body = """%key = iota(shape = [70, 70], axis = 1)
      %is_seen = iota(shape = [70, 70], axis = 0) |> sub(3) |> ge(%key) : bool
      %y = matmul(%q, %k) |> select(-inf, %is_seen) |> softmax(axis = 1, inf_as_zero = true) |> matmul(%v)"""
    check_within_bounds(compiled("%q: f32[70, 8], %k: f32[8, 70], %v: f32[70, 8]", body))


def test_the_evaluator_rounds_to_tf32_at_both_ends_of_its_range():
    function = compiled("%x: f32[3, 1], %w: f32[1, 1]", "%y = matmul(%x, %w, fpmath = tf32)")
    tensors = [tensor([[3.402e38], [2**-130 + 2**-138], [1 + 2**-11]]), tensor([[1]])]
    (expected,) = evaluate(function.specialize(tensors, {})[0], tensors, {})
    assert expected.tolist() == function(*tensors).tolist() == [[float("inf")], [2**-130], [1 + 2**-10]]


def test_a_piece_of_one_step_reads_nothing_past_the_keys(choose):
    choose(lambda _: Sweeping("blend", 4, (16, 16, 16), pieces=2, stages=1))
    check_within_bounds(compiled("%q: f32[1, 1, 40, 8], %k: f32[1, 1, 20, 8]", "%y = attention(%q, %k, %k)"))


@pytest.mark.parametrize("narrow", ["s8", "f16"])
def test_an_f64_product_of_a_narrow_factor_compiles(narrow):
    function = compiled(f"%x: {narrow}[40, 64], %w: f64[64, 32]{{ba}}", "%y = matmul(%x, %w) : f64")
    assert all(kernel.compile().asm["cubin"] for kernel in kernels_for(function, 90))
    check(function)


def test_attention_under_an_f64_mask_still_gives_f32():
    check(compiled("%x: f32[1, 1, 5, 16], %mask: f64[5, 5]", "%y = attention(%x, %x, %x, %mask) |> softmax(axis = 3)"))
