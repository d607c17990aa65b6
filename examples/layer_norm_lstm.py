"""A cell that cuDNN does not have, trained to repeat its input one step late."""

import torch
from torch import nn

import dnnc


class LayerNormLSTM(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_x = nn.Sequential(nn.Linear(inputs, 4 * hidden, bias=False), nn.LayerNorm(4 * hidden))
        self.from_h = nn.Sequential(nn.Linear(hidden, 4 * hidden, bias=False), nn.LayerNorm(4 * hidden))
        self.norm = nn.LayerNorm(hidden)

    def forward(self, x, state):
        h, c = state
        i, f, candidate, o = (self.from_x(x) + self.from_h(h)).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * candidate.tanh()
        return o.sigmoid() * self.norm(c).tanh(), c


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    rnn, readout = dnnc.nn.Recurrent(LayerNormLSTM(4, 32)), nn.Linear(32, 4)
    optimizer, losses = torch.optim.Adam([*rnn.parameters(), *readout.parameters()], lr=0.01), []
    for _ in range(100):
        xs = torch.randn(12, 32, 4)
        ys, _ = rnn(xs, (torch.zeros(32, 32), torch.zeros(32, 32)))
        loss = nn.functional.mse_loss(readout(ys[1:]), xs[:-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    torch.set_default_device(None)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    assert losses[-1] < losses[0] / 4
