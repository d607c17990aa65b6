"""Times `dnnc.ops.lstm` beside cuDNN, and a LayerNorm LSTM beside its Python loop.

Untuned, in f16, over 256 steps, with the input as wide as the state.
"""

import itertools
import runpy
from functools import partial
from pathlib import Path

import torch

import dnnc
from dnnc.tuning.measure import Timer, require_gpu

STEPS = 256
SIZES = [(1, 256), (64, 128), (64, 512), (64, 1024), (64, 2048)]


def in_a_graph(work):
    with torch.no_grad():
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
    return graph.replay


def training(forward, leaves, cotangent):
    return lambda: torch.autograd.grad(forward(), leaves, cotangent)


def stock(batch, hidden):
    layer = torch.nn.LSTM(hidden, hidden, device="cuda", dtype=torch.half)
    x = torch.randn(STEPS, batch, hidden, device="cuda", dtype=torch.half, requires_grad=True)
    weights = [w.T.reshape(1, 1, hidden, 4, hidden).contiguous() for w in (layer.weight_ih_l0, layer.weight_hh_l0)]
    weights.append((layer.bias_ih_l0 + layer.bias_hh_l0).view(1, 1, 4, hidden))
    weights = [w.detach().requires_grad_() for w in weights]
    return (lambda: dnnc.ops.lstm(x, *weights)[0], [x, *weights]), (lambda: layer(x)[0], [x, *layer.parameters()])


def layer_norm(batch, hidden):
    example = runpy.run_path(Path(__file__).parents[1] / "examples/layer_norm_lstm.py")
    rnn = dnnc.nn.Recurrent(example["LayerNormLSTM"](hidden, hidden)).to("cuda", torch.half)
    x = torch.randn(STEPS, batch, hidden, device="cuda", dtype=torch.half, requires_grad=True)
    zeros = torch.zeros(batch, hidden, device="cuda", dtype=torch.half)

    def loop():
        states = itertools.accumulate(x, lambda state, step: rnn.cell(step, state), initial=(zeros, zeros))
        return torch.stack([h for h, _ in states][1:])

    return (lambda: rnn(x, (zeros, zeros))[0], [x, *rnn.parameters()]), (loop, [x, *rnn.parameters()])


def measure(timer, contenders):
    """Only the first steps are compared: a normalised cell with random weights amplifies every rounding."""
    ours, theirs = (forward().detach() for forward, _ in contenders)
    torch.testing.assert_close(ours[:8], theirs[:8], rtol=0, atol=0.01)
    time = partial(timer.microseconds, runs=7)
    times = [time(in_a_graph(forward)) for forward, _ in contenders]
    return times + [time(training(*contender, torch.randn_like(ours))) for contender in contenders]


def main():
    timer = Timer(require_gpu("this benchmark"))
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}; µs a step")
    print("| cell | peer | batch | hidden | forward | peer's | training | peer's |\n| --- | --- |" + " ---: |" * 6)
    cases = [("LSTM", "cuDNN", stock, size) for size in SIZES] + [("LayerNorm LSTM", "its loop", layer_norm, (64, 512))]
    for cell, peer, make, size in cases:
        times = (f"{time / STEPS:.1f}" for time in measure(timer, make(*size)))
        print(f"| {' | '.join([cell, peer, *map(str, size), *times])} |")


if __name__ == "__main__":
    main()
