"""Times ResNet-50's convolutions, with bias, residual and ReLU, beside torch.compile: batch 128, f16, NHWC.

The backward pass gives every gradient but that of the network's images. Exits 1 if a total misses its target.
"""

from collections import Counter

import torch
import torch.nn.functional as F
from harness import Contest, compiled_peer, print_header, print_row, run_cases
from resnet import BATCH, STEM, convolutions, images, weights

import dnnc
from dnnc import ops

TARGETS = {"forward": 1.3, "backward": 0.8}


def measure(options, case):
    layer, count = case
    geometry = {"stride": layer.stride, "padding": layer.kernel // 2}

    def make():
        x, skip = images(BATCH, layer.inputs, layer.size), images(BATCH, layer.outputs, layer.size // layer.stride)
        return x, weights(layer.outputs, layer.inputs, layer.kernel), x.new_empty(layer.outputs).normal_(), skip

    def ours(x, w, bias, skip):
        return (ops.conv(x, w, **geometry, dtype=torch.float) + bias.view(-1, 1, 1) + skip).relu().half()

    def theirs(x, w, bias, skip):
        return (F.conv2d(x, w, bias, **geometry) + skip).relu()

    contest = Contest(make, {"dnnc": dnnc.jit(ours), "compile": compiled_peer(theirs, options)}, int(layer == STEM))
    contest.compile()
    yield
    yield count, {direction: contest.microseconds(direction == "backward", options.tune) for direction in TARGETS}


def print_times(name, count, passes):
    cells = ((x["dnnc"], x["compile"], f"{x['compile'] / x['dnnc']:.2f}x") for x in passes.values())
    print_row(name, count, *(cell for three in cells for cell in three))


def report(results):
    print_header("convolution", "count", "forward", "compile", "speed-up", "backward", "compile", "speed-up")
    layers, totals = 0, {direction: Counter() for direction in TARGETS}
    for name, (count, passes) in results:
        print_times(name, count, passes)
        layers += count
        for direction, times in passes.items():
            totals[direction].update({who: count * time for who, time in times.items()})
    if layers:
        print_times("total", layers, totals)
    for direction, total in totals.items():
        if total["compile"] < TARGETS[direction] * total["dnnc"]:
            yield f"{direction} is at {total['compile'] / total['dnnc']:.2f}x of {TARGETS[direction]}x"


if __name__ == "__main__":
    run_cases(__doc__, {str(layer): (layer, count) for layer, count in convolutions().items()}, measure, report)
