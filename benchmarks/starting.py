"""Times a new process's first result, with empty and with warm disk caches, and counts compiles as sizes change.

The clock starts after `import torch`, `import dnnc` and CUDA's start. `torch.compile` then still imports Dynamo and
Inductor, so it is also timed with those imported. Exits 1 if a target is missed.
"""

import collections
import importlib
import itertools
import os
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from harness import in_turns

import dnnc
from dnnc.runtime import launchers

COLD_TARGET, WARM_TARGET, COMPILES_TARGET = 0.5, 1, 6
MOST_SIZE = 200
CONTENDERS = ("cold", "warm", "peer", "imported")


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.half)


def program(parameters, body):
    return dnnc.compile(dnnc.parse(f"func @f({parameters}) {{ {body}  return %y }}"))


def probabilities(x, mask):
    return (x.float() * 0.125 + mask).softmax(-1).half()


def dense(x, w, bias):
    return F.gelu(x @ w + bias)


def lstm():
    layer, x = dnnc.nn.LSTM(512, 512, 2, device="cuda", dtype=torch.half), randn(100, 32, 512)
    return torch.no_grad()(lambda: layer(x)), None, []


FIRST_CALLS = {
    "softmax, by `ops`": lambda: (lambda x: dnnc.ops.softmax(x, 1), lambda x: x.softmax(1), [randn(4096, 1000)]),
    "scale, mask and softmax, by `jit`": lambda: (
        dnnc.jit(probabilities),
        probabilities,
        [randn(8, 12, 384, 384), randn(8, 1, 1, 384)],
    ),
    "matmul, bias and GELU, by `compile`": lambda: (
        lambda *tensors: program(
            "%x: f16[M, K], %w: f16[K, N], %b: f16[N]", "%y = matmul(%x, %w) |> add(%b) |> gelu_erf()"
        )(*tensors),
        dense,
        [randn(2048, 1024), randn(1024, 4096), randn(4096)],
    ),
    "a two-layer `nn.LSTM`": lstm,
}
"""Ours, a function for `torch.compile` if it can take one, and the arguments."""


def first_result(name, contender, folder):
    os.environ |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "DNNC_CACHE_DIR"], folder)
    ours, theirs, tensors = FIRST_CALLS[name]()
    if contender == "imported" and theirs:
        importlib.import_module("torch._inductor.compile_fx")
    torch.cuda.synchronize()
    yield
    start = time.perf_counter()
    if function := ours if contender in ("cold", "warm") else theirs and torch.compile(theirs):
        function(*tensors)
        torch.cuda.synchronize()
    yield time.perf_counter() - start if function else float("nan")


def training(layer):
    return lambda x: layer(x)[0].sum().backward()


def with_weights(function, *weights):
    return lambda x: function(x, *weights)


CHANGING_SIZES = {
    "`nn.LSTM`, forward and backward": lambda: training(dnnc.nn.LSTM(256, 256, device="cuda", dtype=torch.half)),
    "`nn.GRU`, forward and backward": lambda: training(dnnc.nn.GRU(256, 640, device="cuda", dtype=torch.half)),
    "softmax": lambda: program("%x: f16[T, B, 256]", "%y = softmax(%x, axis = 2)"),
    "a mean over time": lambda: program("%x: f16[T, B, 256]", "%y = reduce(%x, kind = mean, axes = [0])"),
    "matmul": lambda: with_weights(
        program("%x: f16[T, B, 256], %w: f16[256, 4096]", "%y = matmul(%x, %w)"), randn(256, 4096)
    ),
}


def compiles(name, *_):
    """The most binaries of one kernel. Every size comes up as a time and as a batch, as does each pair of buckets."""
    function, memory = CHANGING_SIZES[name](), randn(MOST_SIZE**2, 256)
    edges = [1, 2, 3, 5, 9, *range(17, MOST_SIZE, 16)]
    for steps, batch in [*itertools.product(edges, edges), *((n, MOST_SIZE + 1 - n) for n in range(1, MOST_SIZE + 1))]:
        function(memory[: steps * batch].view(steps, batch, -1))
    torch.cuda.synchronize()
    yield
    yield max(collections.Counter(kernel.name for kernel, _ in launchers._launchers).values())


def main():
    misses = []
    with tempfile.TemporaryDirectory() as root:
        folders = {name: f"{root}/{number}" for number, name in enumerate(FIRST_CALLS)}
        jobs = [(n, x, folders[n] + x.replace("warm", "cold")) for n in FIRST_CALLS for x in CONTENDERS]
        jobs = [(name, "count", None) for name in CHANGING_SIZES] + jobs
        results = in_turns(lambda job: (compiles if job[1] == "count" else first_result)(*job), jobs)
        found = {}
        for job, result in results:
            found[job[:2]] = result
            print(*job[:2], result, file=sys.stderr)
    print("| first result, in seconds | warm | cold | `torch.compile`, cold | the same, imported |")
    print("| --- |" + " ---: |" * 4)
    for name in FIRST_CALLS:
        cold, warm, peer, imported = (found[name, contender] for contender in CONTENDERS)
        print(f"| {name} | {warm:.2f} | {cold:.2f} | {peer:.2f} | {imported:.2f} |".replace("nan", ""))
        misses += [name] * (cold > COLD_TARGET * peer or warm >= WARM_TARGET)
    print(f"\n| batch and time from 1 to {MOST_SIZE} | most compiles of a kernel |\n| --- | ---: |")
    for name in CHANGING_SIZES:
        print(f"| {name} | {found[name, 'count']} |")
        misses += [name] * (found[name, "count"] > COMPILES_TARGET)
    sys.exit(f"missed: {'; '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    main()
