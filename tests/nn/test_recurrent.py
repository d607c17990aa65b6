"""Compiled cells against the same cells in a float64 Python loop on the CPU, gradients too."""

import copy
import pickle
import runpy

import pytest
import torch
from support import DEVICE, ROOT, randn
from torch import nn
from torch.utils import _pytree as pytree

import dnnc

STEPS, BATCH, INPUTS, HIDDEN = 4, 3, 5, 8
LayerNormLSTM = runpy.run_path(ROOT / "examples/layer_norm_lstm.py")["LayerNormLSTM"]


class Resetting(nn.Module):
    """A GRU whose state is cleared where an episode ends."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRUCell(INPUTS, HIDDEN)

    def forward(self, step, h):
        return self.gru(step["x"], torch.where(step["done"][:, None], 0, h))


class MinGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(INPUTS, 2 * HIDDEN)

    def forward(self, x, h):
        gate, candidate = self.linear(x).chunk(2, -1)
        return torch.lerp(h, candidate, gate.sigmoid())


class StateSpace(nn.Module):
    """Concatenated inputs, a categorical latent with a straight-through gradient, and several outputs."""

    def __init__(self):
        super().__init__()
        self.mix, self.prior = nn.Linear(INPUTS + 6, HIDDEN), nn.Linear(HIDDEN, 6)

    def forward(self, x, state):
        h = torch.tanh(self.mix(torch.cat([x, state["z"].flatten(1)], -1)) + state["h"])
        logits = self.prior(h).unflatten(1, (2, 3))
        p = logits.softmax(-1)
        z = (p == p.amax(-1, keepdim=True)).to(p.dtype) + p - p.detach()
        return (logits, h), {"z": z, "h": h}


class Fused(nn.Module):
    """The ops that nn.LSTMCell and nn.GRUCell dispatch on a GPU."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(INPUTS, HIDDEN), nn.GRUCell(HIDDEN, HIDDEN)

    def forward(self, x, state):
        if x.dtype == torch.double:
            h, c = self.lstm(x, state)
            return self.gru(h, state[0]), c

        def parts(cell, x, h, old):
            return x @ cell.weight_ih.T, h @ cell.weight_hh.T, old, cell.bias_ih, cell.bias_hh

        h, c, _ = torch.ops.aten._thnn_fused_lstm_cell(*parts(self.lstm, x, *state))
        return torch.ops.aten._thnn_fused_gru_cell(*parts(self.gru, h, state[0], state[0]))[0], c


def sequence(steps=STEPS, batch=BATCH):
    return randn(steps, batch, INPUTS)


def hidden(batch=BATCH):
    return randn(batch, HIDDEN)


def assert_like_its_loop(rnn, *arguments):
    def run(module, convert):
        given = pytree.tree_map(
            lambda x: convert(x).requires_grad_() if x.is_floating_point() else convert(x), arguments
        )
        results = pytree.tree_leaves(module(*given))
        loss = sum((y * y.detach().cos()).sum() for y in results)
        leaves = [*module.parameters(), *(x for x in pytree.tree_leaves(given) if x.requires_grad)]
        return [x.double().cpu() for x in (*results, *torch.autograd.grad(loss, leaves))]

    expected = run(copy.deepcopy(rnn).double(), lambda x: x.cpu().double() if x.is_floating_point() else x.cpu())
    with dnnc.interpret():
        got = run(rnn.to(DEVICE), torch.clone)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5)
    assert [kernel.config.schedule for kernel in rnn.kernels].count("recurrence") == 1


@pytest.mark.parametrize(
    "case",
    [
        lambda: (nn.RNNCell(INPUTS, HIDDEN), sequence(), hidden()),
        lambda: (nn.LSTMCell(INPUTS, HIDDEN), sequence(), (hidden(), hidden())),
        lambda: (LayerNormLSTM(INPUTS, HIDDEN), sequence(), (hidden(), hidden())),
        lambda: (Resetting(), {"x": sequence(), "done": randn(STEPS, BATCH) > 0.5}, hidden()),
        lambda: (MinGRU(), sequence(batch=1), hidden(1)),
        lambda: (Fused(), sequence(), (hidden(), hidden())),
    ],
)
def test_cells(case):
    cell, *arguments = case()
    assert_like_its_loop(dnnc.nn.Recurrent(cell), *arguments)


def test_outputs_batch_first_reverse_and_lengths():
    rnn = dnnc.nn.Recurrent(StateSpace(), batch_first=True, reverse=True, outputs=True)
    xs = sequence().transpose(0, 1)
    xs[1, 2:] = float("nan")
    assert_like_its_loop(rnn, xs, {"h": hidden(), "z": randn(BATCH, 2, 3)}, torch.tensor([4, 2, 0], device=DEVICE))


def test_one_tensor_given_as_two_states():
    rnn, xs, zeros = dnnc.nn.Recurrent(nn.LSTMCell(INPUTS, HIDDEN, device=DEVICE)), sequence(), hidden() * 0
    with dnnc.interpret():
        torch.testing.assert_close(rnn(xs, (zeros, zeros)), rnn(xs, (zeros, zeros.clone())))
        assert not torch.equal(*rnn(xs, (zeros, zeros))[1])


@pytest.mark.parametrize("cell", [nn.GRUCell(INPUTS, HIDDEN), StateSpace()])
def test_other_lengths_and_batches_find_the_same_kernel(cell):
    rnn, sources = dnnc.nn.Recurrent(cell, outputs=isinstance(cell, StateSpace)).to(DEVICE), set()
    for steps, batch in [(7, 9), (9, 10), (13, 12)]:
        state = {"h": hidden(batch), "z": randn(batch, 2, 3)} if rnn.outputs else hidden(batch)
        with dnnc.interpret():
            rnn(sequence(steps, batch), state)
        sources |= {kernel.source for kernel in rnn.kernels if kernel.config.schedule == "recurrence"}
    assert len(sources) == 1


def test_autocast_leaves_no_stale_weights():
    rnn, xs, h = dnnc.nn.Recurrent(MinGRU()).to(DEVICE), sequence(), hidden()
    rnn.cell.forward = lambda x, h: rnn.cell.linear(x)[:, :HIDDEN] + h
    for _ in range(2):
        with dnnc.interpret(), torch.autocast(DEVICE.type, torch.bfloat16):
            expected = rnn.cell(xs[0], h)
            torch.testing.assert_close(rnn(xs, h)[0][0], expected, rtol=0.02, atol=0.02)
        rnn.cell.linear.weight.data *= 2


def test_copies_pickles_and_no_steps():
    rnn, xs, h = dnnc.nn.Recurrent(nn.GRUCell(INPUTS, HIDDEN, device=DEVICE)), sequence(), hidden()
    assert rnn(xs[:0], h)[0].shape == (0, BATCH, HIDDEN)
    with dnnc.interpret():
        assert rnn(xs[:0], h)[0].shape == (0, BATCH, HIDDEN)
        expected = rnn(xs, h)
        for clone in (copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn))):
            torch.testing.assert_close(clone(xs, h), expected)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, h: h if h.sum() > 0 else -h, r"use torch.where.*\n.*h if h.sum"),
        (lambda x, h: h.cumsum(1), r"cannot compile aten.cumsum.*\n.*h.cumsum"),
        (lambda x, h: (h, h), "structure and shapes"),
    ],
)
def test_mistakes(forward, message):
    cell = nn.Module()
    cell.forward = forward
    with dnnc.interpret(), pytest.raises(dnnc.Error, match=message):
        dnnc.nn.Recurrent(cell)(sequence(), hidden())
