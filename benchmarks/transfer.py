"""Times a reorder of 154 MB from and to pageable host memory, beside PyTorch's `.to()`. Exits 1 under the target."""

import statistics
import sys
import time

import torch

import dnnc
from dnnc.tuning.measure import require_gpu

TARGET = 4
ROUNDS = 7
SHAPE = (256, 3, 224, 224)


def microseconds(work, runs):
    """By the host's clock, until the GPU has finished too."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def main():
    device, host = require_gpu("this benchmark"), torch.randn(SHAPE)
    gpu, last = host.to(device), torch.channels_last
    cases = {
        "host to GPU": (lambda: dnnc.ops.reorder(host, device="cuda"), lambda: host.to(device)),
        "host to GPU, as f16 nhwc": (
            lambda: dnnc.ops.reorder(host, device="cuda", dtype=torch.half, layout="nhwc"),
            lambda: host.to(device, torch.half, memory_format=last),
        ),
        "GPU to host": (lambda: dnnc.ops.reorder(gpu, device="cpu"), lambda: gpu.to("cpu")),
        "GPU to host, as nhwc": (
            lambda: dnnc.ops.reorder(gpu, device="cpu", layout="nhwc"),
            lambda: gpu.to("cpu", memory_format=last),
        ),
    }
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads")
    print("| case | dnnc | `.to()` | ratio |\n| --- | ---: | ---: | ---: |")
    ratios = []
    for name, (ours, theirs) in cases.items():
        got, expected = ours(), theirs()
        assert torch.equal(got, expected)
        assert (got.stride(), got.is_pinned()) == (expected.stride(), False)
        rounds = [(microseconds(ours, 21), microseconds(theirs, 3)) for _ in range(ROUNDS)]
        own, peer = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(peer / own)
        print(f"| {name} | {own:,.0f} | {peer:,.0f} | {peer / own:.1f}x |")
    sys.exit(None if min(ratios) >= TARGET else f"missed: {min(ratios):.1f}x is under {TARGET}x")


if __name__ == "__main__":
    main()
