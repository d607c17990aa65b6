import random

import pytest
import torch
from support import DEVICE, assert_matches, assert_same, check, compiled, randn, tensor

import dnnc
from dnnc import ops


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((19, 37), (37, 70)),
        ((1, 1), (1, 1)),
        ((2, 3, 5, 8), (8, 4)),
        ((5, 8), (3, 8, 4)),
        ((2, 1, 5, 8), (3, 8, 1)),
        ((8,), (2, 8, 3)),
        ((2, 3, 8), (8,)),
        ((8,), (8,)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
    ],
)
def test_against_pytorch(a, b):
    assert_matches(ops.matmul, torch.matmul, randn(*a), randn(*b), atol=1e-5)


def test_inner_product():
    assert_matches(
        ops.inner_product, lambda x, w: x.flatten(1) @ w.flatten(1).T, randn(5, 3, 4), randn(7, 3, 4), atol=1e-5
    )


@pytest.mark.parametrize(
    "types",
    [
        "f16 f16",
        "bf16 bf16",
        "f64 f64",
        "f16 bf16",
        "f8_e4m3 f8_e5m2",
        "bf16 s8",
        "f16 u4",
        "s8 s8",
        "u8 u8",
        "s4 bool",
    ],
)
@pytest.mark.parametrize("draw", range(3))
def test_operand_types_under_any_config(types, draw, choose):
    choose(lambda legal: random.Random(draw).choice(legal))
    a, b = types.split()
    check(
        compiled(f"%a: {a}[M, 602], %b: {b}[602, 70]{{ba}}", f"%y = matmul(%a, %b) : {'f32' if 'f' in a else 's32'}"),
        M=33,
    )


def test_f32_means_f32_and_tf32_rounds_to_nearest():
    one = tensor([[1]])
    assert ops.matmul(tensor([[1 + 2**-12]]), one).item() == 1 + 2**-12
    assert_same(ops.matmul(tensor([[1 + 2**-12], [1 + 3 * 2**-12]]), one, fpmath="tf32"), [[1], [1 + 2**-10]])


def test_a_16_bit_gradient():
    x, w = (randn(*shape, dtype=torch.bfloat16).requires_grad_() for shape in [(40, 24), (24, 8)])
    ours = torch.autograd.grad(
        compiled("%x: bf16[B, 24], %w: bf16[24, 8]", "%y = matmul(%x, %w) |> tanh()")(x, w).sum(), [x, w]
    )
    theirs = torch.autograd.grad((x.float() @ w.float()).tanh().sum(), [x, w])
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.03)


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        ("%p = exp(%x) %y = matmul(%p, %w) |> add(%x) |> gelu_tanh() |> quantize(0.1) : s8", 1),
        ("%t = transpose(%w, order = [1, 0]) %g = matmul(%x, %t) |> swish() %y = matmul(%x, %w) |> mul(%g)", 1),
        ("%h = matmul(%x, %w) %a = slice(%h, axis = 2, stop = 12) %y = slice(%h, axis = 2, start = 12) |> mul(%a)", 1),
        ("%y = matmul(%x, %w) |> relu() |> matmul(%w)", 2),
        ("%y = matmul(%x, %w) |> softmax(axis = -1)", 2),
        ("%y = softmax(%x, axis = -1) |> matmul(%w)", 2),
        ("%y = matmul(%x, %w) |> pad(before = [0, 0, 9], after = [0, 0, 0])", 2),
    ],
)
def test_fusion(body, kernels):
    function = compiled("%x: f32[B, 5, 24], %w: f32[24, 24]", body)
    check(function, B=3)
    assert len(function.kernels) == kernels


def test_a_long_depth_is_split():
    function = compiled("%a: f16[8, 4099], %b: f16[4099, 24]", "%y = matmul(%a, %b) |> relu()")
    check(function)
    assert [kernel.name for kernel in function.kernels] == ["f_contraction_partial", "f_contraction_finish"]


def test_mistakes():
    with pytest.raises(dnnc.Error, match=r"cannot multiply \[2, 3\] by \[2, 3\]"):
        ops.matmul(randn(2, 3), randn(2, 3))
    with pytest.raises(dnnc.Error, match="at most 8 bits"):
        ops.matmul(*torch.ones(2, 2, 2, dtype=torch.int32, device=DEVICE))
