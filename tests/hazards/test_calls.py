"""Misuse through each interface ends in the right result or an error."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, compiled, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import dnnc
from dnnc import ops
from dnnc.frontends.backend import backend


class Squaring(torch.nn.Module):
    def forward(self, x, h):
        return x * x + h * 0


def recurrent():
    layer = dnnc.nn.Recurrent(Squaring())
    return lambda x: layer(x, torch.zeros_like(x[0]))[0]


SQUARES = {
    "compile": lambda: compiled("%x: f32[2, 3, 4]", "%y = square(%x)"),
    "ops": lambda: ops.square,
    "jit": lambda: dnnc.jit(lambda x: x * x),
    "nn": recurrent,
    "backend": lambda: torch.compile(lambda x: x * x, backend=backend),
}


@pytest.fixture(params=SQUARES)
def square(request, kernels_and_no_earlier_graphs):
    return SQUARES[request.param]()


@pytest.fixture
def x():
    return randn(2, 3, 4).requires_grad_()


def test_a_gradient_without_memory_or_with_a_lazy_sign(square, x):
    assert_same(torch.autograd.grad(square(x).sgn().sum(), x)[0], torch.zeros_like(x))
    assert_same(torch.autograd.grad(square(x), x, torch.ones_like(x)._neg_view())[0], -2 * x.detach())


def test_a_sparse_gradient(x):
    rows = torch.tensor([1], device=x.device)
    ours, theirs = (F.embedding(rows, f(x.view(6, 4)), sparse=f is ops.square) for f in (ops.square, torch.square))
    assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


def test_a_saved_tensor_that_changed_behind_autograds_back(square):
    changes = {
        "was traced for": lambda x: setattr(x, "data", x.data.half()),
        "no memory": lambda x: x.untyped_storage().resize_(0),
        "inplace operation": lambda x: x.detach().add_(1),
    }
    for message, change in changes.items():
        x = randn(2, 3, 4).requires_grad_()
        torch.autograd.grad(square(x), x, torch.ones_like(x))
        y, cotangent = square(x), torch.ones_like(x)
        change(x)
        with pytest.raises((dnnc.Error, RuntimeError), match=message):
            y.backward(cotangent)


def test_hooks_that_hand_back_another_dtype(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda x: x):
        y = ops.square(x)
    with pytest.raises(dnnc.Error, match="was traced for"):
        y.sum().backward()


def test_second_derivatives(square, x):
    with pytest.raises((dnnc.Error, RuntimeError), match=r"second derivatives|double backward|donated buffers"):
        torch.autograd.grad(torch.autograd.grad(square(x).sum(), x, create_graph=True)[0].sum(), x)


def test_a_batch_of_gradients(x):
    with pytest.raises(dnnc.Error, match="no memory of its own"):
        torch.autograd.grad(ops.square(x), x, randn(5, *x.shape), is_grads_batched=True)


def under_fake_tensors(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["compile", "jit"])
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: torch.jit.trace(f, x),
        lambda f, x: make_fx(f)(x),
        lambda f, x: torch.func.functionalize(lambda z: z + f(x))(x),
        under_fake_tensors,
    ],
)
@pytest.mark.parametrize("is_warm", [False, True])
def test_tracers_that_cannot_see_the_kernels(name, trace, is_warm):
    square = SQUARES[name]()
    if is_warm:
        square(randn(2, 3, 4))
    with pytest.raises(dnnc.Error, match=r"torch\.jit\.trace|torch\.func"):
        trace(lambda x: square(x), randn(2, 3, 4))


@pytest.mark.parametrize("name", ["compile", "ops", "jit"])
def test_a_wrong_out(name):
    square, x = SQUARES[name](), randn(2, 3, 4)
    square(x, out=torch.empty_like(x))
    for out in (x.double(), x.int(), x[:1], x.view(6, 4), x.to("meta"), x[:1].expand_as(x), x._neg_view(), [x, x]):
        with pytest.raises(dnnc.Error, match="out="):
            square(x, out=out)


def test_outs_may_interleave_but_not_overlap():
    function = compiled("%x: f32[6]", "%a = add(%x, 1) %b = add(%x, 2)", "%a, %b")
    x, memory = randn(6), randn(16)
    function(x, out=(memory[:12:2], memory[1:12:2]))
    assert_same(memory[:12], torch.stack([x + 1, x + 2], 1).flatten())
    with pytest.raises(dnnc.Error, match="same memory"):
        function(x, out=(memory[:12:2], memory[4::2]))


def test_one_out_for_two_results_under_dynamo(kernels_and_no_earlier_graphs):
    function = compiled("%x: f32[6]", "%a = add(%x, 1) %b = add(%x, 2)", "%a, %b")
    with pytest.raises(dnnc.Error, match="same memory"):
        torch.compile(lambda x, out: function(x, out=(out, out)), backend="eager")(randn(6), randn(6))


def test_a_storage_that_is_too_short():
    x = randn(77, 3)
    x.untyped_storage().resize_(x.nbytes - 4)
    with pytest.raises(dnnc.Error, match="past the end of its storage"):
        ops.relu(x)


def test_a_stated_type_of_another_shape():
    with pytest.raises(dnnc.Error, match=r"needs shape \[400\]"):
        ops.relu(dnnc.Typed(randn(2), "f32[400]"))


def test_numpys_zeros_are_told_apart():
    x = randn(1).abs()
    assert [ops.mul(x, zero).signbit().item() for zero in torch.tensor([0.0, -0.0]).numpy()] == [False, True]


@pytest.mark.parametrize("kind", [dnnc.nn.LSTM, lambda *sizes: dnnc.nn.Recurrent(torch.nn.LSTMCell(*sizes))])
def test_a_layer_given_the_wrong_tensors(kind):
    x, layer = randn(2, 3, 4), kind(4, 5).to(randn().device)
    h = randn(*[1] * isinstance(layer, dnnc.nn.LSTM), 3, 5)
    for wrong, state in [(x.cfloat(), h), (x[..., :3], h), (x[:, :2], h), (x, h[..., :4]), (x, h.to("meta"))]:
        with dnnc.interpret(), pytest.raises((dnnc.Error, RuntimeError)):  # a cell's own checks are PyTorch's
            layer(wrong, (state, state))
