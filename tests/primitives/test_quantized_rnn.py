"""Layers of bytes against a float64 loop that rounds wherever data is stored."""

import pytest
import torch
from support import DEVICE, assert_same, randn, tensor

import dnnc
from dnnc import ops

STEPS, BATCH, WIDTH, SCALE = 4, 3, 6, 1 / 70
DATA = [(torch.uint8, 100), (torch.int8, -5), (torch.int8, None), (torch.uint8, None)]


def integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype).to(DEVICE)


class Problem:
    def __init__(self, gates, dtype, zero_point, per_gate, layers=1):
        self.dtype, self.zero_point = dtype, zero_point or 0
        self.x = integers(dtype, STEPS, BATCH, WIDTH)
        self.weights = [integers(torch.int8, layers, 1, WIDTH, gates, WIDTH) for _ in range(2)]
        self.bias = randn(layers, 1, gates, WIDTH)
        self.weight_scale = (1 + randn(*[gates, WIDTH] * per_gate).abs()) / 300
        self.options = {"data_scale": SCALE, "data_zero_point": zero_point, "weight_scale": self.weight_scale}

    def stored(self, value):
        limits = torch.iinfo(self.dtype)
        return (value / SCALE + self.zero_point).round().clamp(limits.min, limits.max).to(self.dtype)

    def value(self, stored):
        return (stored.double() - self.zero_point) * SCALE

    def rounded(self, value):
        return self.value(self.stored(value))

    def products(self, data, which, layer=0):
        return torch.einsum("ni,igh->gnh", data, self.weights[which][layer, 0] * self.weight_scale.double())


def test_rnn():
    p = Problem(1, torch.uint8, 100, per_gate=True)
    hs = [torch.zeros_like(p.value(p.x[0]))]
    for x in p.value(p.x):
        hs.append(p.rounded((p.products(x, 0) + p.products(hs[-1], 1) + p.bias[0, 0, :, None])[0].tanh()))
    assert_same(ops.rnn(p.x, *p.weights, p.bias, **p.options)[0], p.stored(torch.stack(hs[1:])))


@pytest.mark.parametrize(("dtype", "zero_point"), DATA)
@pytest.mark.parametrize("is_projected", [False, True])
def test_lstm(dtype, zero_point, is_projected):
    p = Problem(4, dtype, zero_point, per_gate=is_projected, layers=2)
    projection, projection_scale = integers(torch.int8, 2, 1, WIDTH, WIDTH), (1 + randn(WIDTH).abs()) / 200
    xs = p.value(p.x)
    for layer in range(2):
        h, c, ys = torch.zeros_like(xs[0]), 0, []
        for x in xs:
            i, f, g, o = p.products(x, 0, layer) + p.products(h, 1, layer) + p.bias[layer, 0, :, None]
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = p.rounded(o.sigmoid() * c.tanh())
            ys.append(h := p.rounded(h @ (projection[layer, 0] * projection_scale.double())) if is_projected else h)
        xs = torch.stack(ys)
    extra = {"projection": projection, "projection_scale": projection_scale} if is_projected else {}
    y, last_h, last_c = ops.lstm(p.x, *p.weights, p.bias, **p.options, **extra)
    assert (y.dtype, last_h.dtype, last_c.dtype) == (dtype, dtype, torch.float)
    assert_same(y, p.stored(xs))
    assert_same(last_h[1, 0], p.stored(h))
    torch.testing.assert_close(last_c[1, 0], c.float())


@pytest.mark.parametrize(("dtype", "zero_point"), DATA)
@pytest.mark.parametrize("has_float_state", [False, True])
def test_gru(dtype, zero_point, has_float_state):
    p = Problem(3, dtype, zero_point, per_gate=has_float_state)
    first = randn(1, 1, BATCH, WIDTH)
    h, ys = p.rounded(first[0, 0].double()), []
    for x in p.value(p.x):
        from_x = p.products(x, 0) + p.bias[0, 0, :, None]
        update, reset, _ = (from_x + p.products(h, 1)).sigmoid()
        candidate = (from_x + p.products(p.rounded(reset * h), 1))[2].tanh()
        ys.append(h := p.rounded(update * h + (1 - update) * candidate))
    y, last = ops.gru(p.x, *p.weights, p.bias, first if has_float_state else p.stored(first.double()), **p.options)
    assert_same(y, p.stored(torch.stack(ys)))
    torch.testing.assert_close(last[0, 0], h.float() if has_float_state else p.stored(h))


def test_both_directions_with_lengths():
    p, lengths = Problem(3, torch.uint8, 100, per_gate=True), tensor([4, 2, 0], torch.int32)
    twice = [torch.cat([w, w], 1) for w in p.weights]
    both = ops.gru(p.x, *twice, direction="bidirectional_concat", lengths=lengths, **p.options)[0]
    backwards = ops.gru(p.x[:2].flip(0), *p.weights, **p.options)[0].flip(0)
    assert_same(both[:2, 1, WIDTH:], backwards[:, 1])
    assert not both[2:, 1:].any()
    summed = ops.gru(p.x, *twice, direction="bidirectional_sum", lengths=lengths, **p.options, dtype=torch.int32)[0]
    assert_same(summed, both[..., :WIDTH].int() + both[..., WIDTH:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"data_scale": None}, "s8 or u8 with a data_scale"),
        (lambda: {"data_scale": randn(2)}, "must be scalars"),
        (lambda: {"weight_scale": randn(WIDTH)}, r"w_layer must be s8, and have a scale of shape \[\] or \[4, 6\]"),
        (lambda: {"projection": integers(torch.int8, 1, 1, WIDTH, WIDTH)}, "projection must be s8, and have a scale"),
        (lambda: {"c0": integers(torch.uint8, 1, 1, BATCH, WIDTH)}, "c0 must be floats"),
        (lambda: {"x": randn(STEPS, BATCH, WIDTH), "data_scale": None}, "w_layer must be floats too"),
    ],
)
def test_mistakes(changes, message):
    p = Problem(4, torch.uint8, None, per_gate=False)
    with pytest.raises(dnnc.Error, match=message):
        ops.lstm(**{"x": p.x, "w_layer": p.weights[0], "w_iter": p.weights[1]} | p.options | changes())
