"""Compiled cells against the same cells in a float64 Python loop on the CPU, gradients too."""

import copy
import pickle
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ROOT, randn
from torch import nn
from torch.utils import _pytree as pytree

import dnnc

STEPS, BATCH, INPUTS, HIDDEN = 4, 3, 5, 8


def example(file, name):
    return runpy.run_path(ROOT / f"examples/{file}.py")[name]


LayerNormLSTM, SLSTM = example("layer_norm_lstm", "LayerNormLSTM"), example("slstm", "SLSTM")
ResettingGRU, MinGRU = example("resetting_gru", "ResettingGRU"), example("min_gru", "MinGRU")
StateSpace = example("state_space", "StateSpace")


class Cell(nn.Module):
    """`step(self, x, state)`, with these modules, and weights of these shapes."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.randn(part) / 2))

    def forward(self, x, state):
        return self.step(self, x, state)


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


def state_space(steps=STEPS, batch=BATCH):
    """The inputs and the state."""
    return (sequence(steps, batch), randn(steps, batch, 6)), (hidden(batch), randn(batch, 2, 4))


def assert_like_its_loop(rnn, *arguments, before_the_loop=lambda results: None):
    def run(module, convert):
        given = pytree.tree_map(
            lambda x: convert(x).requires_grad_() if x.is_floating_point() else convert(x), arguments
        )
        results = pytree.tree_leaves(returned := module(*given))
        loss = sum((y * y.detach().cos()).sum() for y in results)
        leaves = [*module.parameters(), *(x for x in pytree.tree_leaves(given) if x.requires_grad)]
        return returned, [x.double().cpu() for x in (*results, *torch.autograd.grad(loss, leaves))]

    loop = copy.deepcopy(rnn).double()
    with dnnc.interpret():
        returned, got = run(rnn.to(DEVICE), torch.clone)
    before_the_loop(returned)
    _, expected = run(loop, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu())
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5)
    assert [kernel.config.schedule for kernel in rnn.kernels].count("recurrence") == 1


@pytest.mark.parametrize(
    "case",
    [
        lambda: (nn.RNNCell(INPUTS, HIDDEN), sequence(), hidden()),
        lambda: (nn.LSTMCell(INPUTS, HIDDEN), sequence(), (hidden(), hidden())),
        lambda: (LayerNormLSTM(INPUTS, HIDDEN), sequence(), (hidden(), hidden())),
        lambda: (ResettingGRU(INPUTS, HIDDEN), (sequence(), randn(STEPS, BATCH) > 0.5), hidden()),
        lambda: (SLSTM(INPUTS, HIDDEN, heads=2), sequence(), (hidden(), hidden(), hidden().exp(), hidden())),
        lambda: (MinGRU(INPUTS, HIDDEN), sequence(batch=1), hidden(1)),
        lambda: (Fused(), sequence(), (hidden(), hidden())),
    ],
)
def test_cells(case):
    cell, *arguments = case()
    assert_like_its_loop(dnnc.nn.Recurrent(cell), *arguments)


def test_the_state_space_model_given_the_same_samples(monkeypatch):
    def replay(results):
        samples = iter(results[0]["z"].argmax(-1).cpu())
        monkeypatch.setattr(torch, "multinomial", lambda *_: next(samples).view(-1, 1))

    rnn = dnnc.nn.Recurrent(StateSpace(INPUTS, 6, HIDDEN, latents=2, classes=4), outputs=True)
    assert_like_its_loop(rnn, *state_space(), before_the_loop=replay)


def heads(h):
    return h.unflatten(1, (2, 4))


ARRANGEMENTS = {
    "gates outermost": lambda m, x, h: torch.einsum("bhd,hdge->gbhe", heads(h), m.w).tanh().prod(0).flatten(1) + x,
    "gates innermost": lambda m, x, h: torch.mul(*(h @ m.w.view(8, 8).repeat(1, 2)).view(-1, 8, 2).cos().unbind(2)) + x,
    "heads first": lambda m, x, h: (
        torch.baddbmm(m.w[:, :1, 0], heads(h + x).transpose(0, 1), m.w[:, :, 1]).softmax(2).transpose(0, 1).flatten(1)
    ),
    "one matrix for all heads": lambda m, x, h: F.linear(heads(h), m.w[0, :, 0], m.w[1, 0, 0]).sin().flatten(1) + x,
    "the state on the right": lambda m, x, h: (m.w.view(8, 8) @ h.T + x.T).softmax(0).T,
    "a matrix for each row": lambda m, x, h: (
        heads(h) @ torch.einsum("bhi,bhj->bij", heads(x), heads(h) * m.w[0, 0]).tanh()
    ).flatten(1),
    "a vector for each row": lambda m, x, h: (
        torch.einsum("bd,bde->be", x[:, :2] * m.w[:, 0, 0, 0], heads(h)).repeat(1, 2).tanh()
    ),
    "merged with the batch": lambda m, x, h: F.pad(h.reshape(-1, 4)[:, 1:], (0, 1)).matmul(m.w[0, :, 0]).view_as(h) + x,
    "concatenated": lambda m, x, h: (torch.cat([x[:, :1], h.sin()[:, :4], x[:, 5:]], 1) @ m.w.view(8, 8)).roll(3, 1),
    "group norm": lambda m, x, h: F.rms_norm(F.group_norm(h + x, 2, *m.w.view(8, 8)[:2]), [8], m.w.view(8, 8)[2]),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_the_batch_may_move_inside_a_cell(name, batch):
    rnn = dnnc.nn.Recurrent(Cell(ARRANGEMENTS[name], w=(2, 4, 2, 4)))
    assert_like_its_loop(rnn, randn(3, batch, HIDDEN), hidden(batch))


@pytest.mark.parametrize(
    ("layer", "batch", "widths"),
    [
        (nn.LSTM(INPUTS, HIDDEN), 3, [HIDDEN, HIDDEN]),
        (nn.LSTM(INPUTS, HIDDEN, proj_size=4, bias=False, batch_first=True), 1, [4, HIDDEN]),
        (nn.GRU(INPUTS, HIDDEN, num_layers=2), 2, [HIDDEN]),
        (nn.RNN(INPUTS, HIDDEN, nonlinearity="relu", bidirectional=True), 3, [HIDDEN]),
    ],
)
@pytest.mark.parametrize("has_lengths", [False, True])
def test_one_step_of_a_layer_whose_state_has_the_batch_second(layer, batch, widths, has_lengths):
    cell = Cell(lambda m, x, state: m.layer(x.unsqueeze(int(m.layer.batch_first)), state), layer=copy.deepcopy(layer))
    h, *c = (randn(layer.num_layers * (1 + layer.bidirectional), batch, width) for width in widths)
    lengths = [torch.tensor([2, 3, 1][:batch], device=DEVICE)] * has_lengths
    assert_like_its_loop(dnnc.nn.Recurrent(cell, outputs=True), sequence(3, batch), (h, *c) if c else h, *lengths)


def test_each_step_and_call_draws_afresh_and_the_gradient_sees_the_same():
    cell = Cell(lambda _, x, h: (F.dropout(x + h, 0.5), h))
    rnn, xs = dnnc.nn.Recurrent(cell, outputs=True), torch.ones(3, 4, 32, device=DEVICE, requires_grad=True)
    with dnnc.interpret():
        first, second = (rnn(xs, torch.zeros(4, 32, device=DEVICE))[0] for _ in range(2))
    assert len(torch.cat([first, second]).flatten(0, 1).unique(dim=0)) == 24
    assert torch.equal(torch.autograd.grad(first.sum(), xs)[0], first)


def test_outputs_batch_first_reverse_and_lengths():
    def step(m, x, state):
        h = torch.tanh(m.mix(torch.cat([x, state["z"].flatten(1)], -1)) + state["h"])
        logits = m.prior(h).unflatten(1, (2, 3))
        return (logits, h), {"z": logits.softmax(-1), "h": h}

    cell = Cell(step, mix=nn.Linear(INPUTS + 6, HIDDEN), prior=nn.Linear(HIDDEN, 6))
    rnn = dnnc.nn.Recurrent(cell, batch_first=True, reverse=True, outputs=True)
    xs = sequence().transpose(0, 1)
    xs[1, 2:] = float("nan")
    assert_like_its_loop(rnn, xs, {"h": hidden(), "z": randn(BATCH, 2, 3)}, torch.tensor([4, 2, 0], device=DEVICE))


def test_a_cell_never_sees_the_padding():
    cell = Cell(lambda m, x, h: torch.tanh(h @ m.w + (x.log() - (1 - x).log()) @ m.u), w=(8, 8), u=(INPUTS, 8))
    xs = sequence().sigmoid()
    xs[2:, 1], xs[1:, 2] = 0, 1
    assert_like_its_loop(dnnc.nn.Recurrent(cell), xs, hidden(), torch.tensor([4, 2, 1], device=DEVICE))


def test_f32_products_follow_the_tf32_switch(request):
    rnn, xs, h = dnnc.nn.Recurrent(nn.GRUCell(INPUTS, HIDDEN, device=DEVICE)), sequence(), hidden()
    with dnnc.interpret():
        exact = rnn(xs, h)[0]
        assert not rnn.kernels[-1].config.cluster
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("high")
        assert 0 < (rnn(xs, h)[0] - exact).abs().max() < 2e-3
        assert rnn.kernels[-1].config.cluster


def test_one_tensor_given_as_two_states():
    rnn, xs, zeros = dnnc.nn.Recurrent(nn.LSTMCell(INPUTS, HIDDEN, device=DEVICE)), sequence(), hidden() * 0
    with dnnc.interpret():
        torch.testing.assert_close(rnn(xs, (zeros, zeros)), rnn(xs, (zeros, zeros.clone())))
        assert not torch.equal(*rnn(xs, (zeros, zeros))[1])


@pytest.mark.parametrize("cell", [nn.GRUCell(INPUTS, HIDDEN), StateSpace(INPUTS, 6, HIDDEN, latents=2, classes=4)])
def test_other_lengths_and_batches_find_the_same_kernel(cell):
    rnn, sources = dnnc.nn.Recurrent(cell, outputs=isinstance(cell, StateSpace)).to(DEVICE), set()
    for steps, batch in [(7, 9), (9, 10), (13, 11)]:
        with dnnc.interpret():
            rnn(*state_space(steps, batch) if rnn.outputs else (sequence(steps, batch), hidden(batch)))
        sources |= {kernel.source for kernel in rnn.kernels if kernel.config.schedule == "recurrence"}
    assert len(sources) == 1


def test_autocast_leaves_no_stale_weights():
    rnn, xs, h = dnnc.nn.Recurrent(MinGRU(INPUTS, HIDDEN)).to(DEVICE), sequence(), hidden()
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
        (lambda x, h: h - h.mean(0), r"a reduction in a cell must keep the rows .*\n.*h.mean"),
        (lambda x, h: h @ h.T @ h, r"a product in a cell must keep the rows .*\n.*h @ h.T"),
        (lambda x, h: h.roll(1, 0), r"a view in a cell must keep the rows .*\n.*h.roll"),
        (lambda x, h: F.embedding(h.argmax(1), h), r"may gather only from its inputs.*\n.*h.argmax"),
        (lambda x, h: (h, h), "structure and shapes"),
    ],
)
def test_mistakes(forward, message):
    cell = nn.Module()
    cell.forward = forward
    with dnnc.interpret(), pytest.raises(dnnc.Error, match=message):
        dnnc.nn.Recurrent(cell)(sequence(), hidden())
