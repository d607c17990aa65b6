import pytest
import torch
from support import NAN, compiled, inputs_for

from dnnc.api.reference import errors_against_float64


@pytest.mark.parametrize(
    ("tensor", "body", "spoil"),
    [
        ("f32", "%y = exp(%x)", lambda y: y[7].mul_(1.005)),
        ("f32", "%y = exp(%x)", lambda y: y[7].fill_(NAN)),
        ("f64", "%y = exp(%x)", lambda y: y[7].mul_(1 + 1e-9)),
        ("f16", "%y = exp(%x)", lambda y: y[7].mul_(1.01)),
        ("s32", "%y = abs(%x)", lambda y: y[7].add_(1)),
        ("f32", "%y = quantize(%x, 0.1) : s8", lambda y: y[7].add_(2)),
        ("f32", "%y = quantize(%x, 0.1) : s8", lambda y: y[:50].add_(1)),
    ],
)
def test_a_wrong_result_fails(tensor, body, spoil):
    function = compiled(f"%x: {tensor}[1000]", body)
    tensors = inputs_for(function)
    y = function(*tensors)
    assert errors_against_float64(function, tensors, y)[0] <= 1
    spoil(y)
    assert errors_against_float64(function, tensors, y)[0] > 1


def test_random_inputs_are_seeded():
    function = compiled("%x: bf16[9]", "%y = abs(%x)")
    assert torch.equal(*inputs_for(function, 1), *inputs_for(function, 1))
    assert not torch.equal(*inputs_for(function, 1), *inputs_for(function, 2))


def test_a_result_that_cancels_to_zero():
    body = "%mean = reduce(%x, kind = mean, axes = [1]) %y = sub(%x, %mean) |> reduce(kind = sum, axes = [1])"
    function = compiled("%x: f32[64, 64]", body)
    y = function(*(tensors := inputs_for(function)))
    assert errors_against_float64(function, tensors, y)[0] <= 1
    assert errors_against_float64(function, tensors, y + 1e-4)[0] > 1


def test_a_product_spreads_a_tie_but_may_not_skip_the_rounding():
    function = compiled("%x: f32[8, 64], %w: bf16[64, 64]", "%z = div(%x, 3) : bf16  %y = matmul(%z, %w) : f32")
    x, w = inputs_for(function)
    x[0, 0] = 3 * (1 + 2**-8) + 2**-22
    up, down = (x.double() / 3).bfloat16(), (x.double() / 3).bfloat16()
    up[0, 0], down[0, 0] = 1 + 2**-7, 1
    errors = [errors_against_float64(function, (x, w), (z.double() @ w.double()).float())[0] for z in (up, down, x / 3)]
    assert [error <= 1 for error in errors] == [True, True, False]
