"""Times the passes on graphs of 200 and of 2,000 ops, with no GPU. Exits with 1 if the larger take over 12x as long."""

import gc
import random
import statistics
import sys
import timeit
from functools import partial

import dnnc
from dnnc.passes.differentiate import Derivative
from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable

SIZES, ROUNDS, TARGET = (200, 2000), 5, 12
GRAPHS = {
    "elementwise": ["tanh({last})", "add({last}, {any})", "abs({last})", "mul({last}, {near})"],
    "row reductions": ["tanh({last})", "add({last}, %x)", "softmax({last}, axis = 1)", "mul({last}, 1.5)"],
    "both axes": ["softmax({last}, axis = 0)", "add({last}, {any})", "softmax({last}, axis = 1)", "abs({last})"],
    "products": ["matmul({last}, %w)", "add({last}, {near})", "softmax({last}, axis = 1)", "mul({last}, {near})"],
}


def program(ops, size):
    """The ops in a cycle. Each reads the value before it, and some an earlier one too."""
    rng, lines = random.Random(0), ["func @f(%x: f32[B, 256], %w: f32[256, 256]) {", "%0 = relu(%x)"]
    for at in range(size):
        operands = {"last": f"%{at}", "near": f"%{max(at - 3, 0)}", "any": f"%{rng.randint(0, at)}"}
        lines.append(f"%{at + 1} = {ops[at % len(ops)].format(**operands)}")
    return dnnc.compile(dnnc.parse("\n".join([*lines, f"return %{size} }}"]))).function


def run_passes(function):
    derivative = Derivative(expand(function, {}), (0, 1))
    return Executable(derivative.forward), Executable(derivative.backward((0,), [None, None]))


def seconds(ops):
    """For each size. They take turns at the same number of ops, so both meet the same load and the same garbage."""
    timers = [timeit.Timer(partial(run_passes, program(ops, size)), gc.enable) for size in SIZES]
    runs = [SIZES[-1] // size for size in SIZES]
    rounds = [[timer.timeit(n) / n for timer, n in zip(timers, runs, strict=True)] for _ in range(ROUNDS)]
    return map(statistics.fmean, zip(*rounds, strict=True))


def main():
    print("| graph | 200 ops, ms | 2,000 ops, ms | ratio |\n| --- | ---: | ---: | ---: |")
    ratios = []
    for name, ops in GRAPHS.items():
        small, large = seconds(ops)
        ratios.append(large / small)
        print(f"| {name} | {1e3 * small:.0f} | {1e3 * large:.0f} | {ratios[-1]:.1f}x |")
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
