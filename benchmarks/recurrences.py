"""Times `dnnc.ops.lstm`, untuned, beside cuDNN's LSTM: f16, 256 steps, input size = hidden size."""

from functools import partial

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


def measure(timer, batch, hidden):
    layer = torch.nn.LSTM(hidden, hidden, device="cuda", dtype=torch.half)
    x = torch.randn(STEPS, batch, hidden, device="cuda", dtype=torch.half, requires_grad=True)
    weights = [w.T.reshape(1, 1, hidden, 4, hidden).contiguous() for w in (layer.weight_ih_l0, layer.weight_hh_l0)]
    weights.append((layer.bias_ih_l0 + layer.bias_hh_l0).view(1, 1, 4, hidden))
    weights = [w.detach().requires_grad_() for w in weights]
    contenders = {
        "dnnc": (lambda: dnnc.ops.lstm(x, *weights)[0], [x, *weights]),
        "cuDNN": (lambda: layer(x)[0], [x, *layer.parameters()]),
    }
    torch.testing.assert_close(*(forward() for forward, _ in contenders.values()), rtol=0, atol=3e-3)
    time = partial(timer.microseconds, runs=7)
    times = [time(in_a_graph(forward)) for forward, _ in contenders.values()]
    return times + [time(training(*contender, torch.randn_like(x))) for contender in contenders.values()]


def main():
    timer = Timer(require_gpu("this benchmark"))
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}; µs a step")
    print("| batch | hidden | dnnc forward | cuDNN forward | dnnc training | cuDNN training |\n|" + " ---: |" * 6)
    for batch, hidden in SIZES:
        print(f"| {batch} | {hidden} | {' | '.join(f'{time / STEPS:.1f}' for time in measure(timer, batch, hidden))} |")


if __name__ == "__main__":
    main()
