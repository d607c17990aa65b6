"""Times calls that the host limits: on a tiny tensor, and one token through an LSTM. Exits 1 if a target is missed."""

import sys
from functools import partial

import torch
from harness import in_a_graph, microseconds

import dnnc
from dnnc.tuning.measure import medians_of_rounds, require_gpu

TINY_TARGET = 1 / 3
ROUNDS = 9
BATCH, HIDDEN, LAYERS = 32, 640, 2
"""Parakeet's decoder."""

TOKEN = """
func @token(%x: f32[1, N, H], %h: f32[L, 1, N, H], %c: f32[L, 1, N, H],
            %w: f32[L, 1, H, 4, H], %r: f32[L, 1, H, 4, H], %bias: f32[L, 1, 4, H]) {
  %y, %h1, %c1 = lstm(%x, %w, %r, bias = %bias, h0 = %h, c0 = %c, fpmath = tf32)
  return %y, %h1, %c1
}
"""


def tiny():
    def softmax(x):
        return x.softmax(1)

    x = torch.randn(8, 64, device="cuda")
    program = dnnc.compile(dnnc.parse("func @f(%x: f32[B, 64]) { %y = softmax(%x, axis = 1)  return %y }"))
    calls = {
        "`dnnc.compile`": partial(program, x),
        "`dnnc.ops`": partial(dnnc.ops.softmax, x, 1),
        "`dnnc.jit`": partial(dnnc.jit(softmax), x),
        "eager": partial(softmax, x),
        "`torch.compile`": partial(torch.compile(softmax), x),
    }
    for call in calls.values():
        torch.testing.assert_close(call(), softmax(x))
    return medians_of_rounds(microseconds, calls, ROUNDS)


def token_calls():
    """Each contender has its own state, which it updates in place."""
    stock = torch.nn.LSTM(HIDDEN, HIDDEN, LAYERS, device="cuda")

    def stacked(name):
        return torch.stack([getattr(stock, f"{name}_l{depth}") for depth in range(LAYERS)]).unflatten(1, (1, 4, -1))

    w, r = (stacked(name).permute(0, 1, 4, 2, 3) for name in ("weight_ih", "weight_hh"))
    step = dnnc.compile(dnnc.parse(TOKEN)).bind(w=w, r=r, bias=stacked("bias_ih") + stacked("bias_hh"))
    x = torch.randn(1, BATCH, HIDDEN, device="cuda")
    h, c = (torch.zeros(LAYERS, 1, BATCH, HIDDEN, device="cuda") for _ in "hc")
    state = [torch.zeros(LAYERS, BATCH, HIDDEN, device="cuda") for _ in "hc"]

    def cudnn():
        y, following = stock(x, state)
        torch._foreach_copy_(state, following)
        return y

    ours = partial(step, x, h, c, out=(None, h, c))
    for _ in range(3):
        torch.testing.assert_close(ours()[0], cudnn(), rtol=0, atol=1e-3)
    return ours, cudnn


def token():
    ours, cudnn = token_calls()
    graphs = {"dnnc in a graph": in_a_graph(ours), "cuDNN in a graph": in_a_graph(cudnn)}
    return medians_of_rounds(microseconds, {"dnnc as called": ours, "cuDNN as called": cudnn, **graphs}, ROUNDS)


@torch.no_grad()
def main():
    require_gpu("this benchmark")
    small, streamed, misses = tiny(), token(), []
    print("| softmax of f32 8x64 | µs | of `torch.compile`'s |\n| --- | ---: | ---: |")
    for name, time in small.items():
        print(f"| {name} | {time:.1f} | {(share := time / small['`torch.compile`']):.0%} |")
        misses += [name] * ("dnnc" in name and share > TINY_TARGET)
    print("\n| one token | µs |\n| --- | ---: |")
    for name, time in streamed.items():
        print(f"| {name} | {time:.1f} |")
        misses += [name] * ("dnnc" in name and time >= streamed["cuDNN in a graph"])
    sys.exit(f"missed: {', '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    main()
