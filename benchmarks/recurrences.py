"""Times `dnnc.nn`'s layers, untuned, beside `torch.nn`'s on cuDNN, and exits with 1 if a target is missed.

Words on the command line pick the rows that have one of them in their names. `--others` takes sizes that no target
is set for, and that the cost model was not fitted to.
"""

import copy
import statistics
import sys
import warnings
from dataclasses import dataclass

import torch
from harness import in_a_graph, in_turns, microseconds, training

import dnnc

TARGETS = {"as called": 4, "in a graph": 3, "training": 4}
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Row:
    batch: int
    hidden: int
    dtype: torch.dtype = F16
    kind: str = "LSTM"
    layers: int = 1
    directions: int = 1
    steps: int = 256
    inputs: int = 0
    model: str = ""

    def __str__(self):
        stack = f" {self.layers}x{self.directions}" * (self.layers * self.directions > 1)
        dtype = {F16: "f16", BF16: "bf16", F32: "TF32"}[self.dtype]
        return f"{self.model or self.kind}{stack} {dtype}, T {self.steps}, batch {self.batch}, H {self.hidden}"

    def contenders(self):
        """Ours and cuDNN's, with the same weights, and an input."""
        torch.manual_seed(0)
        inputs, options = self.inputs or self.hidden, {"device": "cuda", "dtype": self.dtype}
        stock = getattr(torch.nn, self.kind)(
            inputs, self.hidden, self.layers, bidirectional=self.directions > 1, **options
        )
        x = torch.randn(self.steps, self.batch, inputs, **options, requires_grad=True)
        return dnnc.nn.convert(copy.deepcopy(stock)), stock, x


ROWS = [
    *(Row(*size) for size in [(1, 256), (64, 128), (1024, 128), (64, 256), (16, 512), (64, 512), (512, 384)]),
    *(Row(*size) for size in [(16, 1024), (64, 1024), (64, 2048)]),
    Row(64, 512, BF16),
    Row(64, 256, F32),
    Row(64, 512, F16, "GRU"),
    Row(64, 256, F32, "GRU"),
    Row(32, 512, layers=3),
    Row(32, 256, layers=2, directions=2),
    Row(96, 1024, steps=1666, model="Bonito"),
    Row(136, 392, F32, directions=2, steps=201, inputs=196, model="BSRNN over time"),
    Row(804, 392, F32, directions=2, steps=34, inputs=196, model="BSRNN over bands"),
    Row(32, 128, F32, layers=4, directions=2, steps=589, inputs=60, model="pyannote"),
    Row(8, 512, F32, layers=2, steps=750, model="EnCodec"),
    Row(1, 256, F32, directions=2, inputs=640, model="Kokoro"),
    Row(32, 640, F32, layers=2, steps=1, model="Parakeet"),
]
OTHERS = [
    Row(20, 650, F32, layers=2, steps=35),
    Row(128, 300, F16, "GRU", directions=2, steps=100),
    Row(256, 1150, BF16, steps=70),
    Row(2000, 64, F32, "GRU", steps=50),
    Row(48, 900, F16, "RNN", steps=400),
    Row(3, 100, F32, "RNN", steps=1000),
    Row(32, 3072, steps=50),
]


def peak_bytes(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def measure(row):
    # PyTorch cannot keep bf16 weights flat for cuDNN, and says so at every call.
    warnings.filterwarnings("ignore", "RNN module weights are not part")
    *layers, x = row.contenders()
    # A single token comes with the state of those before it.
    state = tuple(torch.randn(2, row.layers, row.batch, row.hidden).to(x)) if row.steps == 1 else None
    forwards = [lambda layer=layer: layer(x, state)[0] for layer in layers]
    cotangent = torch.randn(*x.shape[:2], row.hidden * row.directions, device="cuda", dtype=row.dtype)
    steps = [training(f, [x, *layer.parameters()], cotangent) for f, layer in zip(forwards, layers, strict=True)]
    calls = list(map(torch.no_grad(), forwards))
    for ours, theirs in zip(*([call(), *step()] for call, step in zip(calls, steps, strict=True)), strict=True):
        error = ((ours - theirs).float().norm() / theirs.float().norm()).item()
        assert error < (0.04 if row.dtype == BF16 else 0.005), f"{row}: a relative error of {error}"
    del ours, theirs
    yield
    times = [list(map(microseconds, pair)) for pair in (calls, map(in_a_graph, forwards), steps)]
    yield dict(zip(TARGETS, times, strict=True)), list(map(peak_bytes, steps)), torch.cuda.get_device_name()


def main():
    words = sys.argv[1:] or [""]
    rows = [row for row in ROWS if any(word in str(row) for word in words)] + OTHERS * ("--others" in words)
    print("| layer |" + "".join(f" {name} | cuDNN | ratio |" for name in TARGETS) + " memory, of cuDNN's |")
    print("| --- |" + " ---: |" * 10)
    ratios, misses = {name: [] for name in TARGETS}, []
    for row, result in in_turns(measure, rows):
        if result is None:
            misses.append(f"{row} failed")
            continue
        times, (memory, their_memory), gpu = result
        cells = [f"{ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f}x" for ours, theirs in times.values()]
        print(f"| {row} | {' | '.join(cells)} | {memory / their_memory:.0%} |", flush=True)
        for name, (ours, theirs) in times.items():
            ratios[name].append(theirs / ours)
            misses += [f"{row} is slower, {name}"] * (ours > theirs)
        misses += [f"{row} takes more memory"] * (memory > their_memory)
    print(f"\nµs a call, on an {gpu}, with cuDNN {torch.backends.cudnn.version()}")
    for name, target in TARGETS.items():
        mean = statistics.geometric_mean(ratios[name])
        print(f"{name}: a geometric mean of {mean:.2f}x; the target is {target}x")
        misses += [f"the mean, {name}"] * (mean < target)
    sys.exit("missed:\n" + "\n".join(misses) if misses else 0)


if __name__ == "__main__":
    main()
