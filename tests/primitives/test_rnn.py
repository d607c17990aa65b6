import pytest
import torch
from support import DEVICE, NAN, assert_matches, assert_same, randn, tensor

import dnnc
from dnnc import ops

STEPS, BATCH, WIDTH = 3, 2, 5


def pytorch_layer(kind, gate_order, x, w_layer, w_iter, bias, *states, **options):
    """One layer of torch.nn, from oneDNN's shapes and gate order."""

    def rows(w):
        return w[0, 0][..., gate_order, :].flatten(-2).movedim(-1, 0)

    weights = {"weight_ih_l0": rows(w_layer), "weight_hh_l0": rows(w_iter), "bias_ih_l0": rows(bias)}
    weights["bias_hh_l0"] = torch.zeros_like(weights["bias_ih_l0"])
    layer = kind(WIDTH, WIDTH, device=DEVICE, dtype=torch.double)
    initial = tuple(state[0] for state in states) if len(states) > 1 else states[0][0]
    with torch.backends.cudnn.flags(enabled=False):
        return torch.func.functional_call(layer, weights | options, (x, initial))[0]


def tensors(gates, bias_rows, states):
    weights = (randn(1, 1, WIDTH, gates, WIDTH) / 2 for _ in range(2))
    return randn(STEPS, BATCH, WIDTH), *weights, randn(1, 1, bias_rows, WIDTH), *randn(states, 1, 1, BATCH, WIDTH)


def test_rnn():
    assert_matches(lambda *a: ops.rnn(*a)[0], lambda *a: pytorch_layer(torch.nn.RNN, [0], *a), *tensors(1, 1, 1))


def test_lstm():
    assert_matches(
        lambda *a: ops.lstm(*a)[0], lambda *a: pytorch_layer(torch.nn.LSTM, [0, 1, 2, 3], *a), *tensors(4, 4, 2)
    )


def test_linear_before_reset_gru():
    def theirs(x, w_layer, w_iter, bias, h0):
        recurrent_bias = torch.nn.functional.pad(bias[0, 0, 3], (2 * WIDTH, 0))
        return pytorch_layer(torch.nn.GRU, [1, 0, 2], x, w_layer, w_iter, bias, h0, bias_hh_l0=recurrent_bias)

    assert_matches(lambda *a: ops.gru(*a, linear_before_reset=True)[0], theirs, *tensors(3, 4, 1))


def test_peephole_and_projection():
    def theirs(x, w_layer, w_iter, peephole, projection):
        h, c, ys = x.new_zeros(BATCH, 3), x.new_zeros(BATCH, WIDTH), []
        for step in x:
            i, f, g, o = torch.einsum("ni,igh->gnh", step, w_layer[0, 0]) + torch.einsum("ni,igh->gnh", h, w_iter[0, 0])
            c = (f + peephole[0, 0, 1] * c).sigmoid() * c + (i + peephole[0, 0, 0] * c).sigmoid() * g.tanh()
            ys.append(h := ((o + peephole[0, 0, 2] * c).sigmoid() * c.tanh()) @ projection[0, 0])
        return torch.stack(ys)

    def ours(x, w_layer, w_iter, peephole, projection):
        return ops.lstm(x, w_layer, w_iter, peephole=peephole, projection=projection)[0]

    x, w_layer, w_iter, *_ = tensors(4, 4, 1)
    assert_matches(ours, theirs, x, w_layer, w_iter[:, :, :3], randn(1, 1, 3, WIDTH), randn(1, 1, WIDTH, 3))


def test_gru_variants():
    x, w, bias = tensor([[[0]]]), torch.zeros(1, 1, 1, 3, 1, device=DEVICE), tensor([0, 0, 1, 0]).view(1, 1, 4, 1)
    assert ops.gru(x, w, w, bias[:, :, :3])[0].item() == pytest.approx(0.380797)
    assert ops.gru(x, w, w, bias.roll(1, 2), linear_before_reset=True)[0].item() == pytest.approx(0.231059, abs=1e-6)
    assert ops.gru(x, w, w, bias[:, :, :3], attention=x + 1)[0].item() == pytest.approx(0.761594)


def unit_rnn(x, layers=1, **options):
    ones = torch.ones(layers, 2, 1, 1, 1, device=DEVICE, requires_grad=True)
    return *ops.rnn(x[..., None], ones, ones, activation="relu", direction="bidirectional_concat", **options), ones


def test_unequal_lengths():
    y, h, weights = unit_rnn(tensor([[1, 1], [2, 2], [NAN, 3]]), lengths=tensor([2, 3], torch.int32))
    assert_same(y.permute(2, 1, 0), [[[1, 3, 0], [1, 3, 6]], [[3, 2, 0], [6, 5, 3]]])
    assert_same(h.flatten(), [3, 6, 3, 6])
    assert torch.autograd.grad(y.sum(), weights)[0].isfinite().all()


def test_each_direction_is_its_own_stack():
    assert_same(unit_rnn(tensor([[1], [2]]), layers=2)[0][:, 0], [[1, 5], [4, 2]])


def test_final_states_keep_their_dtypes():
    x, w_layer, w_iter, *_ = (x.half() for x in tensors(4, 4, 1))
    assert [result.dtype for result in ops.lstm(x, w_layer, w_iter)] == [torch.half, torch.half, torch.float]
    assert ops.lstm(x[:, :0], w_layer, w_iter)[0].shape == (STEPS, 0, WIDTH)


@pytest.mark.parametrize("incoming", [3, 7])
def test_a_single_step_may_start_from_another_width(incoming):
    x, w_layer, _, bias, _, c0 = tensors(4, 4, 2)
    w_iter, h0 = randn(1, 1, incoming, 4, WIDTH), randn(1, 1, BATCH, incoming)

    def theirs(x, w_layer, w_iter, bias, h0, c0):
        total = torch.einsum("ni,igh->gnh", torch.cat([x[0], h0[0, 0]], 1), torch.cat([w_layer, w_iter], 2)[0, 0])
        i, f, g, o = total + bias[0, 0, :, None]
        return o.sigmoid() * (f.sigmoid() * c0 + i.sigmoid() * g.tanh()).tanh()

    assert_matches(lambda *a: ops.lstm(*a)[1], theirs, x[:1], w_layer, w_iter, bias, h0, c0)
    with pytest.raises(dnnc.Error, match=r"h0 must be \[1, 1, 2, 5\]"):
        ops.lstm(x, w_layer, w_iter, bias, h0, c0)


def test_mistakes():
    x, w_layer, w_iter, bias, _ = tensors(4, 3, 1)
    with pytest.raises(dnnc.Error, match=r"bias must be \[1, 1, 4, 5\], not \[1, 1, 3, 5\]"):
        ops.lstm(x, w_layer, w_iter, bias)
    with pytest.raises(dnnc.Error, match=r"w_layer must be \[1, 2, 5, 4, 5\]"):
        ops.lstm(x, w_layer, w_iter, direction="bidirectional_sum")


@pytest.mark.gpu
def test_a_long_sequence():
    assert unit_rnn(torch.ones(65536, 1, device=DEVICE))[1].flatten().tolist() == [65536] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.half, 3e-3), (torch.float, 1e-5)])
@pytest.mark.parametrize(("batch", "hidden"), [(33, 392), (300, 128), (8, 2048)])
def test_real_sizes(batch, hidden, dtype, tolerance):
    def run(x, w):
        y = ops.lstm(x, w[:1], w[1:])[0]
        return y, *torch.autograd.grad(y, [x, w], torch.ones_like(y))

    x, w = randn(20, batch, hidden, dtype=dtype), (randn(2, 1, hidden, 4, hidden) / hidden**0.5).to(dtype)
    first = run(x.requires_grad_(), w.requires_grad_())
    assert all(torch.equal(a, b) for _ in range(10) for a, b in zip(run(x, w), first, strict=True))
    layer = torch.nn.LSTM(hidden, hidden, bias=False, device=DEVICE, dtype=torch.double)
    x, w = (leaf.detach().double().requires_grad_() for leaf in (x, w))
    with torch.backends.cudnn.flags(enabled=False):
        y = torch.func.functional_call(
            layer, {"weight_ih_l0": w[0, 0].flatten(1).T, "weight_hh_l0": w[1, 0].flatten(1).T}, x
        )[0]
    for got, expected in zip(first, (y, *torch.autograd.grad(y.sum(), [x, w])), strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm()
