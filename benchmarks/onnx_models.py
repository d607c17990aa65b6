"""Exports models from PyTorch, and compares dnnc's results with onnxruntime's, on the GPU if there is one.

python benchmarks/onnx_models.py [NAME...]

PyTorch's newer exporter is left out where `onnxscript` is not installed.
"""

import importlib.util
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import dnnc
from dnnc.runtime.devices import default_device

TOLERANCE = 1e-4
EXPORTERS = {"dynamo": True, "torchscript": False}


def alexnet(width=64, classes=1000):
    """With the original's local response norms."""
    layers, channels = [], 3
    convolutions = [(1, 11, 4, 2), (3, 5, 1, 2), (6, 3, 1, 1), (4, 3, 1, 1), (4, 3, 1, 1)]
    for depth, (times, kernel, stride, padding) in enumerate(convolutions):
        layers += [nn.Conv2d(channels, channels := times * width, kernel, stride, padding), nn.ReLU()]
        layers += [nn.LocalResponseNorm(5, k=2.0)] * (depth < 2) + [nn.MaxPool2d(3, 2)] * (depth in (0, 1, 4))
    hidden = 64 * width
    classifier = [nn.Dropout(), nn.LazyLinear(hidden), nn.ReLU(), nn.Dropout(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), *classifier, nn.Linear(hidden, classes))


def _normed(inputs, outputs, kernel, stride):
    norm = nn.BatchNorm2d(outputs)
    for tensor, low in ((norm.weight, 0.5), (norm.running_var, 0.5), (norm.bias, -0.5), (norm.running_mean, -0.5)):
        nn.init.uniform_(tensor, low, low + 1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), norm)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(_normed(inputs, outputs, 3, stride), nn.ReLU(), _normed(outputs, outputs, 3, 1))
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet18(width=64, classes=1000):
    widths = [width * times for times in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem, head = [_normed(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head, nn.Linear(8 * width, classes))


class Tagger(nn.Module):
    def __init__(self, words=20000, width=256, tags=17):
        super().__init__()
        self.embedding, self.scores = nn.Embedding(words, width), nn.Linear(2 * width, tags)
        self.lstm = nn.LSTM(width, width, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, words):
        return self.scores(self.lstm(self.embedding(words))[0]).log_softmax(-1)


def images(batch, size=224):
    return torch.randn(batch, 3, size, size)


def export(model, example, path, dims, dynamo):
    """`dims` names the dims of the input that may vary."""
    model.eval()(example)
    sizes = {"dynamic_shapes": (dims,)} if dynamo else {"dynamic_axes": {"x": dims}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo, verbose=False, **sizes)
    return path


def difference(function, path, x):
    """The largest from onnxruntime's result on the CPU, as a share of that result's largest value."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    (expected,) = session.run(None, {"x": x.numpy()})
    got = function(x.to(default_device())).cpu().numpy()
    assert got.shape == expected.shape
    return float(abs(got - expected).max() / abs(expected).max())


MODELS = {
    "alexnet": (alexnet, {0: "batch"}, lambda: [images(2), images(8)]),
    "resnet18": (resnet18, {0: "batch"}, lambda: [images(2), images(8)]),
    "tagger": (Tagger, {0: "batch", 1: "time"}, lambda: [torch.randint(20000, size) for size in ((2, 9), (8, 50))]),
}


def compare(name, exporter):
    """A row of the table for each input."""
    make, dims, draw = MODELS[name]
    dims = {0: dims[0]} if EXPORTERS[exporter] else dims  # the newer one cannot leave an LSTM's time open
    torch.manual_seed(0)
    inputs, rows = draw(), []
    with tempfile.TemporaryDirectory() as folder:
        path = export(make(), inputs[0], Path(folder, "model.onnx"), dims, EXPORTERS[exporter])
        start = time.perf_counter()
        function = dnnc.compile(dnnc.load(path))
        seconds = time.perf_counter() - start
        fixed = [(axis, n) for axis, n in enumerate(function.parameters[0].type.dims) if isinstance(n, int)]
        for x in inputs:
            for axis, extent in fixed:
                x = x.narrow(axis, 0, extent)
            found = difference(function, path, x)
            rows.append((list(x.shape), f"{seconds:.1f}", len(function.kernels), found))
    return rows


def main(*names):
    exporters = list(EXPORTERS) if importlib.util.find_spec("onnxscript") else ["torchscript"]
    cases, is_met = list(itertools.product(names or MODELS, exporters)), True
    print("| model | exporter | input | load, s | kernels | difference |\n| --- | --- | --- | ---: | ---: | ---: |")
    # The workers are forked before anything here touches the GPU.
    torch.set_num_threads(1)
    with ProcessPoolExecutor(
        min(len(cases), len(os.sched_getaffinity(0))), multiprocessing.get_context("fork")
    ) as pool:
        running = {pool.submit(compare, *case): case for case in cases}
        for job in as_completed(running):
            if error := job.exception():
                is_met = False
                traceback.print_exception(error)
            for *row, found in [] if error else job.result():
                is_met &= found <= TOLERANCE
                print(f"| {' | '.join(map(str, [*running[job], *row]))} | {found:.1e} |", flush=True)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
