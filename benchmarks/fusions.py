"""Checks what three fusions promise, and times them. Exits 1 if a promise is broken.

A residual, an RMS norm and each token's quantization take one launch. Cross-entropy allocates nothing of the logits'
size but their gradient. ResNet-50's bottlenecks, with bound weights, are faster in int8 than in f16.
"""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import compiled_peer, peak_bytes, print_header, print_row, race, require_close, run_cases, training, tune
from resnet import BATCH, STAGES, images, weights
from streaming import launches_and_extra_bytes

import dnnc

EXAMPLES = Path(__file__).parents[1] / "examples"
TOKENS, WIDTH, CLASSES = 8192, 8192, 131072
MOST_OTHER_MEMORY = 0.01
"""Beside the gradient, as a share of it."""


def quantized_norm(x, skip, gain):
    total = x + skip
    normal = F.rms_norm(total.float(), gain.shape, gain.float(), 1e-5)
    step = normal.abs().amax(1, keepdim=True) / 448
    return (normal / step).to(torch.float8_e4m3fn), step, total


def norm(options):
    shapes = (TOKENS, WIDTH), (TOKENS, WIDTH), (WIDTH,)
    x, skip, gain = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    functions = {"dnnc": dnnc.jit(quantized_norm), "compile": compiled_peer(quantized_norm, options)}
    works = {name: partial(f, x, skip, gain) for name, f in functions.items()}
    for work in works.values():
        work()
    yield
    tune(works["dnnc"], options.tune)
    for got, expected in zip(works["dnnc"](), quantized_norm(x, skip, gain), strict=True):
        require_close("eager", got, expected, 0.01)
    times = race(works)
    launches, _ = launches_and_extra_bytes(lambda: works["dnnc"]()[0])
    yield times, f"{launches} launch(es)", launches == 1


def cross_entropy(options):
    logits = torch.randn(TOKENS, CLASSES, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    labels = torch.randint(CLASSES, (TOKENS, 1), device="cuda")
    functions = {
        "dnnc": dnnc.compile(dnnc.load(EXAMPLES / "cross_entropy.dnn")),
        "compile": compiled_peer(lambda logits, labels: F.cross_entropy(logits.float(), labels[:, 0]), options),
    }
    works = {name: training(partial(f, logits, labels), logits, None) for name, f in functions.items()}
    for work in works.values():
        work()
    yield
    tune(works["dnnc"], options.tune)
    require_close("compile", *(f(logits, labels).detach() for f in functions.values()), 1e-4)
    require_close("compile", *(work()[0] for work in works.values()), 0.01)
    share = peak_bytes(works["dnnc"]) / logits.nbytes
    yield race(works), f"a peak of {share:.3f} gradients", share <= 1 + MOST_OTHER_MEMORY


def to_int8(x, dims=None):
    """The codes and their step."""
    step = (x.abs().amax(dims, keepdim=True) if dims else x.abs().max()).float() / 127
    return (x.float() / step).round().to(torch.int8), step


def bottleneck(stage, options):
    module, wide = dnnc.load(EXAMPLES / "resnet_bottleneck.dnn"), 4 * stage.width
    x = images(BATCH, wide, stage.size)
    (codes, x_step), y, in_half, in_int8 = to_int8(x), x, {}, {}
    shapes = {"a": (stage.width, wide, 1), "b": (stage.width, stage.width, 3), "y": (wide, stage.width, 1)}
    for n, (name, shape) in enumerate(shapes.items(), 1):
        w, bias = weights(*shape), torch.randn(shape[0], 1, 1, device="cuda") / 4
        y = (F.conv2d(y, w, padding=shape[2] // 2) + bias.half() + (x if name == "y" else 0)).relu()
        in_half |= {f"w{n}": w, f"bias{n}": bias}
        in_int8 |= dict(zip((f"w{n}", f"w{n}_step"), to_int8(w, (1, 2, 3)), strict=True))
        in_int8 |= {f"bias{n}": bias, f"{name}_step": to_int8(y)[1]}
    works = {
        "dnnc": partial(dnnc.compile(module["main"]).bind(x_step=x_step, **in_int8), codes),
        "dnnc in f16": partial(dnnc.compile(module["half"]).bind(**in_half), x),
    }
    for work in works.values():
        work()
    yield
    for work in works.values():
        tune(work, options.tune)
    require_close("eager", works["dnnc in f16"](), y, 0.01)
    require_close("eager in f16", works["dnnc"]() * in_int8["y_step"], y, 0.05)
    times = race(works)
    is_faster = times["dnnc"] < times["dnnc in f16"]
    yield times, "faster" if is_faster else "slower", is_faster


CASES = {
    f"residual, RMS norm, fp8: bf16 {TOKENS}x{WIDTH}": norm,
    f"cross-entropy, both passes: bf16 {TOKENS}x{CLASSES}": cross_entropy,
} | {f"int8 bottleneck: {BATCH}x{4 * x.width}x{x.size}x{x.size}": partial(bottleneck, x) for x in STAGES}


def report(results):
    print_header("case", "dnnc", "peer", "its time", "speed-up", "finding")
    for name, (times, finding, is_met) in results:
        (_, ours), (peer, theirs) = times.items()
        print_row(name, ours, peer, theirs, f"{theirs / ours:.2f}x", finding)
        if not is_met:
            yield f"{name}: {finding}"


if __name__ == "__main__":
    run_cases(__doc__, CASES, lambda options, case: case(options), report)
