"""Times attention in bf16 beside each of PyTorch's fused back ends, and measures its memory at two lengths.

Exits 1 if the first row misses its target, or if any case's memory grows faster than its length.
"""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from harness import Contest, peak_bytes, print_header, print_row, run_cases
from torch.nn.attention import SDPBackend, sdpa_kernel

import dnnc

BATCH, HEADS = 4, 32
BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
MOST_GROWTH = 2.1
"""Of the memory, when the length doubles."""


@dataclass(frozen=True)
class Case:
    length: int = 4096
    width: int = 128
    groups: int = HEADS
    causal: bool = True
    masked: bool = False
    decodes: bool = False
    by_hand: bool = False
    backward: bool = False
    target: float = 0

    def make(self):
        normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        q = normal(BATCH, HEADS, 1 if self.decodes else self.length, self.width)
        k, v = (normal(BATCH, self.groups, self.length, self.width) for _ in range(2))
        return (q, k, v, normal(BATCH, 1, 1, self.length)) if self.masked else (q, k, v)

    def theirs(self, back_end, *tensors):
        with sdpa_kernel(back_end):
            return F.scaled_dot_product_attention(*tensors, is_causal=self.causal, enable_gqa=self.groups != HEADS)

    def is_taken_by(self, back_end):
        try:
            with warnings.catch_warnings(action="ignore"):
                self.theirs(back_end, *self.make())
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False
        return True


CASES = {
    "4x32x4096x128, causal": Case(target=0.8),
    "backward": Case(backward=True),
    "heads of 64": Case(width=64),
    "8 heads of keys": Case(groups=8),
    "not causal": Case(causal=False),
    "not causal, with a mask of keys": Case(causal=False, masked=True),
    "one token, 8 heads of keys": Case(groups=8, causal=False, decodes=True),
    "as matmul, softmax, matmul": Case(by_hand=True),
}


@dnnc.jit
def by_hand(q, k, v):
    position = torch.arange(q.shape[2], device=q.device)
    scores = q @ k.mT * q.shape[3] ** -0.5
    return scores.masked_fill(position[:, None] < position, -math.inf).softmax(-1) @ v


def measure(options, case):
    peers = {name: partial(case.theirs, end) for name, end in BACK_ENDS.items() if case.is_taken_by(end)}
    ours = by_hand if case.by_hand else partial(dnnc.ops.attention, causal=case.causal)
    contest = Contest(case.make, {"dnnc": ours} | peers)
    contest.compile([case.backward])
    lengths = (replace(case, length=case.length // 2), case)
    peaks = [peak_bytes(contest.work("dnnc", x.make(), case.backward)) for x in lengths]
    yield
    yield contest.microseconds(case.backward, options.tune), peaks


def report(results):
    print_header("case", "dnnc", *BACK_ENDS, "over the fastest", "target", "MB at half the length", "MB")
    for name, (times, (half, whole)) in results:
        ours, target = times.pop("dnnc"), CASES[name].target
        ratio, peers = min(times.values()) / ours, (times.get(peer, "") for peer in BACK_ENDS)
        print_row(name, ours, *peers, f"{ratio:.2f}x", f"{target}x" if target else "", half / 1e6, whole / 1e6)
        if ratio < target:
            yield f"{name} is at {ratio:.2f}x of {target}x"
        if whole > MOST_GROWTH * half:
            yield f"{name} takes {whole / half:.1f} times the memory at twice the length"


if __name__ == "__main__":
    run_cases(__doc__, CASES, measure, report)
