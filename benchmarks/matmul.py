"""Times tuned products beside cuBLAS and torch.compile. Exits 1 if a target is missed.

python benchmarks/matmul.py
"""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import dnnc
from dnnc.api.reference import errors_against_float64
from dnnc.cli.options import Problem
from dnnc.tuning.measure import Timer, medians_of_rounds, require_gpu

ROUNDS = 5
TUNING_SECONDS = 1.5


@dataclass(frozen=True)
class Case:
    name: str
    parameters: str
    body: str
    peers: Callable[..., dict[str, Callable[[], torch.Tensor]]]
    target: float
    """How many times as fast as its best peer it should be."""


def gelu_peers(x, w, bias):
    return {
        "eager": lambda: F.gelu(torch.addmm(bias, x, w), approximate="tanh"),
        "cuBLAS, fused": lambda: torch._addmm_activation(bias, x, w, use_gelu=True),
    }


def scaled_product(x, w, scale):
    return (torch._int_mm(x, w) * scale).bfloat16()


def scaled_peers(*tensors):
    return {"eager": partial(scaled_product, *tensors), "compile": partial(torch.compile(scaled_product), *tensors)}


def weight_only_peers(x, packed, scale, zero_point=None):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(len(scale), -1, scale.shape[1]).float()
    centred = (codes + 8) % 16 - 8 if zero_point is None else codes - zero_point[:, None]
    w = (centred * scale[:, None]).flatten(0, 1).half()
    return {"cuBLAS, f16": partial(torch.mm, x, w), "cuBLAS, f16 transposed": partial(torch.mm, x, w.T.contiguous().T)}


CASES = [
    Case(
        "bf16 8192x4096x4096 + bias + gelu",
        "%x: bf16[8192, 4096], %w: bf16[4096, 4096], %bias: bf16[4096]",
        "%y = matmul(%x, %w) |> add(%bias) |> gelu_tanh()",
        gelu_peers,
        1,
    ),
    Case(
        "s8 8192x4096x4096, scaled to bf16",
        "%x: s8[8192, 4096], %w: s8[4096, 4096]{ba}, %scale: f32[4096]",
        "%y = matmul(%x, %w) |> mul(%scale) : bf16",
        scaled_peers,
        1,
    ),
    Case(
        "f16 16x4096x14336, s4 in groups of 128",
        "%x: f16[16, 4096], %q: s4[4096, 14336], %scale: f16[32, 14336]",
        "%w = dequantize(%q, %scale) : f16 %y = matmul(%x, %w)",
        weight_only_peers,
        2.5,
    ),
    Case(
        "the same, u4 with zero points",
        "%x: f16[16, 4096], %q: u4[4096, 14336], %scale: f16[32, 14336], %zero: u8[32, 14336]",
        "%w = dequantize(%q, %scale, %zero) : f16 %y = matmul(%x, %w)",
        weight_only_peers,
        2.5,
    ),
]


def measure(case, timer, device):
    """All parameters but the first are weights, and bound."""
    unbound = dnnc.compile(dnnc.parse(f"func @case({case.parameters}) {{ {case.body} return %y }}"))
    x, *weights = Problem(Path(), unbound, {}).random_inputs(device)
    function = unbound.bind(**{p.name.text: w for p, w in zip(unbound.parameters[1:], weights, strict=True)})
    untuned = timer.microseconds(partial(function, x))
    with dnnc.tune(TUNING_SECONDS):
        function(x)
    result, peers = function(x), case.peers(x, *weights)
    (error,) = errors_against_float64(function, [x], result)
    assert error <= 1, f"{case.name}: {error:.3g} times the tolerance under {function.kernels}"
    for name, peer in peers.items():
        assert (peer().float() - result.float()).norm() <= 0.01 * result.float().norm(), f"{name} gives other values"
    contenders = {"dnnc": partial(function, x)} | peers
    times = medians_of_rounds(timer.microseconds, contenders, ROUNDS)
    print(f"{case.name}: {times}, {function.kernels[0].config}", file=sys.stderr)
    best = min(peers, key=times.get)
    return untuned, times["dnnc"], best, times[best]


def main():
    device = require_gpu("this benchmark")
    timer, misses = Timer(device), []
    with tempfile.TemporaryDirectory() as os.environ["DNNC_CACHE_DIR"]:
        rows = [measure(case, timer, device) for case in CASES]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in µs")
    print("| case | untuned | dnnc | best peer | its time | speed-up | target |")
    print("| --- | ---: | ---: | --- | ---: | ---: | ---: |")
    for case, (untuned, ours, peer, theirs) in zip(CASES, rows, strict=True):
        speed_up = f"{theirs / ours:.2f}x"
        print(f"| {case.name} | {untuned:.1f} | {ours:.1f} | {peer} | {theirs:.1f} | {speed_up} | {case.target}x |")
        if theirs / ours < case.target:
            misses.append(f"missed: {case.name} is at {speed_up} of {case.target}x")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
