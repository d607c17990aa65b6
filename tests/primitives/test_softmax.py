import math

import pytest
import torch
from support import INF, NAN, assert_matches, assert_same, compiled, randn, tensor

from dnnc import ops


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "axis"), [((5, 33), -1), ((33, 5), 0), ((2, 7, 3, 4), 1), ((9,), 0), ((3, 1), 1)])
def test_against_pytorch(name, shape, axis):
    assert_matches(lambda x: getattr(ops, name)(x, axis), lambda x: getattr(x, name)(axis), randn(*shape) * 5)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_backward_ops(name):
    x, dy = randn(6, 20).requires_grad_(), randn(6, 20)
    y = getattr(x, name)(0)
    torch.testing.assert_close(getattr(ops, f"{name}_backward")(y.detach(), dy, 0), torch.autograd.grad(y, x, dy)[0])


def test_special_rows():
    x = tensor([[-INF] * 3, [0, NAN, 1], [0, INF, 1], [-INF, 3, 3]])
    assert_same(ops.softmax(x, 1), [[NAN] * 3] * 3 + [[0, 0.5, 0.5]])
    assert_same(ops.softmax(x, 1, inf_as_zero=True)[:2], [[0] * 3, [NAN] * 3])
    assert ops.log_softmax(x, 1)[:3].isnan().all()


def test_large_offsets():
    torch.testing.assert_close(ops.log_softmax(tensor([-1e7] * 3), 0), tensor([-math.log(3)] * 3))
    scaled = compiled("%x: f32[2]", "%y = mul(%x, 0.3) |> softmax(axis = 0)")
    assert_same(scaled(tensor([1.234567e30] * 2)), [0.5, 0.5])


def test_empty():
    assert ops.softmax(randn(4, 0), 1).shape == (4, 0)
    assert ops.softmax.kernels == []


def test_a_broadcast_cotangent():
    x = randn(3, 8).requires_grad_()
    ops.softmax(x, 1).sum().backward()
    torch.testing.assert_close(x.grad, torch.zeros_like(x))


def test_the_gradient_reads_only_the_result():
    x = randn(4, 16, dtype=torch.half).requires_grad_()
    y = ops.softmax(x, 1)
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors] == [y.data_ptr()]
    assert torch.autograd.grad(y, x, y)[0].dtype == torch.half
