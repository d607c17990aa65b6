import pytest
import torch
from support import assert_matches, assert_same, compiled, randn

import dnnc
from dnnc import ops


def test_only_some_results_and_inputs_take_part():
    body = "%a = mul(%x, %w) %b = log(%x) %c = reduce(%x, kind = argmax, axes = [0])"
    x, w = randn(5).requires_grad_(), randn(5)
    a, b, c = compiled("%x: f32[5], %w: f32[5]", body, "%a, %b, %c")(x, w)
    assert [a.requires_grad, b.requires_grad, c.requires_grad] == [True, True, False]
    a.sum().backward()
    assert_same(x.grad, w)


def test_a_gradient_has_its_values_dtype_and_layout():
    x = randn(2, 5, 3, 4, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last).requires_grad_()
    (gradient,) = torch.autograd.grad(ops.tanh(x, dtype="f32", layout="nchw").sum(), x)
    assert (gradient.dtype, gradient.stride()) == (x.dtype, x.stride())


def test_a_blocked_gradient_has_zeros_in_its_padding():
    x = randn(2, 1, 4).requires_grad_()
    compiled("%x: f32[2, 3]{aB4b}", "%y = mul(%x, 2)")(x).sum().backward()
    assert_same(x.grad, [[[2, 2, 2, 0]]] * 2)


def test_empty_tensors():
    assert_matches(ops.mul, torch.mul, randn(0, 3), randn(3))


@pytest.mark.parametrize(
    ("size", "function"),
    [
        (0, lambda x: ops.concat(x, x.new_ones(1, 1, 2), axis=2)),
        (0, lambda x: ops.pad(x, [0, 0, 1], [0, 0, 1])),
        (0, lambda x: ops.gather(x, x.new_zeros(1, 1, 2).long(), 2)),
        (0, lambda x: ops.pool(x, "avg_include_padding", 2, padding=1)),
        (1, lambda x: ops.pool(x, "max", 1, stride=3, padding=1)),
    ],
)
def test_an_operand_of_which_no_element_is_read_gets_zeros(size, function):
    x = randn(1, 1, size).requires_grad_()
    assert_same(torch.autograd.grad(function(x).sum(), x)[0], torch.zeros_like(x))


def test_statistics_are_saved_and_elementwise_values_are_not():
    x = randn(4, 32).requires_grad_()
    y = compiled("%x: f32[4, 32]", "%y = sin(%x) |> softmax(axis = 1) |> exp()")(x)
    assert sorted(saved.numel() for saved in y.grad_fn.saved_tensors) == [4, 4, 128]


def test_a_tensor_changed_before_the_backward_pass():
    x = randn(3).requires_grad_() * 1
    y = ops.square(x)
    with torch.no_grad():
        ops.relu(x, out=x)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_second_derivatives_are_refused():
    x = randn(3).requires_grad_()
    with pytest.raises(dnnc.Error, match="second derivatives"):
        torch.autograd.grad(ops.square(x).sum(), x, create_graph=True)


def test_no_grad_and_inference_mode():
    x = randn(3).requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = ops.square(x)
            assert not ops.relu(y, out=y).requires_grad
    assert ops.square(x).requires_grad
