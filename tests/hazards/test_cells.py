"""Ops that state their own gradients, inside a cell."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, check, randn

import dnnc


class Cell(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x, h):
        return self.step(x, h)


def attend(x, w):
    return F.scaled_dot_product_attention(x, x * w, x)


LAYERS = {
    "conv": (lambda x, w: F.conv1d(x, w, padding=1), (4, 6), (4, 4, 3)),
    "conv 2d in groups": (lambda x, w: F.conv2d(x, w, padding=1, groups=2), (4, 2, 3), (4, 2, 3, 3)),
    "down and up": (lambda x, w: F.conv_transpose1d(F.conv1d(x, w, stride=2), w, stride=2), (4, 6), (3, 4, 2)),
    "depthwise": (lambda x, w: F.conv1d(x, w, padding=1, groups=4), (4, 6), (4, 1, 3)),
    "attention": (attend, (2, 4, 8), (8,)),
    "a softmax of merged rows": (lambda x, w: (x * w).reshape(-1, 6).softmax(1).reshape(x.shape), (4, 6), (6,)),
    "a norm and a product": (lambda x, w: F.layer_norm(x, [6], w[0]) @ w, (4, 6), (6, 6)),
}


def assert_like_a_loop(step, shape, weight_shape, batch):
    def ours(xs, h, w):
        with dnnc.interpret():
            return dnnc.nn.Recurrent(Cell(lambda x, h: step(x, h, w)))(xs, h)[0]

    def theirs(xs, h, w):
        return torch.stack([h := step(x, h, w) for x in xs])

    assert_matches(ours, theirs, randn(2, batch, *shape), randn(batch, *shape), randn(*weight_shape) / 3, atol=2e-5)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch", [1, 3])
def test_of_the_state(name, batch):
    layer, *shapes = LAYERS[name]
    assert_like_a_loop(lambda x, h, w: layer(h, w) + x, *shapes, batch)


@pytest.mark.parametrize("name", LAYERS)
def test_of_the_input(name):
    layer, *shapes = LAYERS[name]
    assert_like_a_loop(lambda x, h, w: layer(x, w) * h, *shapes, 3)


def test_a_lookup_in_a_softmax_of_the_input():
    order = torch.tensor([2, 0, 0, 1], device=DEVICE)
    assert_like_a_loop(lambda x, h, w: x.softmax(1)[:, order] * h + w, (4,), (4,), 3)


def test_a_state_as_the_weights_of_a_convolution_mixes_the_rows():
    with pytest.raises(dnnc.Error, match="rows of the batch apart"):
        assert_like_a_loop(lambda x, h, w: F.conv1d(x, h, padding=1) + h, (3, 3), (1,), 3)


@pytest.mark.parametrize("update", ["add(%h, %sum)", "tanh(%h) |> add(%sum)"])
def test_triton_takes_no_state_for_an_accumulator(update):
    """It would sum each thread's share over all the steps, and leave the state as it began until the end."""
    text = f"""
    func @cell(%x: f32[N, 64, 8], %h: f32[N, 64]) {{
      %sum = reshape(%h, shape = [N, 64, 1]) |> add(%x) |> sin() |> reduce(kind = sum, axes = [2], keep_dims = false)
      %next = {update}
      return %next, %h
    }}
    func @main(%xs: f32[T, N, 64, 8]) {{
      %zeros = broadcast(0.0, shape = [N, 64])
      %ys, %h = scan(@cell, inputs = [%xs], state = [%zeros])
      return %ys, %h
    }}"""
    function = dnnc.compile(dnnc.parse(text))
    check(function, T=3, N=16)
    assert "efficient_layout" not in function.kernels[-1].compile().asm["ttgir"]
