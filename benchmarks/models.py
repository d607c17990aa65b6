"""Training steps of whole models under `torch.compile(backend="dnnc")`, against eager PyTorch and Inductor.

A step is the forward and the backward pass, with f32 weights under autocast to bf16. Each model must first give eager's
loss, gradients and running statistics, with dropout off. Exits with 1 if one does not, or misses its target.
With --tiny, small models are only checked, in f32. That needs no GPU.
"""

import copy
import sys
from collections.abc import Callable
from typing import NamedTuple

import harness
import resnet
import torch
import torch.nn.functional as F
from torch import nn

import dnnc
from dnnc.frontends.backend import backend


def normed_convolution(inputs, outputs, kernel=1, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)


class Bottleneck(nn.Module):
    """torchvision's, with the stride in the 3x3 convolution."""

    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *(*normed_convolution(inputs, width), nn.ReLU(inplace=True)),
            *(*normed_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            *normed_convolution(width, 4 * width),
        )
        is_plain = stride == 1 and inputs == 4 * width
        self.skip = nn.Sequential(*(() if is_plain else normed_convolution(inputs, 4 * width, 1, stride)))
        # With gains of 1, a random ResNet's gradients in 16 bits are mostly noise, and no check could fail.
        nn.init.constant_(self.branch[-1].weight, 0.1)

    def forward(self, x):
        y = self.branch(x)
        y += self.skip(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self, stages=resnet.STAGES, classes=1000):
        super().__init__()
        channels = stages[0].width
        layers = [*normed_convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        for stage in stages:
            for block in range(stage.blocks):
                layers.append(Bottleneck(channels, stage.width, 1 if block or stage is stages[0] else 2))
                channels = 4 * stage.width
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
        self.size, self.classes = 4 * stages[0].size, classes
        self.to(memory_format=torch.channels_last)

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images), labels)

    def batch(self, count):
        return torch.randn(count, self.size, self.size, 3).permute(0, 3, 1, 2), torch.randint(self.classes, (count,))


class BertLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)
        self.dropout, self.heads = nn.Dropout(0.1), heads

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, self.dropout.p).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.dropout(self.output(mixed)))
        return self.second_norm(x + self.dropout(self.mlp(x)))


class Bert(nn.Module):
    """With the head for masked words, whose weights are the embedding's."""

    def __init__(self, words=30522, width=768, heads=12, layers=12, length=128):
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(n, width) for n in (words, 512, 2))
        for table in (self.words, self.places, self.kinds):
            nn.init.normal_(table.weight, std=0.02)
        self.entry = nn.Sequential(nn.LayerNorm(width, 1e-12), nn.Dropout(0.1))
        self.layers = nn.ModuleList(BertLayer(width, heads) for _ in range(layers))
        self.head = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, 1e-12), nn.Linear(width, words)
        )
        self.head[-1].weight, self.length = self.words.weight, length

    def forward(self, tokens, kinds, is_present, labels):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.entry(self.words(tokens) + self.kinds(kinds) + self.places(places))
        for layer in self.layers:
            x = layer(x, is_present[:, None, None])
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())

    def batch(self, count):
        tokens, labels = torch.randint(self.words.num_embeddings, (2, count, self.length))
        is_present = torch.arange(self.length) < torch.randint(self.length // 2, self.length + 1, (count, 1))
        is_masked = is_present & (torch.arange(self.length) % 7 == 0)
        return tokens.clone(), torch.randint_like(tokens, 2), is_present, labels.where(is_masked, -100)


class LanguageModel(nn.Module):
    """The medium model of Zaremba et al. (2014) for the Penn Treebank."""

    def __init__(self, words=10000, width=650, length=35):
        super().__init__()
        self.words, self.dropout, self.length = nn.Embedding(words, width), nn.Dropout(0.5), length
        self.lstm, self.head = nn.LSTM(width, width, 2, dropout=0.5), nn.Linear(width, words)

    def forward(self, tokens, labels):
        y, _ = self.lstm(self.dropout(self.words(tokens)))
        return F.cross_entropy(self.head(self.dropout(y)).flatten(0, 1), labels.flatten())

    def batch(self, count):
        return [torch.randint(self.words.num_embeddings, (self.length, count)) for _ in range(2)]


class Case(NamedTuple):
    model: Callable[[], nn.Module]
    batch: int
    target: float
    """The least speed, as a multiple of Inductor's."""
    tiny: Callable[[], nn.Module]


CASES = {
    "ResNet-50": Case(ResNet, resnet.BATCH, 0.9, lambda: ResNet([resnet.Stage(4, 4, 2), resnet.Stage(2, 8, 1)], 5)),
    "BERT-base": Case(Bert, 64, 0.9, lambda: Bert(words=23, width=16, heads=2, layers=2, length=8)),
    "LSTM language model": Case(LanguageModel, 20, 2, lambda: LanguageModel(words=23, width=8, length=4)),
}
ENGINES = "eager", "Inductor", "dnnc"


def without_dropout(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.LSTM):
            setattr(module, "p" if isinstance(module, nn.Dropout) else "dropout", 0.0)
    return model


def trainer(engine, model, batch, autocast=True, mode="default"):
    """A step, which gives the loss, and a copy of the model for it to train."""
    forward = model = copy.deepcopy(model)
    if engine == "dnnc":
        forward = torch.compile(dnnc.nn.convert(model), backend=backend, dynamic=False, fullgraph=True)
    elif engine == "Inductor":
        forward = torch.compile(model, mode=mode, dynamic=False)
    for module in model.modules():
        if isinstance(module, nn.LSTM):
            module.flatten_parameters()

    def step():
        model.zero_grad()
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=autocast):
            loss = forward(*batch)
        loss.backward()
        return loss.detach()

    return step, model


def errors(model, batch, autocast):
    """Of eager's step and dnnc's, against eager's in f32: the loss, all gradients, the worst one, and the buffers."""
    model = without_dropout(model)

    def outcome(engine, autocast):
        step, trained = trainer(engine, model, batch, autocast)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return [step()], [x.grad for x in trained.parameters()], list(trained.buffers())

    def distance(got, expected, least=1e-30):
        gap, size = (
            sum(float(x.double().square().sum()) for x in xs) ** 0.5 for xs in (map(torch.sub, got, expected), expected)
        )
        return gap / max(size, least)

    exact = outcome("eager", False)
    # Some gradients, such as that of a key's bias, are 0 but for roundings.
    least = 1e-3 * max(float(x.norm()) for x in exact[1])
    for found in (outcome("eager", autocast), outcome("dnnc", autocast)):
        loss, gradients, buffers = map(distance, found, exact)
        yield loss, gradients, max(distance([a], [b], least) for a, b in zip(found[1], exact[1], strict=True)), buffers


def mismatches(name, theirs, ours, floor):
    """dnnc may be twice as far from f32 as eager's autocast is."""
    for part, allowed, error in zip(("loss", "gradients", "worst gradient", "buffers"), theirs, ours, strict=True):
        print(f"{name}, {part}: off by {error:.1e}, and eager by {allowed:.1e}", file=sys.stderr)
        if not error <= max(2 * allowed, floor):
            yield f"{name}: the error in the {part} is {error:.1e}, and eager's {allowed:.1e}"


def measure(options, case):
    torch.manual_seed(0)
    model = case.model()
    batch = [x.cuda() for x in model.batch(case.batch)]
    found = list(errors(model.cuda(), batch, autocast=True))
    torch.backends.cudnn.deterministic = True  # as in harness.Contest.compile
    steps = {engine: trainer(engine, model, batch, mode=options.mode)[0] for engine in ENGINES}
    for step in steps.values():
        step()
    yield
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    harness.tune(steps["dnnc"], options.tune)
    times = harness.medians_of_rounds(harness.microseconds, steps, harness.ROUNDS)
    yield found, times, {engine: harness.peak_bytes(step) / 2**30 for engine, step in steps.items()}


def report(results):
    harness.print_header("model", *ENGINES, "speed", *(f"{engine}, GiB" for engine in ENGINES))
    for name, (found, times, memory) in results:
        speed = times["Inductor"] / times["dnnc"]
        harness.print_row(name, *(times[engine] for engine in ENGINES), f"{speed:.2f}x", *memory.values())
        yield from mismatches(name, *found, floor=1e-2)
        if speed < CASES[name].target:
            yield f"{name} runs at {speed:.2f}x Inductor, not {CASES[name].target}x"


def check_tiny(name):
    torch.manual_seed(0)
    model = CASES[name].tiny()
    with dnnc.interpret():
        return list(mismatches(name, *errors(model, model.batch(3), autocast=False), floor=1e-4))


if __name__ == "__main__":
    if sys.argv[1:] == ["--tiny"]:
        sys.exit("\n".join(miss for name in CASES for miss in check_tiny(name)) or None)
    harness.run_cases(__doc__, CASES, measure, report)
