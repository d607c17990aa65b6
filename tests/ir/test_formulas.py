import pytest
import torch
from support import assert_same, compiled, program, randn

import dnnc


@pytest.mark.parametrize(
    "formula", ["B * S", "(S -1) / 2 + 1", "-S + 9", "S % 3 * B", "S / 2 % B", "2 * 3", "B * S / B", "(-3) / S + 4"]
)
def test_arithmetic_on_dims_is_a_size_and_a_number(formula):
    function = compiled("%x: f32[B, S]", f"%y = iota([({formula})], 0) |> add(({formula})) : s64")
    assert dnnc.parse(function.text).entry == function.function
    size = eval(formula.replace("/", "//"), {"B": 2, "S": 7})
    assert_same(function(randn(2, 7)), torch.arange(size) + size)


def test_such_a_shape_stays_an_argument_of_the_kernel():
    function = compiled("%x: f32[B, 3, S, 2]", "%y = reshape(%x, [(B * 3), (2 * S)]) |> div((S))")
    sources = set()
    for x in randn(2, 3, 4, 2), randn(2, 3, 3, 2):
        torch.testing.assert_close(function(x), x.view(6, -1) / x.shape[2])
        sources.add(function.kernels[0].source)
    assert len(sources) == 1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("C + 1", "unknown dim 'C'"),
        ("B / 0", "only by 1 or more"),
        ("B 2", r"expected .*'\+'"),
        ("4 / (B - 2)", "by 0"),
    ],
)
def test_mistakes(formula, message):
    with pytest.raises(dnnc.Error, match=message):
        dnnc.compile(dnnc.parse(program("%x: f32[B]", f"%y = slice(%x, 0, 1) |> add(({formula}))")))(randn(2))


def test_a_scan_takes_a_length_that_is_a_formula():
    module = dnnc.parse("""
    func @cell(%x: f32[1, 1], %h: f32[1, 1]) { %next = add(%h, %x) return %next }
    func @main(%x: f32[T, 1, 1], %h: f32[1, 1]) {
      %ones = broadcast(1, [(T / 2 + 1), 1, 1]) : f32
      %y = scan(@cell, inputs = [%ones], state = [%h])
      return %y
    }""")
    assert_same(dnnc.compile(module)(randn(5, 1, 1), randn(1, 1) * 0).flatten(), [1, 2, 3])
